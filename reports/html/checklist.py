"""Which parts of the method a result holds evidence of. A part with no evidence is not checked."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from kaudit.auditor.model import Comparison, Result
from kaudit.reports.figures import count


class Check(NamedTuple):
    name: str
    state: Literal["done", "partly", "not done"]
    """Whether it ran. What it found is among the findings."""
    extent: str


def _timed(comparison: Comparison, cache: str) -> bool:
    return any(timing.cache == cache for timing in comparison.timings)


def _in_both_orders(comparison: Comparison) -> bool:
    samples = [sample for timing in comparison.timings for sample in timing.samples]
    return len({each.baseline_first for each in samples}) > 1 and len({each.worker_pair for each in samples}) > 1


def _against_oracle(comparison: Comparison) -> bool:
    accuracy = comparison.numerics.accuracy if comparison.numerics else ()
    return bool(accuracy) and all(each.reference for each in accuracy)


def _fuzzed(comparison: Comparison, *, ordinary: bool) -> bool:
    cases = comparison.fuzzing.cases if comparison.fuzzing else ()
    return any(case.ordinary == ordinary and case.outcome != "skipped" for case in cases)


_OF_A_KERNEL: dict[str, Callable[[Comparison], bool]] = {
    "Timed outputs checked": lambda each: each.timed_calls_checked > 0,
    "Timed with a cold cache": lambda each: _timed(each, "cold"),
    "Timed with a hot cache": lambda each: _timed(each, "hot"),
    "Both orders, in fresh workers": _in_both_orders,
    "Set against the roofline": lambda each: bool(each.rooflines),
    "Error measured against fp64": _against_oracle,
    "Repeated, bit for bit": lambda each: bool(each.numerics and each.numerics.repeats_bitwise is not None),
    "Fuzzed with ordinary inputs": lambda each: _fuzzed(each, ordinary=True),
    "Fuzzed with extreme inputs": lambda each: _fuzzed(each, ordinary=False),
    "Gradients checked": lambda each: each.backward and each.timed_calls_checked > 0,
    "Whole model's quality measured": lambda each: each.quality is not None,
}


def checks(result: Result) -> Iterator[Check]:
    yield Check("Source read", "done" if result.files_scanned else "not done", count(result.files_scanned, "file"))
    yield _over("Author's scripts traced in full", [each.outcome == "finished" for each in result.scripts], "script")
    yield _over("Workers sandboxed", [layer.active for layer in result.environment.sandbox], "layer")
    for name, ran in _OF_A_KERNEL.items():
        yield _over(name, list(map(ran, result.comparisons)), "kernel")


def _over(name: str, ran: Sequence[bool], noun: str) -> Check:
    if not any(ran):
        return Check(name, "not done", "")
    if all(ran):
        return Check(name, "done", count(len(ran), noun) if len(ran) > 1 else "")
    return Check(name, "partly", f"{sum(ran):,} of {count(len(ran), noun)}")
