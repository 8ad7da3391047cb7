"""The time that one comparison may take."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kaudit.auditor.ipc.failures import CannotCheck

LONGEST_BUILD_SECONDS = 1800.0
NO_BUDGET = "The budget was used up. Raise --budget, or choose with --only."


class Budget:
    def __init__(self, seconds: float, *, is_cut_short: bool = False) -> None:
        self.seconds, self._is_cut_short = seconds, is_cut_short
        self._longest_request = math.inf
        self.restart()

    def restart(self) -> None:
        self._deadline = time.monotonic() + self.seconds
        self._building = 0.0

    def patience(self) -> float:
        """How long the next request may take. Never so short that bad luck in timing reads as a hang."""
        remaining = self.remaining()
        if remaining <= 0:
            used_up = f"The comparison used up its {self.seconds:g} s. Raise --timeout, or use --quick."
            raise CannotCheck(NO_BUDGET if self._is_cut_short else used_up)
        return min(max(remaining, self.seconds / 2), self._longest_request)

    def proves_a_hang(self, waited: float) -> bool:
        """A hang is the kernel's fault only once it has had all that --timeout would give it."""
        return not self._is_cut_short or waited >= self._longest_request

    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """For inputs that the task never declared, where a hang must not use up the whole budget."""
        self._longest_request = seconds
        try:
            yield
        finally:
            self._longest_request = math.inf

    def skip(self, seconds: float) -> None:
        """Take a pause of the judge off the clock."""
        self._deadline += seconds

    def excuse(self, seconds: float) -> bool:
        """Take time spent building off the clock, unless builds have had all that they may."""
        self._building += seconds
        if self._building > LONGEST_BUILD_SECONDS:
            return False
        self._deadline += seconds
        return True
