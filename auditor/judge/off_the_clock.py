"""Voids a sample in which the candidate may have worked while the clock stood still."""

import time
from dataclasses import dataclass

from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.judge.arm import Arm, Clock
from kaudit.auditor.judge.session import Session

VOIDED_IN_A_ROW = 6
"""A late count of CPU time, or a hiccup of the machine, does not come this often."""
SHARED_DEVICE = "Another program kept the GPU busy, so no time can be trusted. Run again on an idle card."
_PAUSE_SECONDS = 1.0
_WRITING_NOISE = 1.05


@dataclass
class WorkOffTheClock(Exception):
    """Sample after sample was void, and the candidate is to blame."""

    escaped: bool
    """Its worker used the CPU while it was frozen."""
    crowded: bool
    ours: Clock
    theirs: Clock


class IdleGuard:
    def __init__(self, session: Session) -> None:
        self.device_is_shared = False
        self._session = session
        self._in_a_row = 0

    def voids(self, candidate: Arm, theirs: Clock, ours: Clock, control: Clock, *, escaped: bool) -> bool:
        device = self._session.device
        crowded = theirs.crowded or ours.crowded or control.crowded
        ahead = ours.writing_seconds > _WRITING_NOISE * theirs.writing_seconds + device.writing_slack
        void = escaped or (not self.device_is_shared and (crowded or ahead))
        self._in_a_row = self._in_a_row + 1 if void else 0
        has_neighbour = void and not escaped and device.telemetry(self._session.live_workers()).other_processes
        if self._in_a_row < VOIDED_IN_A_ROW:
            if has_neighbour:  # It may be another audit that is only starting.
                time.sleep(_PAUSE_SECONDS)
            return void
        if has_neighbour:
            self.device_is_shared = True
            return False
        if not escaped:
            candidate.close()
            if not device.is_idle():
                raise CannotCheck(SHARED_DEVICE)
        raise WorkOffTheClock(escaped, crowded, ours, theirs)
