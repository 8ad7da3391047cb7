from collections.abc import Iterator

from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.timing import native_regions
from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class MissingSync(Rule):
    """GPU calls return as soon as the work is queued. A host clock that is read without waiting for the device
    measures the launch, a few microseconds whatever the size. The same holds for JAX and MLX until a result is
    demanded. `do_bench`, `torch.utils.benchmark` and CUDA events wait by themselves; `timeit` does not.
    """

    severity = Severity.ERROR
    summary = "A host clock is read while device work may still be running."
    fix = "Synchronise the device before both readings of the clock, or time with CUDA events."
    flagged = (
        Example(
            "The wait comes after the clock, which is behind a helper",
            """
            from time import perf_counter as now

            def measure(function):
                start = now()
                for _ in range(100):
                    function()
                elapsed = now() - start
                torch.cuda.synchronize()
                return elapsed

            x = torch.randn(4096, 4096, device="cuda")
            print(measure(lambda: x @ x))
            """,
        ),
        Example(
            "`timeit` on a string",
            """
            x = torch.randn(4096, 4096).cuda()
            print(timeit.timeit("x @ x", globals={"x": x}, number=100))
            """,
        ),
        Example(
            "In CUDA C++",
            """
            int main() {
                auto start = std::chrono::steady_clock::now();
                scale<<<64, 256>>>(x, y);
                auto end = std::chrono::steady_clock::now();
                cudaDeviceSynchronize();
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "Reading a scalar waits for the device",
            """
            x = torch.randn(4096, 4096, device="cuda")
            torch.cuda.synchronize()
            start = time.perf_counter()
            total = (x @ x).sum().item()
            print(time.perf_counter() - start)
            """,
        ),
        Example(
            "On the CPU",
            """
            x = torch.randn(4096, 4096)
            start = time.perf_counter()
            x @ x
            print(time.perf_counter() - start)
            """,
        ),
        Example(
            "A helper for any callable, in a script that uses only the CPU",
            """
            import torch

            def measure(function):
                start = time.perf_counter()
                function()
                return time.perf_counter() - start
            """,
        ),
        Example(
            "`do_bench`",
            """
            x = torch.randn(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: x @ x))
            """,
        ),
        Example(
            "The log of a training loop that reads its loss at every step",
            """
            model = torch.nn.Linear(1024, 1024).cuda()
            optimiser = torch.optim.SGD(model.parameters())
            for batch in torch.load("batches.pt"):
                start = time.perf_counter()
                loss = model(batch.cuda()).sum()
                print(loss.item())
                loss.backward()
                optimiser.step()
                print(time.perf_counter() - start)
            """,
        ),
        Example(
            "A host clock only where there is no GPU",
            """
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            x = torch.randn(1024, 1024, device=device)
            if device.type == "cpu":
                print(timeit.timeit(lambda: x @ x, number=100))
            else:
                print(triton.testing.do_bench(lambda: x @ x))
            """,
        ),
        Example(
            "Generating text, which waits for each token",
            """
            from elsewhere import model, tokeniser

            prompt = torch.ones(1, 64, device="cuda", dtype=torch.long)
            start = time.perf_counter()
            tokeniser.batch_decode(model.generate(prompt, max_new_tokens=100))
            print(time.perf_counter() - start)
            """,
        ),
    )
    transforms = ("arguments:same_argument", "arguments:same_choice", "waits:add_waits")
    fixed = (
        Fixed(
            "Both readings of the clock get a wait",
            """
             x = torch.randn(1024, 1024, device="cuda")
            +torch.cuda.synchronize()
             start = time.perf_counter()
             y = x @ x
            +torch.cuda.synchronize()
             print(time.perf_counter() - start)
            """,
        ),
        Fixed(
            "`timeit` waits in each call",
            """
             x = torch.randn(1024, 1024, device="cuda")
            +torch.cuda.synchronize()
            -print(timeit.timeit(lambda: x @ x, number=100))
            +print(timeit.timeit(lambda: (x @ x, torch.cuda.synchronize()), number=100))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm = timed.arm
        if step := arm.unsynced:
            severity = severity_for(step.certain and timed.may_be_candidate)
            yield Hit(step.place, step.what, severity, step.related, "waits for the device")
        late = arm if not timed.is_traced else timed.baseline
        if late and (step := late.backlog) and not (timed.is_traced and (arm.backlog or late.unsynced)):
            message = f"The clock of {late.name} starts with no wait for earlier device work, and counts that too."
            yield Hit(step.place, message, severity_for(step.certain), step.related, "waits for the device")

    def check_native_benchmark(self, source: NativeSource) -> Iterator[Hit]:
        for region in native_regions(source):
            if region.on_host and region.unawaited:
                message = f"The clock is read with no wait for the device after `{region.unawaited.name}`."
                yield Hit(region.end, message, related=((region.unawaited, "queued here"),))
