from collections.abc import Iterator

from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.timing import native_regions
from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for
from kaudit.rules.wording import mebibytes, sentence

SMALLEST_CPU_CACHE = 8 * 2**20
_ONLY_ALLOCATED = "This buffer is allocated and never written, so as a flush it evicts nothing."


class PartialCacheFlush(Rule):
    """A flush that is smaller than the last-level cache leaves part of the inputs in it. The run is called cold
    and is partly warm, and a memory-bound kernel gains more from that than a baseline with several passes. The size
    is what is written: elements times their size, slices included. Unless the cache's size is configured, a GPU
    script is judged against `--target-gpu`, by default the 50 MiB of an H100. A size that rests on a default
    which unseen callers may override gives a warning, and an unknown size gives nothing.
    """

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
    transforms = ("arguments:same_argument", "flushes:enlarge", "arguments:same_choice")
    fixed = (
        Fixed(
            "The size is an argument at one call site",
            """
             def measure(function, size):
                 torch.empty(size, dtype=torch.uint8).zero_()
                 start = time.perf_counter()
                 function(x)
                 return time.perf_counter() - start

             x = torch.randn(1024, 1024)
             slow = measure(torch.exp, 256 << 20)
            -fast = measure(torch.exp2, 1 << 20)
            +fast = measure(torch.exp2, 256 << 20)
             print(slow / fast)
            """,
        ),
        Fixed(
            "The size is a constant",
            """
            -FLUSH_MIB = 6
            +FLUSH_MIB = 256
             x = torch.randn(1024, 1024, device="cuda")
             scratch = torch.empty(FLUSH_MIB * 2**20, dtype=torch.uint8, device="cuda")
             for _ in range(100):
                 scratch.zero_()
                 torch.cuda.synchronize()
                 start = time.perf_counter()
                 torch.softmax(x, -1)
                 torch.cuda.synchronize()
                 print(time.perf_counter() - start)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other, cache = timed.arm, timed.other, timed.cache_bytes
        if arm.evicted is None or not (arm.evicted or (arm.flush and arm.flush.bytes == 0)):
            return
        known = f" The cache holds {mebibytes(cache)}." if cache else ""
        is_known = all(each.flush.certain for each in (arm, other) if each and each.flush)
        if other and other.evicted and timed.is_hotter:
            size = mebibytes(arm.evicted)
            ours = f"a {size} flush" if arm.flush else f"rotating through {size}"
            message = f"{sentence(arm.name)} is timed after {ours}, {other.name} after {mebibytes(other.evicted)}."
            related = ((other.flush.place, "the other arm's flush"),) if other.flush else ()
            severity = severity_for(is_known and timed.fits_cache and timed.is_comparison)
            yield Hit((arm.flush or arm).place, message + known, severity, related, "cache")
        elif arm.flush and timed.may_be_candidate and timed.fits_cache and arm.evicted < (cache or SMALLEST_CPU_CACHE):
            # A script may have been written for a machine with a smaller cache.
            certain = self.options.cache_bytes or (cache and arm.on_gpu and arm.evicted <= cache // 2)
            message = f"The flush touches {mebibytes(arm.evicted)}.{known}" if arm.evicted else _ONLY_ALLOCATED
            yield Hit(arm.flush.place, message, severity_for(certain and arm.flush.certain))

    def check_native_benchmark(self, source: NativeSource) -> Iterator[Hit]:
        cache = self.options.cache_size(on_gpu=True) or 0
        for region in native_regions(source):
            size = sum({step.args[0]: size for step, size in region.flushes}.values())
            if 0 < size < cache:
                message = f"The flush touches {mebibytes(size)}. The cache holds {mebibytes(cache)}."
                yield Hit(region.flushes[0][0], message, severity_for(self.options.cache_bytes or size <= cache // 2))
