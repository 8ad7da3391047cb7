"""Reruns a script with an arm replaced. A fair script reads 1.0x for equal arms, and rejects a wrong kernel."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from kaudit.auditor.ipc.traces import Call, Ending, Remedies
from kaudit.auditor.judge.intervals import ratio_interval
from kaudit.auditor.model import Control, Interval
from kaudit.auditor.scripts.launching import OUT_OF_TIME, ScriptRunner
from kaudit.auditor.scripts.pairing import Pair
from kaudit.auditor.scripts.waterfall import MATERIAL, reading

Kind = Literal["same-kernel", "reversed", "wrong-kernel"]
_ROUNDS = 3
_NO_TIME = "Its reruns would take more time than is allowed for them."
MISSES_WRONG_VALUES, MISSES_NAN = (
    Control(kind="wrong-kernel", outcome="failed", detail=f"A candidate that returns {what} goes unnoticed.")
    for what in ("wrong values", "NaN")
)


def run_controls(
    runner: ScriptRunner, pairs: Sequence[Pair], ending: Ending, claimed: Interval | None, *, swaps: bool
) -> Iterator[Control]:
    obstacle = _obstacle(runner, pairs, claimed)
    if not (obstacle or swaps):
        obstacle = "With --quick the arms are swapped only where there is a bias to explain."
    if obstacle or claimed is None:
        yield _not_run("same-kernel", obstacle)
        yield _not_run("reversed", obstacle)
    elif all(pair.baseline.program[0].key == pair.candidate.program[0].key for pair in pairs):
        yield _same_kernel(claimed, "Both arms already run the same kernel")
        yield _not_run("reversed", "Both arms run the same kernel.")
    else:
        earlier_first = [sorted(pair.arms, key=lambda arm: arm.first) for pair in pairs]
        forward = {later.program[0].key: earlier.program[0] for earlier, later in earlier_first}
        backward = {earlier.program[0].key: later.program[0] for earlier, later in earlier_first}
        same = _swapped(runner, pairs, forward)
        how = "With one kernel in both arms"
        yield _not_run("same-kernel", same) if isinstance(same, str) else _same_kernel(same, how)
        turned = _swapped(runner, pairs, forward | backward)
        yield _not_run("reversed", turned) if isinstance(turned, str) else _reversed(turned, claimed)
    yield _wrong_kernel(runner, pairs, ending)


def _not_run(kind: Kind, why: str) -> Control:
    return Control(kind=kind, outcome="not-run", detail=why)


def _obstacle(runner: ScriptRunner, pairs: Sequence[Pair], claimed: Interval | None) -> str:
    if runner.modelled_gpu:
        return "A modelled GPU gives no times."
    if claimed is None:
        return "The script's own reading was not measured."
    if len(runner.commands) > 1:
        return "The arms cannot be swapped: each has a command of its own."
    for pair in pairs:
        calls = [call for arm in pair.arms for call in arm.program]
        if len(calls) != 2 or any(call.template is None for call in calls) or any(arm.graphed for arm in pair.arms):
            return "The arms cannot be swapped: each must be one call on tensors and plain values."
        if len(calls[0].sources) != len(calls[1].sources):
            return "The arms cannot be swapped: they take different tensors."
    return ""


def _swapped(runner: ScriptRunner, pairs: Sequence[Pair], swaps: dict[str, Call]) -> Interval | str:
    readings = []
    for _ in range(_ROUNDS):
        run = runner.repeat([arm for pair in pairs for arm in pair.arms], Remedies(swaps=swaps))
        if run.unswapped:
            return "The later arm does not yet exist when the earlier one is timed."
        if (value := reading(pairs, run)) is None:
            return _NO_TIME if run is OUT_OF_TIME else f"The script then {run.ending.message or 'timed neither'}."
        readings.append(value)
    return ratio_interval([readings])


def _same_kernel(interval: Interval, how: str) -> Control:
    change = max(interval.estimate, 1 / interval.estimate)
    off = change > MATERIAL if interval.low > 1 or interval.high < 1 else change >= 1.5
    detail = f"{how}, the script reads {interval.estimate:.2f}x."
    return Control(kind="same-kernel", outcome="failed" if off else "passed", detail=detail, reading=interval)


def _reversed(turned: Interval, claimed: Interval) -> Control:
    gain = Interval(estimate=1 / turned.estimate, low=1 / turned.high, high=1 / turned.low)
    change = max(gain.estimate / claimed.estimate, claimed.estimate / gain.estimate)
    apart = gain.high < claimed.low or claimed.high < gain.low
    detail = f"With the arms swapped the candidate reads {gain.estimate:.2f}x, against {claimed.estimate:.2f}x."
    failed = change > (MATERIAL**2 if apart else 2)
    return Control(kind="reversed", outcome="failed" if failed else "passed", detail=detail, reading=gain)


def _wrong_kernel(runner: ScriptRunner, pairs: Sequence[Pair], ending: Ending) -> Control:
    baseline, candidate = pairs[0].arms
    callee = candidate.program[-1].callee
    if ending.outcome != "finished":
        return _not_run("wrong-kernel", "The script does not finish even with its own kernel.")
    if any(call.callee.identity == callee.identity for call in baseline.program):
        return _not_run("wrong-kernel", "The baseline calls the same function.")
    failures: dict[Literal["wrong", "nan"], Control] = {"wrong": MISSES_WRONG_VALUES, "nan": MISSES_NAN}
    outcomes = []
    for how, failure in failures.items():
        run = runner.repeat([candidate], Remedies(spoil={callee.identity: how})).ending
        if run.outcome == "stopped":
            return _not_run("wrong-kernel", _NO_TIME)
        if run.outcome == "finished" and not _words(run.output) - _words(ending.output):
            return failure
        outcomes.append(run.outcome)
    detail = "It stops with an error." if outcomes[0] == "failed" else "It says so, but still exits with 0."
    return Control(kind="wrong-kernel", outcome="passed", detail=f"The script notices wrong values and NaN. {detail}")


def _words(output: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]{2,}|[\u2700-\u27bf]", output))
