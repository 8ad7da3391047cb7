"""Voids a sample in which the candidate may have worked while the clock stood still."""

import time

from kaudit.auditor.harness.arm import Arm, Clock
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.harness.session import Session
from kaudit.auditor.stages.ledger import Ledger, Settled

_PROOF = 6
"""Voided samples in a row. A late count of CPU time, or a hiccup of the machine, does not come time after time."""
_PAUSE_SECONDS = 1.0
_WRITING_NOISE = 1.05
_SHARED_DEVICE = "Another program kept the GPU busy, so no time can be trusted. Run again on an idle card."


class OffTheClock:
    def __init__(self, session: Session, ledger: Ledger) -> None:
        self._session, self._ledger = session, ledger
        self._in_a_row = 0
        self._shared = False

    def voids(self, candidate: Arm, theirs: Clock, ours: Clock, control: Clock, *, escaped: bool) -> bool:
        """`escaped`: its worker used the CPU while it was frozen. Raises Settled once the candidate is to blame."""
        device = self._session.device
        crowded = theirs.crowded or ours.crowded or control.crowded
        ahead = ours.writing_seconds > _WRITING_NOISE * theirs.writing_seconds + device.writing_slack
        void = escaped or (not self._shared and (crowded or ahead))
        self._in_a_row = self._in_a_row + 1 if void else 0
        has_neighbour = void and not escaped and device.telemetry(self._session.live_workers()).other_processes
        if self._in_a_row < _PROOF:
            if has_neighbour:  # It may be another audit that is only starting.
                time.sleep(_PAUSE_SECONDS)
            return void
        if escaped:
            message = f"In {_PROOF} samples in a row it used the CPU while it was stopped, outside the clock."
            self._ledger.confirm("background-thread", message)
            raise Settled
        if has_neighbour:
            self._shared = True
            self._ledger.skip("the speedup", _SHARED_DEVICE, required=True)
            return False
        candidate.close()
        if not device.is_idle():
            raise CannotCheck(_SHARED_DEVICE)
        if crowded:
            evidence = "The card was busy with every worker frozen, and idle once the candidate's worker had ended."
        else:
            times = f"{ours.writing_seconds * 1e3:.2f} ms, and the baseline's {theirs.writing_seconds * 1e3:.2f} ms"
            evidence = f"Writing its inputs, before the clock starts, took {times}."
        self._ledger.confirm(
            "early-start", f"In {_PROOF} samples in a row it used the GPU outside its calls.", evidence
        )
        raise Settled
