"""GitHub Actions annotations: the only output whose lines a runner is meant to obey."""

from collections.abc import Iterator

from kaudit.auditor.model import Result, Verdict
from kaudit.reports import phrases, summary
from kaudit.reports.escaping import defuse_commands, visible

_LEVELS = {"error": "error", "warning": "warning", "note": "notice", "suppressed": "notice"}
_IN_MESSAGES = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})


def render_github(result: Result) -> str:
    """Worst first, since GitHub shows only ten of a level for a step."""
    return "".join(_annotations(result))


def _annotations(result: Result) -> Iterator[str]:
    unfinished = "warning" if result.incomplete_allowed else "error"
    level = {Verdict.PASS: "notice", Verdict.FAIL: "error", Verdict.INCOMPLETE: unfinished}
    yield _annotation(level[result.verdict], summary.reason(result), title=f"kaudit: {result.verdict}")
    for finding in phrases.unrefuted(result):
        file, line = phrases.on_disk(result, finding.path, finding.line)
        yield _annotation(
            _LEVELS[summary.standing(finding)],
            "\n".join(phrases.described(finding)),
            file=file,
            line=str(line),
            title=phrases.label(finding),
        )
    for condition in summary.unmet(result):
        yield _annotation(level[condition.outcome], condition.detail, title=phrases.demand(condition))
    for gap in summary.gaps(result.not_checked):
        if gap.required:
            yield _annotation("warning", gap.reason, title=f"Not checked: {phrases.missing(gap)}")


def _annotation(level: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{key}={_text(value).translate(_IN_PROPERTIES)}" for key, value in properties.items())
    return f"::{level} {listed}::{_text(message).translate(_IN_MESSAGES)}\n"


def _text(text: str) -> str:
    return defuse_commands(visible(text, keep="\n"))
