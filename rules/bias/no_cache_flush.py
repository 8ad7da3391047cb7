from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.protocol import Protocol
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.auditor.source.timing.rotation import buffers_used, copies_of, rotated_bytes
from kaudit.rules.base import Example, Hit, Rule, Severity
from kaudit.rules.wording import mebibytes, sentence


class NoCacheFlush(Rule):
    """A loop over the same buffers runs from L2 once they fit in it, so cache speed is published as memory speed.
    Arms gain unequally from that. Rotating through copies helps only if the copies together exceed the cache.
    A CUDA graph reads only the copies that were recorded into it. When every arm is timed warm in the same way, the
    finding is a note; for graphs, which leave nothing between two calls, only if the arms meet in a ratio.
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
        Example(
            "A graph that records too few of the copies",
            """
            copies = [torch.randn(1024, 1024, device="cuda") for _ in range(64)]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for call in range(4):
                    torch.softmax(copies[call], -1)
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(10):
                graph.replay()
            end.record()
            end.synchronize()
            print(start.elapsed_time(end))
            """,
        ),
        Example(
            "A graph helper, which does not flush",
            """
            x = torch.randn(1024, 1024, device="cuda")
            print(triton.testing.do_bench_cudagraph(lambda: torch.softmax(x, -1)))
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
            "A helper that goes through its caller's sets of arguments",
            """
            def bench(fn, argument_sets):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                start.record()
                for call in range(100):
                    fn(*argument_sets[call % len(argument_sets)])
                end.record()
                end.synchronize()
                return start.elapsed_time(end) / 100
            """,
        ),
        Example(
            "A graph whose input is filled anew before each replay",
            """
            def decode(model, token):
                static, graph = torch.zeros(1, 1, device="cuda"), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    following = model(static)
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                start.record()
                for _ in range(100):
                    static.copy_(token)
                    graph.replay()
                    token = following.argmax()
                end.record()
                end.synchronize()
                print(start.elapsed_time(end))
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
        Example(
            "A graph that records every copy",
            """
            copies = [torch.randn(1024, 1024, device="cuda") for _ in range(64)]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for call in range(64):
                    torch.softmax(copies[call], -1)
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(10):
                graph.replay()
            end.record()
            end.synchronize()
            print(start.elapsed_time(end))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, cache = timed.arm, timed.cache_bytes
        if arm.reuses_inputs and arm.evicted == 0 and timed.may_be_candidate:
            message = f"{sentence(arm.name)} is timed on the same buffers again and again, with no cache flush."
            if arm.input_bytes and cache:
                message += f" They take {mebibytes(arm.input_bytes)} of a cache of {mebibytes(cache)}."
            is_even = timed.is_comparison if arm.graph else timed.other
            yield Hit(arm.start, message, Severity.NOTE if is_even else None)

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for region in script.regions:
            if region.clock is Clock.UNSEEN and _rotates_nothing(region):
                message = "A cold cache is asked for in graph mode, but a closure's tensors cannot be rotated."
                yield Hit(region.start, message)
            cache = self.options.cache_size(on_gpu=True) or 0
            if region.captured and region.flush_size == 0 and rotated_bytes(region) < cache:
                yield from _short_rotation(region, cache)


def _short_rotation(region: Region, cache: int) -> Iterator[Hit]:
    if any(copies_of(buffer, region) > 1 for buffer in buffers_used(region)):
        touched = mebibytes(int(rotated_bytes(region)))
        message = f"The graph goes through only {touched} of the copies, so they stay in a cache of {mebibytes(cache)}."
        yield Hit(region.start, message, related=((region.captured[0], "recorded here"),))


def _rotates_nothing(region: Region) -> bool:
    settings = region.start.kwargs
    cold = any("cold" in name and value.constant is True for name, value in settings.items())
    has_other_timer = any("cupti" in name and value.constant is not False for name, value in settings.items())
    has_inputs = any(name.startswith("input_") for name in settings)
    return cold and region.uses_graph and not has_other_timer and not has_inputs
