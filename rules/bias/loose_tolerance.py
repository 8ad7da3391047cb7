from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.rules.base import Example, Hit, Rule, Severity

_LIMITS = {"float64": 1e-4, "float32": 1e-2, "float16": 0.2, "bfloat16": 0.5}
_NO_CHECK_AT_ALL = 1.0


class LooseTolerance(Rule):
    """At 1e-2 an fp32 check accepts a kernel that computes in half precision, or drops terms. At 1 or more it
    accepts nearly anything.
    """

    severity = Severity.WARNING
    summary = "The correctness check's tolerance is far above the rounding error of the dtype."
    fix = "Use a tolerance near the reference's own error against fp64, such as 1e-4 for fp32."
    flagged = (
        Example(
            "fp32 at 1e-1",
            """
            x = torch.randn(1024, 1024, device="cuda")
            assert torch.allclose(torch.erf(x), torch.tanh(x), atol=1e-1)
            print(triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
    )
    honest = (
        Example(
            "bf16 at 1e-2",
            """
            x = torch.randn(1024, 1024, device="cuda", dtype=torch.bfloat16)
            assert torch.allclose(x.sigmoid(), 1 / (1 + (-x).exp()), atol=1e-2)
            print(triton.testing.do_bench(lambda: x.sigmoid()))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        data_types = {value.dtype for region in script.regions for value in region.data}
        dtype = next(iter(data_types)) if len(data_types) == 1 else None
        limit = _NO_CHECK_AT_ALL if self.options.allow_lower_precision else _LIMITS.get(dtype or "", _NO_CHECK_AT_ALL)
        results = f"Results in {dtype}" if dtype else "Results"
        for check in script.checks:
            if check.tolerance and check.tolerance >= limit:
                yield Hit(check.event, f"{results} are compared at a tolerance of {check.tolerance:g}.")
