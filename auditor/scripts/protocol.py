"""The two arms' protocols in words, side by side."""

from collections.abc import Iterator, Mapping

from kaudit.auditor.ipc.traces import Arm
from kaudit.auditor.model import ProtocolRow
from kaudit.auditor.scripts.figures import Statistic
from kaudit.auditor.scripts.pairing import Pair, describe_inputs
from kaudit.rules.wording import mebibytes

_UNFINISHED = {
    "unsynced": "no: the clock stops with work still queued",
    "other stream": "no: the events are on another stream than the work",
    "kernel's stream": "not for the stream that the kernel itself starts",
}


def warm_ups(arm: Arm, statistic: Statistic | None) -> int:
    return arm.warm_ups + (statistic.dropped * arm.calls if statistic else 0)


def protocol_table(pair: Pair, cache_bytes: int, rules: Mapping[str, str]) -> tuple[ProtocolRow, ...]:
    """`rules` gives the finding for each aspect that has one."""
    changed = {name for name, value in pair.baseline.settings.items() if pair.candidate.settings.get(name) != value}
    sides = [
        dict(_aspects(arm, other, statistic, cache_bytes, changed))
        for arm, other, statistic in zip(pair.arms, pair.arms[::-1], pair.statistics, strict=True)
    ]
    if pair.ratio and abs(pair.ratio.factor - 1) > 0.01:
        sides[0]["units"], sides[1]["units"] = f"its time counts {pair.ratio.factor:.3g} times", "its time counts once"
    return tuple(
        ProtocolRow(
            aspect=aspect,
            baseline=text,
            candidate=sides[1][aspect],
            differs=text != sides[1][aspect],
            rule=rules.get(aspect),
        )
        for aspect, text in sides[0].items()
    )


def _aspects(
    arm: Arm, other: Arm, statistic: Statistic | None, cache_bytes: int, changed: set[str]
) -> Iterator[tuple[str, str]]:
    yield "clock", arm.clock
    waits = _UNFINISHED[arm.unfinished] if arm.unfinished else "yes" if arm.on_gpu else "nothing is queued on a CPU"
    yield "waits for the device", waits + (", and starts behind earlier work" if arm.backlog else "")
    yield "cache", _cache_state(arm, cache_bytes)
    extras = [each.what for each in (arm.flush_inside, *arm.setup_inside) if each]
    yield "also on the clock", ", ".join(dict.fromkeys(extras)) or "nothing"
    yield "between samples", "a sleep" if arm.pause else "no pause"
    yield "warm-up calls", "by the helper" if arm.budget else f"{warm_ups(arm, statistic):,}"
    yield "repeats", arm.budget or f"{len(arm.samples):,} x {arm.calls:,} call{'s' * (arm.calls != 1)}"
    yield "order", "first" if arm.last < other.first else "second" if other.last < arm.first else "interleaved"
    yield "launch", "CUDA graph" if arm.graphed else "eager"
    yield "work", "with a backward pass" if arm.has_backward else "forward"
    yield "inputs", describe_inputs(arm)
    kinds = dict.fromkeys(each.values for each in arm.inputs if not each.written and each.values != "not floating")
    drifts = ["changed by each call"] * any(each.accumulates for each in arm.inputs)
    yield "input values", ", ".join([*kinds, *drifts]) or "none are floating"
    yield "threads", arm.settings.get("threads", "unknown")
    flags = [f"{name}: {arm.settings.get(name)}" for name in sorted(changed - {"threads"})]
    yield "backend flags", "; ".join(flags) or "the same"
    yield "statistic", statistic.name if statistic else "not recognised"


def _cache_state(arm: Arm, cache_bytes: int) -> str:
    parts = []
    if arm.flush:
        parts.append(f"flushes {mebibytes(arm.flush.bytes)} (cache {mebibytes(cache_bytes)})")
    if arm.rewarm:
        parts.append("then touches the inputs")
    if arm.rotation_bytes:
        parts.append(f"rotates through {mebibytes(arm.rotation_bytes)} of inputs")
    return ", ".join(parts) or "hot: no flush"
