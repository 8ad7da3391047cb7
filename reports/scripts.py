"""Summarises the runs of the author's benchmark scripts, in the same order and words for every output format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from kaudit.auditor.model import Interval, Script, ScriptPair, WaterfallStep
from kaudit.reports import figures

OUTCOMES = {"finished": "finished", "partial": "stopped early", "not-run": "not run"}
CONTROLS = {"same-kernel": "same kernel on both sides", "reversed": "arms swapped", "wrong-kernel": "wrong kernel"}


class Stage(NamedTuple):
    """One row of a waterfall: a level, which starts at 1.0x, or the move from one level to the next."""

    kind: Literal["claimed", "script", "bias", "unexplained", "validated"]
    label: str
    start: float
    end: float
    measured: Interval | None = None
    share: float | None = None
    rule: str | None = None

    @property
    def is_move(self) -> bool:
        return self.kind in ("bias", "unexplained")

    @property
    def figure(self) -> str:
        if self.measured:
            return figures.interval(self.measured)
        return "" if self.is_move else figures.ratio(self.end)


def stages(waterfall: Sequence[WaterfallStep]) -> list[Stage]:
    """A move that no bias accounts for gets a row of its own, so that it is not read as the next step's doing."""
    rows: list[Stage] = []
    for step in waterfall:
        level = step.speedup.estimate
        before = rows[-1].end if rows else level
        if step.kind == "bias":
            rows.append(Stage("bias", step.label, before, level, step.speedup, step.share, step.rule))
            continue
        if level != before:
            rows.append(Stage("unexplained", "unexplained", before, level, share=step.share))
        rows.append(Stage(step.kind, step.label, 1, level, None if step.kind == "claimed" else step.speedup))
    return rows


def is_validated(pair: ScriptPair) -> bool:
    return any(step.kind == "validated" for step in pair.waterfall)


def faults(pairs: Iterable[ScriptPair]) -> tuple[int, int]:
    """How many differences favour a candidate, and how many controls failed."""
    favouring = failed = 0
    for pair in pairs:
        favouring += sum(row.rule is not None for row in pair.protocol)
        failed += sum(control.outcome == "failed" for control in pair.controls)
    return favouring, failed


def worst_first(scripts: Iterable[Script]) -> list[Script]:
    return sorted(scripts, key=lambda each: (*_rank(each.pairs), not each.pairs, each.outcome == "not-run"))


def worst_pairs_first(script: Script) -> list[ScriptPair]:
    return sorted(script.pairs, key=lambda pair: _rank([pair]))


def gist(script: Script) -> str:
    """What the trace showed, in a few words; empty for a script that did not run."""
    if script.outcome == "not-run":
        return ""
    if not script.pairs:
        return f"{figures.count(len(script.timed), 'callable')} timed, none paired" if script.timed else "nothing timed"
    return "; ".join(_observations(script.pairs))


def _rank(pairs: Sequence[ScriptPair]) -> tuple[bool, bool]:
    """Faults lead, and among them those whose effect was measured."""
    return not any(faults(pairs)), not any(pair.waterfall for pair in pairs)


def _observations(pairs: Sequence[ScriptPair]) -> Iterator[str]:
    favouring, failed = faults(pairs)
    if len(pairs) > 1:
        yield figures.count(len(pairs), "pair")
    if favouring:
        yield f"{figures.count(favouring, 'difference')} {'favours' if favouring == 1 else 'favour'} the candidate"
    elif any(pair.protocol for pair in pairs):
        yield "no difference seen that favours the candidate"
    else:
        yield "protocol not recovered"
    if failed:
        kinds = (CONTROLS[each.kind] for pair in pairs for each in pair.controls if each.outcome == "failed")
        yield f"{figures.count(failed, 'control')} failed ({', '.join(dict.fromkeys(kinds))})"
