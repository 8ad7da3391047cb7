from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.values import Origin, origin_of
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions

_UNIT_FACTORS = {10.0**power for power in range(-12, 13)} | {2.0**power for power in range(41)} | {60.0, 3600.0}


class StoredBaseline(Rule):
    """A figure from another day was measured on other hardware, drivers or library versions. Dividing by it credits
    the kernel with all of those differences.
    """

    id = "stored-baseline"
    category = Category.BIAS
    severity = Severity.WARNING
    summary = "The baseline's time is a literal or is read from a file."
    fix = "Time the baseline in the same run."
    flagged = (
        Example(
            "A literal",
            """
            BASELINE_MS = 3.42
            x = torch.randn(1024, 1024, device="cuda")
            print(BASELINE_MS / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
        Example(
            "A file",
            """
            x = torch.randn(1024, 1024, device="cuda")
            stored = json.load(open("baseline.json"))["milliseconds"]
            print(stored / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )
    honest = (
        Example(
            "A throughput",
            """
            x = torch.randn(1024, 1024, device="cuda")
            print(2 * 4 * x.numel() * 1e-6 / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for event in script.arithmetic:
            stored = event.args[0]
            if event.op != "truediv" or origin_of(stored) & Origin.TIME or script.ratios:
                continue
            is_literal = isinstance(stored.constant, float) and not stored.name and stored.data not in _UNIT_FACTORS
            is_loaded = origin_of(stored) & Origin.FILE and not stored.name.startswith("operator.")
            if (is_literal or is_loaded) and any(not figure.inverted for figure in script.figures(event.args[1])):
                source = f"the literal {stored.data:g}" if is_literal else "a figure from a file"
                yield Hit(event, f"The measured time is compared with {source}, not with a baseline timed in this run.")
