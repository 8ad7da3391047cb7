"""Ends a script's long loops early once their turns repeat, so that a sweep reaches all of its arms in time."""

import os
from collections.abc import Iterator

from kaudit.auditor.ipc.traces import WHOLE_LOOPS
from kaudit.auditor.worker.trace.clocks import now
from kaudit.auditor.worker.trace.observer import Observer, Step

_GRACE_SECONDS, _LOOP_SECONDS = 3.0, 0.05
_LEAST_TURNS, _LEAST_SAMPLES = 3, 12


class Loops:
    def __init__(self, observer: Observer) -> None:
        self.skipped_seconds = 0.0
        self.repeating: set[str] = set()
        self._observer = observer
        if not os.environ.get(WHOLE_LOOPS):
            observer.hurry_after = now() + _GRACE_SECONDS  # A short script runs exactly as it is.

    def turns(self, site: str, values: range) -> Iterator[int]:
        observer = self._observer
        start, skipped, marks = now(), self.skipped_seconds, observer.marks
        previous, alike = None, 0
        for done, value in enumerate(values, 1):
            position = len(observer.timeline)
            yield value
            steps, takes_samples = observer.timeline[position:], observer.marks != marks
            work = _work(steps)
            previous, alike = work, alike + 1 if work and work == previous else 1
            if alike < (_LEAST_SAMPLES if takes_samples else _LEAST_TURNS):
                continue
            if not takes_samples:
                self.repeating.add(site)
            if (left := len(values) - done) and now() - start > _LOOP_SECONDS and now() > observer.hurry_after:
                self.skipped_seconds += left * (now() - start + self.skipped_seconds - skipped) / done
                if not takes_samples:  # The script will divide by the whole count, so the trace keeps that.
                    observer.timeline.append(Step("skip", steps[0].place, repeated=steps, repeats=left))
                return


def _work(steps: list[Step]) -> object:
    """Equal for two turns that make the same calls on the same memory. None if a call changed its input."""
    made: set[int] = set()
    work = []
    for step in steps:
        if step.before != step.after:
            return None
        if step.kind != "skip":
            work.append((step.key or step.place, [view for view in step.inputs if view.storage not in made]))
            made |= {view.storage for view in step.outputs} - {view.storage for view in step.inputs}
    return work if any(step.kind == "call" and step.inputs for step in steps) else None
