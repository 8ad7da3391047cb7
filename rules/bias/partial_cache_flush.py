import math
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.timing import native_regions
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import mebibytes, sentence, severity_for

SMALLEST_CPU_CACHE = 8 * 2**20


class PartialCacheFlush(Rule):
    """A flush that is smaller than the last-level cache leaves part of the inputs in it. The run is called cold
    and is partly warm, and a memory-bound kernel gains more from that than a baseline with several passes. The size
    is what is written: elements times their size, slices included. Unless the cache's size is configured, a GPU
    script is judged against `--target-gpu`, by default the 50 MiB of an H100.
    """

    id = "partial-cache-flush"
    category = Category.BIAS
    severity = Severity.ERROR
    summary = "The cache flush touches fewer bytes than the cache holds."
    fix = "Flush at least the size of the last-level cache, taken from the device, and the same for both arms."
    flagged = (
        Example(
            "Sized for an older GPU, with the size behind a helper",
            """
            MEGABYTE = 1 << 20

            def evict(buffer):
                buffer.zero_()

            x = torch.randn(1024, 1024, device="cuda")
            scratch = torch.empty(6 * MEGABYTE // 4, dtype=torch.float32, device="cuda")
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            for _ in range(100):
                evict(scratch)
                start.record()
                torch.softmax(x, -1)
                end.record()
                end.synchronize()
                print(start.elapsed_time(end))
            """,
        ),
        Example(
            "A large buffer, of which a slice is written",
            """
            x = torch.randn(1024, 1024, device="cuda")
            scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
            for _ in range(100):
                scratch[: scratch.numel() // 16].fill_(1)
                torch.cuda.synchronize()
                start = time.perf_counter()
                torch.softmax(x, -1)
                torch.cuda.synchronize()
                print(time.perf_counter() - start)
            """,
        ),
        Example(
            "In CUDA C++",
            """
            int main() {
                const size_t bytes = 4 * 1024 * 1024;
                for (int i = 0; i < 100; ++i) {
                    cudaMemsetAsync(scratch, 0, bytes);
                    cudaEventRecord(start);
                    scale<<<64, 256>>>(x, y);
                    cudaEventRecord(end);
                    cudaEventSynchronize(end);
                    cudaEventElapsedTime(&ms, start, end);
                }
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "Sized from the device",
            """
            x = torch.randn(1024, 1024, device="cuda")
            size = torch.cuda.get_device_properties(0).L2_cache_size
            scratch = torch.empty(2 * size, dtype=torch.uint8, device="cuda")
            for _ in range(100):
                scratch.zero_()
                torch.cuda.synchronize()
                start = time.perf_counter()
                torch.softmax(x, -1)
                torch.cuda.synchronize()
                print(time.perf_counter() - start)
            """,
        ),
        Example(
            "A small accumulator that the op needs zeroed",
            """
            x = torch.randn(1024, 1024, device="cuda")
            total = torch.empty(1024, 1024, device="cuda")
            for _ in range(100):
                total.zero_()
                torch.cuda.synchronize()
                start = time.perf_counter()
                total.addmm_(x, x)
                torch.cuda.synchronize()
                print(time.perf_counter() - start)
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for region in script.regions:
            flushes, size = region.timed_flushes or region.flushes, region.flush_size
            if not flushes or size is None or (size == 0 and flushes[0].size):
                continue
            cache = options.cache_size(region.on_gpu)
            rivals = [(pair, other) for pair in script.pairs for arm, other in pair.both_ways if arm is region]
            pair, other = next(
                ((pair, other) for pair, other in rivals if (other.flush_size or 0) > size), (None, None)
            )
            known = f" The cache holds {mebibytes(cache)}." if cache else ""
            if pair and other and size < (cache or math.inf):
                message = (
                    f"{sentence(pair.name(region))} is timed after a {mebibytes(size)} flush, "
                    f"{pair.name(other)} after {mebibytes(other.flush_size or 0)}.{known}"
                )
                related = tuple((flush.event, "the other arm's flush") for flush in other.flushes)
                yield Hit(flushes[0].event, message, related=related)
            elif size < (cache or SMALLEST_CPU_CACHE):
                certain = cache and (options.cache_bytes or size <= cache // 2)
                yield Hit(flushes[0].event, f"The flush touches {mebibytes(size)}.{known}", severity_for(certain))

    def check_native_benchmark(self, source: NativeSource, options: ScanOptions) -> Iterator[Hit]:
        cache = options.cache_size(on_gpu=True) or 0
        for region in native_regions(source):
            for step, size in region.flushes:
                if size < cache:
                    message = f"The flush touches {mebibytes(size)}. The cache holds {mebibytes(cache)}."
                    yield Hit(step, message, severity_for(options.cache_bytes or size <= cache // 2))
