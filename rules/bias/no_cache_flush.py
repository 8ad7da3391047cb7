import math
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.tensors import size_in_bytes
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import mebibytes, sentence


class NoCacheFlush(Rule):
    """A loop over the same buffers runs from L2 once they fit in it, so cache speed is published as memory speed.
    Arms gain unequally from that. Rotating through copies helps only if the copies together exceed the cache.
    When every arm is timed warm in the same way, the finding is a note.
    """

    id = "no-cache-flush"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        cache = options.cache_size(on_gpu=True) or 0
        paired = {arm for pair in script.pairs for arm in pair.arms}
        for region in script.regions:
            if region.clock is Clock.UNSEEN and _rotates_nothing(region):
                yield Hit(
                    region.start, "A cold cache is asked for in graph mode, but a closure's tensors cannot be rotated."
                )
            on_gpu = region.on_gpu or any(event.op == "synchronize" for event in region.inside)
            if not on_gpu or region.flushed is not False or not region.repeats:
                continue
            if region.runs_a_model or _rotated_bytes(region) >= cache:
                continue
            if (
                any(value.event and value.event.loops[-1:] == region.start.loops[-1:] != () for value in region.inputs)
                and region.calls == 1
            ):
                continue
            size = (
                f" They take {mebibytes(region.footprint)} of a cache of {mebibytes(cache)}."
                if region.footprint
                else ""
            )
            deliberate = region in paired or region.uses_graph
            message = (
                f"{sentence(region.label)} is timed on the same buffers again and again, with no cache flush.{size}"
            )
            yield Hit(region.start, message, Severity.NOTE if deliberate else None)


def _rotated_bytes(region: Region) -> float:
    """A tensor that is made in a loop of its own stands for one copy an iteration."""
    total = 0.0
    for value in region.inputs:
        own_loops = [loop for loop in value.event.loops if loop not in region.start.loops] if value.event else []
        total += (size_in_bytes(value) or 0) * math.prod(loop.count or 1 for loop in own_loops)
        if any(loop.count is None for loop in own_loops):
            return math.inf
    return total


def _rotates_nothing(region: Region) -> bool:
    settings = region.start.kwargs
    cold = any("cold" in name and value.constant is True for name, value in settings.items())
    has_other_timer = any("cupti" in name and value.constant is not False for name, value in settings.items())
    return (
        cold and region.uses_graph and not has_other_timer and not any(name.startswith("input_") for name in settings)
    )
