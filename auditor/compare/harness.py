"""Opens the harness on this machine, and keeps it open from one candidate to the next.

The modules that import torch are imported late, since --static-only must do without.
"""

import math
import os
import secrets
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Self

from kaudit.auditor.compare.records import Candidate, ComparisonRun, Interrupted, Progress, not_run
from kaudit.auditor.devices.names import cores_named
from kaudit.auditor.errors import UsageError
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.options import Options
from kaudit.rules.incorrect.syntax_error import SyntaxErrorInKernel

if TYPE_CHECKING:
    from kaudit.auditor.compare.task_cache import TaskCache
    from kaudit.auditor.judge.context import AuditContext

_CALM_READINGS, _BETWEEN_READINGS = 4, 0.05


@dataclass(frozen=True)
class Retries:
    """What may be spent on a candidate whose timing the machine's noise spoils."""

    most_tries: int = 3
    wait_seconds: float = 10.0
    """For the device to calm down, before each further try."""
    seconds: float = math.inf
    """For all tries. It only keeps a try from starting, and cuts none short."""


_USUAL_RETRIES = Retries()


def fresh_seed(options: Options) -> int:
    return secrets.randbits(53) if options.seed is None else options.seed


@contextmanager
def open_context(options: Options, cores: Collection[int] | None = None) -> Iterator["AuditContext"]:
    if len(options.devices) > 1:
        raise UsageError(f"--device {options.device}: only `kaudit check` takes several devices")
    if sys.platform != "linux":
        raise CannotCheck("Running kernels needs Linux. --static-only works here.")
    from kaudit.auditor.devices.claims import on_cores
    from kaudit.auditor.sandbox.launcher import Launcher

    cores = cores_named(options.device) or cores
    with ExitStack() as stack:
        with on_cores(os.sched_getaffinity(0) if cores is None else cores):
            # The launcher comes first, so that its process imports torch while this one does.
            launcher = stack.enter_context(Launcher(threads=len(cores) if cores else None, backward=options.backward))
            from kaudit.auditor.compare.running import proven_context

            opened = stack.enter_context(proven_context(launcher, options, fresh_seed(options)))
        yield opened


class Harness:
    """Candidates of one task share its trusted workers here, and none can end the audit of the next."""

    def __init__(
        self, options: Options, cores: Collection[int] | None = None, *, many: bool = True, for_rewards: bool = False
    ) -> None:
        """For a lone candidate, a fault of kaudit's own is raised. Among `many` it leaves that one incomplete."""
        self._options, self._cores, self._many = options, cores, many
        self._for_rewards = for_rewards
        self._stack = ExitStack()
        self._context: AuditContext | None = None
        self._cache: TaskCache | None = None

    def opened(self) -> "AuditContext":
        """Raises CannotCheck."""
        if self._context is None or not self._context.launcher.alive:
            self.close()
            opened = self._stack.enter_context(open_context(self._options, self._cores))
            self._context = replace(opened, for_rewards=self._for_rewards)
            from kaudit.auditor.compare.task_cache import TaskCache

            self._cache = self._stack.enter_context(closing(TaskCache(keeps=self._many)))
        return self._context

    def compare(
        self,
        candidate: Candidate,
        progress: Progress,
        *,
        deadline: float = math.inf,
        modelled: bool = False,
        retries: Retries = _USUAL_RETRIES,
    ) -> ComparisonRun:
        """While the machine's noise spoils the timing, it waits and tries again."""
        if SyntaxErrorInKernel.id in candidate.suspected:
            return not_run(candidate, "It does not parse.")
        context, end = self.opened(), min(deadline, time.monotonic() + retries.seconds)
        from kaudit.auditor.judge.seeds import Seeds

        seeds = Seeds(context.seed)
        for number in count(1):
            started = time.monotonic()
            run = self._compare_once(context, candidate, progress, deadline, modelled)
            if number > 1:
                run = run.with_remarks(f"This is try {number}. The machine's noise spoiled the timing before it.")
            took = time.monotonic() - started
            may_wait = end - time.monotonic() - took  # And still end another try of this length in time.
            if not run.is_lost_to_noise or number == retries.most_tries or may_wait < 0:
                break
            try:
                progress("waiting for the machine to calm down")
                if cause := self.wait_for_calm(min(retries.wait_seconds, may_wait)):
                    return replace(run, lasting_disturbance=cause)
            except KeyboardInterrupt:
                raise Interrupted(run) from None
            # A kernel may have stored the inputs of the last try.
            context = replace(context, seed=seeds.named(f"try {number + 1}"))
        return run

    def _compare_once(
        self, context: "AuditContext", candidate: Candidate, progress: Progress, deadline: float, modelled: bool
    ) -> ComparisonRun:
        from kaudit.auditor.compare import running

        if (left := deadline - time.monotonic()) < self._options.timeout:
            context = replace(context.with_options(timeout=left), is_cut_short=True)
        try:
            return running.compare(context, candidate, progress, self._cache, modelled=modelled)
        except Exception as error:
            if not self._many:
                raise
            cause = str(error) if isinstance(error, CannotCheck) else f"kaudit failed: {error!r:.500}."
            return not_run(candidate, f"{cause} Audit it alone, with --only and KAUDIT_DEBUG=1.")

    def wait_for_calm(self, seconds: float) -> str | None:
        """What still disturbs the device after so long. No candidate is alive, so none can be the cause."""
        device, deadline, calm = self.opened().device, time.monotonic() + seconds, 0
        assert self._cache is not None
        while calm < _CALM_READINGS:
            time.sleep(_BETWEEN_READINGS)
            cause = device.telemetry(self._cache.live_workers()).disturbance
            calm = 0 if cause else calm + 1
            if cause and time.monotonic() > deadline:
                return cause
        return None

    def close(self) -> None:
        self._context = None
        try:
            self._stack.close()
        except CannotCheck:  # The launcher has gone, and its workers with it.
            return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
