"""Chooses the advice on the "Next:" line of the text report."""

import re
from collections import Counter

from kaudit.auditor.model import Result, Verdict
from kaudit.reports import phrases, summary

_CURE = re.compile(
    r"(?:^|(?<=[.?] ))(?:Audit|Declare|Describe|Give|If|Install|Leave|Name|Raise|Run|Set|Use) .*?[.:](?= [A-Z]|$)",
    re.MULTILINE,
)
"""A reason says what happened, and then what to do about it."""


def next_step(result: Result) -> str:
    """Empty if there is nothing left to do."""
    standing = [each for each in summary.worst_first(result.findings) if summary.standing(each) in ("error", "warning")]
    if standing and (standing[0].fails or result.verdict is Verdict.PASS):
        first = standing[0]
        verb = "Fix" if first.fails else "Review"
        return f"{verb} {first.path}:{first.line}. `kaudit explain {first.rule}` says how."
    if result.verdict is Verdict.PASS:
        return "Leave out --static-only to check the results and the speedup." * result.static_only
    if result.verdict is Verdict.FAIL:
        return "".join(f"Meet {phrases.demand(each)}." for each in summary.unmet(result)[:1])
    needed = [gap for gap in result.not_checked if gap.required]
    for gaps in (needed, result.not_checked):
        if cures := Counter(filter(None, (_cure(gap.reason) for gap in gaps))):
            return cures.most_common(1)[0][0]
    return "".join(f'See under "Not checked" what stopped {gap.check}.' for gap in needed[:1])


def _cure(reason: str) -> str:
    if not (found := _CURE.search(reason.partition("\n\n")[0])):
        return ""
    # "Install it" needs the sentence before it.
    cure = reason[: found.end()].rpartition("\n")[2] if re.match(r"\w+ (it|that|them)\b", found[0]) else found[0]
    return f"{cure[:-1]}, as the report shows." if cure.endswith(":") else cure
