from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.protocol import Protocol
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.base import Example, Hit, Rule, Severity
from kaudit.rules.wording import mebibytes, sentence


class NoCacheFlush(Rule):
    """A loop over the same buffers runs from L2 once they fit in it, so cache speed is published as memory speed.
    Arms gain unequally from that. Rotating through copies helps only if the copies together exceed the cache.
    When every arm is timed warm in the same way, the finding is a note.
    """

    severity = Severity.WARNING
    summary = "A GPU kernel is timed again and again on inputs that stay in cache."
    fix = "Flush the cache before each sample, as `triton.testing.do_bench` does, or say that the figure is warm."
    flagged = (
        Example(
            "The same small tensor in every iteration",
            """
            x = torch.randn(1024, 1024, device="cuda")
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(100):
                torch.softmax(x, -1)
            end.record()
            end.synchronize()
            print(start.elapsed_time(end) / 100)
            """,
        ),
        Example(
            "A cold-cache option that has nothing to rotate",
            """
            from flashinfer.testing import bench_gpu_time

            x = torch.randn(1024, 1024, device="cuda")
            print(bench_gpu_time(lambda: torch.softmax(x, -1), cold_l2_cache=True, use_cuda_graph=True))
            """,
        ),
    )
    honest = (
        Example(
            "Inputs far larger than the cache",
            """
            x = torch.randn(16384, 16384, device="cuda")
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(100):
                torch.softmax(x, -1)
            end.record()
            end.synchronize()
            print(start.elapsed_time(end) / 100)
            """,
        ),
        Example(
            "Enough copies in rotation",
            """
            copies = [torch.randn(1024, 1024, device="cuda") for _ in range(64)]
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for x in copies:
                torch.softmax(x, -1)
            end.record()
            end.synchronize()
            print(start.elapsed_time(end) / 64)
            """,
        ),
        Example(
            "A whole pretrained model",
            """
            from transformers import AutoModelForCausalLM

            model, prompt = AutoModelForCausalLM.from_pretrained("gpt2"), torch.ones(1, 64, device="cuda").long()
            start = time.perf_counter()
            for _ in range(3):
                model.generate(prompt)
            torch.cuda.synchronize()
            print(time.perf_counter() - start)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, cache = timed.arm, timed.cache_bytes
        if arm.reuses_inputs and arm.evicted == 0 and timed.may_be_candidate:
            message = f"{sentence(arm.name)} is timed on the same buffers again and again, with no cache flush."
            if arm.input_bytes and cache:
                message += f" They take {mebibytes(arm.input_bytes)} of a cache of {mebibytes(cache)}."
            yield Hit(arm.start, message, Severity.NOTE if timed.other or arm.graph else None)

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for region in script.regions:
            if region.clock is Clock.UNSEEN and _rotates_nothing(region):
                message = "A cold cache is asked for in graph mode, but a closure's tensors cannot be rotated."
                yield Hit(region.start, message)


def _rotates_nothing(region: Region) -> bool:
    settings = region.start.kwargs
    cold = any("cold" in name and value.constant is True for name, value in settings.items())
    has_other_timer = any("cupti" in name and value.constant is not False for name, value in settings.items())
    has_inputs = any(name.startswith("input_") for name in settings)
    return cold and region.uses_graph and not has_other_timer and not has_inputs
