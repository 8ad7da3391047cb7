"""The conditions that --fail-on, --min-speedup and --regression add to a verdict."""

from collections.abc import Iterator, Sequence

from kaudit.auditor.model import BaseKernel, Comparison, Conclusion, Condition, Finding, Interval, Severity, Verdict
from kaudit.auditor.options import Options

_SEVERITIES = list(Severity)


def conditions(findings: Sequence[Finding], comparisons: Sequence[Comparison], options: Options) -> Iterator[Condition]:
    if options.fail_on != Severity.ERROR:
        yield fail_on(findings, Severity(options.fail_on))
    for each in comparisons:
        if options.min_speedup is not None:
            outcome, detail = _least_speedup(each, options.min_speedup)
            flag = f"--min-speedup {options.min_speedup:g}"
            yield Condition(flag=flag, outcome=outcome, detail=detail, comparison=each.name)
        if options.regression == "fail" and each.base_kernel is not None:
            outcome, detail = _no_regression(each.base_kernel)
            yield Condition(flag="--regression fail", outcome=outcome, detail=detail, comparison=each.name)


def fail_on(findings: Sequence[Finding], level: Severity) -> Condition:
    grave = _SEVERITIES[: _SEVERITIES.index(level) + 1]
    number = sum(finding.stands and finding.severity in grave for finding in findings)
    counted = {0: "No finding stands", 1: "1 finding stands"}.get(number, f"{number:,} findings stand")
    outcome = Verdict.FAIL if number else Verdict.PASS
    return Condition(flag=f"--fail-on {level}", outcome=outcome, detail=f"{counted} at the level `{level}` or above.")


def _least_speedup(comparison: Comparison, least: float) -> tuple[Verdict, str]:
    if (speedup := comparison.speedup) is None:
        failed = comparison.verdict is Verdict.FAIL
        return Verdict.FAIL if failed else Verdict.INCOMPLETE, "There is no validated speedup."
    if speedup.low >= least:
        return Verdict.PASS, f"The whole interval, {_span(speedup)}, reaches {least:g}x."
    if speedup.high < least:
        return Verdict.FAIL, f"The whole interval, {_span(speedup)}, is below {least:g}x."
    return Verdict.FAIL, f"The interval, {_span(speedup)}, starts below {least:g}x, so that gain is not shown."


def _no_regression(kernel: BaseKernel) -> tuple[Verdict, str]:
    if kernel.speedup is None:
        return Verdict.INCOMPLETE, kernel.detail
    if kernel.conclusion is Conclusion.SLOWER:
        return Verdict.FAIL, f"It is slower than the base's kernel: {_span(kernel.speedup)} of that one's speed."
    return Verdict.PASS, f"No slowdown is shown: it has {_span(kernel.speedup)} the speed of the base's kernel."


def _span(speedup: Interval) -> str:
    return f"{speedup.low:.3g}x to {speedup.high:.3g}x"
