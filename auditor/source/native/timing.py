"""Timed regions of a benchmark that is written in C++."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kaudit.auditor.source.native.program import NativeSource, is_work
from kaudit.auditor.source.native.syntax import NativeFunction, Step, Verb, subject_of

_HOST_CLOCKS = ("now", "clock_gettime", "gettimeofday", "omp_get_wtime", "clock")
_WAIT = re.compile(r"\w*[sS]ynchronize|(?:cuda|hip)(?:Memcpy|Free)|item|cpu")
_UPKEEP = re.compile(r"Memset|Malloc|Free")
SMALLEST_FLUSH = 2**20


@dataclass(frozen=True)
class NativeRegion:
    start: Step
    end: Step
    inside: list[Step]
    flushes: list[tuple[Step, int]]
    """Fills of a buffer that the work does not use, just before the start, with their size in bytes."""

    @property
    def on_host(self) -> bool:
        return self.start.name in _HOST_CLOCKS

    @property
    def waits(self) -> bool:
        return any(_WAIT.fullmatch(step.name) or step.name.endswith("StreamWaitEvent") for step in self.inside)

    @property
    def unawaited(self) -> Step | None:
        """The last launch, if nothing waits for it before the end."""
        for step in reversed(self.inside):
            if _WAIT.fullmatch(step.name):
                return None
            if step.verb is Verb.LAUNCH or (is_work(step) and step.name.startswith(("cu", "hip"))):
                return step
        return None


def native_regions(source: NativeSource) -> Iterator[NativeRegion]:
    for function in source.entry_points:
        steps = source.inlined(function)
        on_host = [index for index, step in enumerate(steps) if step.verb is Verb.CALL and step.name in _HOST_CLOCKS]
        on_device = [index for index, step in enumerate(steps) if step.name.endswith("EventRecord")]
        for readings in (on_host, on_device):
            for first, last in zip(readings[::2], readings[1::2], strict=False):
                inside = steps[first + 1 : last]
                flushes = list(_flushes(source, function, steps, first))
                yield NativeRegion(steps[first], steps[last], inside, flushes)


def _flushes(
    source: NativeSource, function: NativeFunction, steps: list[Step], start: int
) -> Iterator[tuple[Step, int]]:
    # Any other call, or a struct that it is put in, may hand the buffer to the work.
    uses = (step for step in steps if step.name not in source.functions or step.verb is Verb.LAUNCH)
    used = {name for step in uses if not _UPKEEP.search(" ".join((step.name, *step.args))) for name in step.names}
    for step in steps[:start]:
        is_fill = re.fullmatch(r"(?:cuda|hip)Memset(?:Async)?", step.name) and len(step.args) > 2
        if is_fill and step.loops and step.loops == steps[start].loops and subject_of(step.args[0]) not in used:
            size = source.number(step.args[2], function)
            if size is not None and size >= SMALLEST_FLUSH:
                yield step, size
