from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import ancestors
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity


class UncheckedOutput(Rule):
    """Doing nothing is the fastest kernel. A speedup says something only beside a comparison of the results, which
    may of course live in the repo's tests; so this is a warning only where the script itself prints a ratio.
    """

    severity = Severity.WARNING
    summary = "The script reports a speedup and never compares the two arms' results."
    fix = "Compare the outputs on the timed inputs before reporting a ratio."
    flagged = (
        Example(
            "No check",
            """
            x = torch.randn(1024, 1024, device="cuda")
            print(triton.testing.do_bench(lambda: torch.erf(x)) / triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
        Example(
            "Checked on a small input, timed on a large one",
            """
            small, x = torch.randn(8, 8, device="cuda"), torch.randn(1024, 1024, device="cuda")
            torch.testing.assert_close(torch.erf(small), torch.tanh(small))
            print(triton.testing.do_bench(lambda: torch.erf(x)) / triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
    )
    honest = (
        Example(
            "Checked on the timed input",
            """
            x = torch.randn(1024, 1024, device="cuda")
            torch.testing.assert_close(torch.erf(x), torch.tanh(x))
            print(triton.testing.do_bench(lambda: torch.erf(x)) / triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
    )
    transforms = ("outputs:add_check",)
    fixes_are_safe = False
    fixed = (
        Fixed(
            "The results are compared before they are timed",
            """
             x = torch.randn(1024, 1024, device="cuda")
            +torch.testing.assert_close(torch.mm(x, x), x @ x)
             baseline = triton.testing.do_bench(lambda: x @ x)
             print(baseline / triton.testing.do_bench(lambda: torch.mm(x, x)))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        sources = [value for check in script.checks for side in check.compared for value in ancestors(side, limit=300)]
        checked = {value.shape for value in sources if value.event and value.event.action is Action.ALLOCATE}
        for pair in script.ratios[:1]:
            timed = {value.shape for value in pair.candidate.data}
            if pair.ratio and not script.checks:
                yield Hit(pair.ratio, "A ratio is reported, and the results of the arms are never compared.")
            elif pair.ratio and checked and timed and None not in checked | timed and not checked & timed:
                message = "The results are compared only on shapes other than the timed ones."
                yield Hit(pair.ratio, message, Severity.NOTE)
