"""Opens the harness on this machine, and keeps it open from one candidate to the next."""

import os
import secrets
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Self

from kaudit.auditor.errors import UsageError
from kaudit.auditor.harness.failures import CannotCheck
from kaudit.auditor.options import Options
from kaudit.auditor.stages.observed import Observed, Progress, Suspect, not_run

if TYPE_CHECKING:
    from kaudit.auditor.stages.running import Runner


def fresh_seed(options: Options) -> int:
    return secrets.randbits(53) if options.seed is None else options.seed


@contextmanager
def runner(options: Options, cores: Collection[int] | None = None) -> Iterator["Runner"]:
    if len(options.devices) > 1:
        raise UsageError(f"--device {options.device}: only `kaudit check` takes several devices")
    if sys.platform != "linux":
        raise CannotCheck("Running kernels needs Linux. --static-only works here.")
    from kaudit.auditor.harness.devices.claims import on_cores
    from kaudit.auditor.harness.launcher import Launcher

    if options.device.startswith("cpu:"):
        first, _, last = options.device.removeprefix("cpu:").partition("-")
        cores = range(int(first), int(last or first) + 1)
    with ExitStack() as stack:
        with on_cores(os.sched_getaffinity(0) if cores is None else cores):
            # The launcher comes first, so that its process imports torch while this one does.
            launcher = stack.enter_context(Launcher(threads=len(cores) if cores else None, backward=options.backward))
            from kaudit.auditor.stages.running import open_runner

            opened = stack.enter_context(open_runner(launcher, options, fresh_seed(options)))
        yield opened


class Workbench:
    """Candidates of one task share their groundwork here, and none can end the audit of the next."""

    def __init__(self, options: Options, cores: Collection[int] | None = None, *, many: bool = True) -> None:
        """For a lone candidate, a fault of kaudit's own is raised. Among `many` it leaves that one incomplete."""
        self._options, self._cores, self._many = options, cores, many
        self._stack = ExitStack()
        self._runner: Runner | None = None

    def opened(self) -> "Runner":
        """Raises CannotCheck."""
        if self._runner is None or not self._runner.bench.launcher.alive:
            self.close()
            self._runner = self._stack.enter_context(runner(self._options, self._cores))
            if self._many:
                self._stack.enter_context(self._runner.keeper.keeping())
        return self._runner

    def compare(
        self, suspect: Suspect, progress: Progress, *, seconds: float | None = None, modelled: bool = False
    ) -> Observed:
        if "syntax-error" in suspect.suspected:
            return not_run(suspect, "It does not parse.")
        opened = self.opened()
        try:
            return (opened if seconds is None else opened.within(seconds)).compare(suspect, progress, modelled=modelled)
        except Exception as error:
            if not self._many:
                raise
            cause = str(error) if isinstance(error, CannotCheck) else f"kaudit failed: {error!r:.500}."
            return not_run(suspect, f"{cause} Audit it alone, with --only and KAUDIT_DEBUG=1.")

    def close(self) -> None:
        self._runner = None
        try:
            self._stack.close()
        except CannotCheck:  # The launcher has gone, and its workers with it.
            return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
