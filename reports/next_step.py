"""Chooses the advice on the "Next:" line of the text report."""

from kaudit.auditor.model import Result, Verdict
from kaudit.reports import phrases, summary

_LONGEST_REASON = 400


def next_step(result: Result) -> str:
    """Empty if there is nothing left to do."""
    standing = [each for each in summary.worst_first(result.findings) if summary.standing(each) in ("error", "warning")]
    if standing and (standing[0].fails or result.verdict is Verdict.PASS):
        first = standing[0]
        verb = "Fix" if first.fails else "Review"
        if first.patch:
            return f"{verb} {first.path}:{first.line}. `{summary.fix_command(result, first.patch)}` makes the edit."
        return f"{verb} {first.path}:{first.line}. `kaudit explain {first.rule}` says how."
    if result.verdict is Verdict.PASS:
        return "Leave out --static-only to check the results and the speedup." * result.static_only
    if result.verdict is Verdict.FAIL:
        return "".join(f"Meet {phrases.demand(each)}." for each in summary.unmet(result)[:1])
    causes = summary.by_cause(gap for gap in summary.gaps(result.not_checked) if gap.required)
    if not causes:
        return "".join(f"Settle {phrases.demand(each)}. {each.detail}" for each in summary.unmet(result)[:1])
    # A reason is free text that holds its own cure, so it is quoted whole or not at all.
    worst = max(causes, key=lambda gaps: sum(len(gap.comparisons) or 1 for gap in gaps))
    stopped, reason = summary.some_of([gap.check for gap in worst], 1), worst[0].reason.strip()
    if "\n" in reason or len(reason) > _LONGEST_REASON:
        return f'See under "Not checked" what stopped {stopped}.'
    return f"Clear what stopped {stopped}: {reason}"
