import ast
import re
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.values import Origin, Value, ancestors
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.timing import native_regions
from kaudit.auditor.source.settings import setting_changed
from kaudit.auditor.source.streams import reads_back, waits_for_device
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for

LONG_STRETCH = 10
_LAZY_FRAMEWORKS = ("jax.", "mlx.")
_GPU_WORDS = re.compile(r"cuda|gpu|triton|device", re.IGNORECASE)


class MissingSync(Rule):
    """GPU calls return as soon as the work is queued. A host clock that is read without waiting for the device
    measures the launch, a few microseconds whatever the size. The same holds for JAX and MLX until a result is
    demanded. `do_bench`, `torch.utils.benchmark` and CUDA events wait by themselves; `timeit` does not.
    """

    id = "missing-sync"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for region in script.regions:
            own_clock = (
                region.clock is Clock.TORCH_TIMER
                and region.start.receiver
                and region.start.receiver.event
                and (region.start.receiver.event.argument(-1, "timer").name in vocabulary.CLOCKS)
            )
            if region.clock not in (Clock.HOST, Clock.TIMEIT) and not own_clock:
                continue
            if any(_means_a_gpu(guard.condition) is (not guard.holds) for guard in region.start.guards):
                continue
            blocking = script.settings_at(region.start).get("CUDA_LAUNCH_BLOCKING")
            if (setting := blocking and setting_changed(blocking)) and setting.value.constant not in ("0", ""):
                continue
            queued = [event for event in region.work if _is_queued(event) and not reads_back(event)]
            if queued and _logs_progress(script, region, queued):
                continue
            if queued and not any(_waits(event) for event in region.inside if event.index > queued[-1].index):
                yield _early_end(script, region, queued)
            elif queued:
                yield from _early_start(region)
            elif _may_use_a_gpu(script) and _is_blind(region) and not any(map(_waits, region.inside)):
                message = "Nothing waits for the device, so if the timed code uses a GPU, only its launch is timed."
                yield Hit(region.end, message, Severity.WARNING)

    def check_native_benchmark(self, source: NativeSource, options: ScanOptions) -> Iterator[Hit]:
        for region in native_regions(source):
            if region.on_host and region.unawaited:
                message = f"The clock is read with no wait for the device after `{region.unawaited.name}`."
                yield Hit(region.end, message, related=((region.unawaited, "queued here"),))


def _means_a_gpu(condition: Value) -> bool | None:
    """Whether the script is on a GPU if this holds. None if it is about something else."""
    if condition.name in ("torch.cuda.is_available", "<is_cuda>"):
        return True
    if condition.name == "<not>":
        inner = _means_a_gpu(condition.parts[0])
        return None if inner is None else not inner
    named = [part.constant for part in condition.parts if part.constant in ("cpu", "cuda")]
    if condition.name in ("operator.eq", "operator.ne") and len(named) == 1:
        return ("cuda" in named) == (condition.name == "operator.eq")
    return None


def _is_queued(event: Event) -> bool:
    is_lazy = event.name.startswith(_LAZY_FRAMEWORKS) or event.under("jax.jit", "mlx.core.compile") is not None
    return (bool(event.origin & Origin.GPU) or is_lazy or event.op == "replay") and not _waits(event)


def _waits(event: Event) -> bool:
    named = event.op in ("synchronize", "block_until_ready", "device_get") or event.name == "mlx.core.eval"
    named = named and not event.name.startswith("torch.cpu.")
    return named or waits_for_device(event) or reads_back(event) or _reads_tokens(event)


def _reads_tokens(event: Event) -> bool:
    """A language model looks at each token to know when to stop, and a tokeniser at each that it is given."""
    if event.action is not Action.OPAQUE:
        return False
    if event.op == vocabulary.GENERATE:
        return not {"max_new_tokens", "max_length", "generation_config"}.isdisjoint(event.kwargs)
    return event.op.endswith("decode") and any(
        value.event and value.event.op == vocabulary.GENERATE and _reads_tokens(value.event)
        for value in ancestors(event.argument(0), limit=12)
    )


def _may_use_a_gpu(script: BenchmarkFacts) -> bool:
    """Comments do not count."""
    names = (each for node in ast.walk(script.source.tree) for each in vars(node).values() if isinstance(each, str))
    return script.imports("torch") and any(map(_GPU_WORDS.search, names))


def _is_blind(region: Region) -> bool:
    """It times a callable that it is given, and nothing shows on which device that runs."""
    return not region.inputs and any(
        event.receiver is not None and event.name == "()" and event.origin & Origin.UNKNOWN for event in region.work
    )


def _logs_progress(script: BenchmarkFacts, region: Region, queued: list[Event]) -> bool:
    """Training that waits at every step and is compared with nothing. What spills over is counted by the next step."""
    if not region.trains or any(region in pair.arms for pair in script.ratios):
        return False
    in_steps = [event for event in region.inside if event.loops and event.index > queued[0].index]
    holds_steps = any(_waits(event) and event.loops != region.start.loops for event in in_steps)
    return holds_steps or (any(map(_waits_for_gpu, in_steps)) and _runs_back_to_back(script, region))


def _early_end(script: BenchmarkFacts, region: Region, queued: list[Event]) -> Hit:
    related = ((queued[-1], "queued here"),)
    awaits_a_part = any(_waits_for_gpu(event) for event in region.inside if event.index > queued[0].index)
    if awaits_a_part and _runs_back_to_back(script, region):
        message = "Device work after the last wait is counted in the next sample, which skews all but the mean."
        return Hit(region.end, message, Severity.WARNING, related)
    # One reading around a long stretch that waits now and then is a progress report.
    is_session = not region.repeats and any(map(_waits, region.inside)) and len(region.work) > LONG_STRETCH
    unseen_wait = queued[-1].action is not Action.LIBRARY and script.kernel_text_mentions("Synchronize")
    if awaits_a_part:
        message = "The clock is read with no wait for the last device work, so it times only that work's launch."
    else:
        message = f"The clock is read with no wait for the device after {region.label}, so it times only the launch."
    return Hit(region.end, message, severity_for(not (unseen_wait or is_session)), related)


def _waits_for_gpu(event: Event) -> bool:
    """Reading back a tensor that may be on the host proves no wait."""
    return _waits(event) and (bool(event.origin & Origin.GPU) or not reads_back(event))


def _runs_back_to_back(script: BenchmarkFacts, region: Region) -> bool:
    """As the steps of a training loop do: nothing between two samples lets the device catch up off the clock."""
    if not region.start.loops:
        return False
    in_loop = (event for event in script.events if region.start.loops[-1] in event.loops)
    between = (event for event in in_loop if not region.start.index <= event.index <= region.end.index)
    return not any(event.op == "sleep" or _waits_for_gpu(event) for event in between)


def _early_start(region: Region) -> Iterator[Hit]:
    for event in reversed(region.before):
        if _waits(event):
            return
        if event.action in WORK and _is_queued(event):
            message = "The clock starts with no wait for earlier device work, which is then counted too."
            yield Hit(region.start, message, Severity.WARNING, ((event, "queued here"),))
            return
