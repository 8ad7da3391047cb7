import re
from collections.abc import Iterator

from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Verb
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

MAX_THREADS = 1024
DEFAULT_SHARED_BYTES = 48 * 1024


class OverLimitLaunch(Rule):
    """A launch that asks for more than the device allows does nothing and returns at once. Unless its status is
    checked, that reads as a very fast kernel.
    """

    severity = Severity.ERROR
    summary = "A CUDA launch asks for more threads or shared memory than it can get."
    fix = "Stay within 1,024 threads a block, opt in to shared memory above 48 KiB, and check `cudaGetLastError`."
    flagged = (
        Example(
            "64 by 32 threads",
            """
            #define TILE 64
            void transpose(float* x, float* y) {
                dim3 block(TILE, TILE / 2);
                transpose_kernel<<<128, block>>>(x, y);
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "Large shared memory, opted into",
            """
            void transpose(float* x, float* y) {
                const int bytes = 96 * 1024;
                cudaFuncSetAttribute(transpose_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
                transpose_kernel<<<128, 256, bytes>>>(x, y);
            }
            """,
            suffix=".cu",
        ),
    )

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        if not source.mentions("<<<"):
            return
        may_use_more = source.mentions(r"FuncSetAttribute|hip")
        for function in source.host_functions:
            for step in function.steps:
                if step.verb is not Verb.LAUNCH or len(step.launch) < 2:
                    continue
                threads = source.number(re.sub(r"dim3\s*(?=\()", "", step.launch[1]).replace(",", "*"), function) or 0
                shared = 0 if may_use_more or len(step.launch) < 3 else source.number(step.launch[2], function) or 0
                if threads > MAX_THREADS:
                    problem = f"is launched with {threads:,} threads a block; the limit is 1,024"
                elif shared > DEFAULT_SHARED_BYTES:
                    problem = f"asks for {shared:,} bytes of shared memory without opting in"
                else:
                    continue
                yield Hit(step, f"`{step.name}` {problem}.", severity_for(not step.conditions))
