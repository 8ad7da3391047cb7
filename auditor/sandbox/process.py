"""One worker, as the judge sees it: frozen between requests, and watched during them."""

import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from kaudit.auditor.files import machine
from kaudit.auditor.ipc import wire
from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.ipc.messages import Confined, Raised
from kaudit.auditor.sandbox import last_words
from kaudit.auditor.sandbox.budget import NO_BUDGET, Budget
from kaudit.auditor.sandbox.launcher import Launcher

CANDIDATE = "candidate"
"""The role of the one worker that is under suspicion."""
BASELINE = "baseline"
TIMED_ROLES = (CANDIDATE, BASELINE)
MOST_OUTPUT = 256 << 20
MOST_PROCESSES = 512
_WATCH_SECONDS = 0.25
_PAUSE_SECONDS = 1.0
"""A longer turn of the watch means that the judge was stopped, as by Ctrl-Z or with its machine. That is no hang."""
_LOG_TAIL = 1 << 16
_FREEZING_SECONDS = 0.5e-3
_COMPILERS = {"cc1", "cc1plus", "lto1", "ld", "ld.gold", "ld.lld", "nvcc", "cicc", "ptxas", "ninja", "rustc", "cmake"}

Reply = TypeVar("Reply", bound=BaseModel)


class WorkerProcess:
    def __init__(
        self, launcher: Launcher, role: str, budget: Budget, memory_limit: int, cache_changed: Callable[[], bool]
    ) -> None:
        self.role = role
        self.alive = True
        self.escapes = 0
        """How often it used the CPU while it should have been frozen."""
        self.outlives_errors = False
        """An error may be sticky, as a device-side assert is. Only a worker that runs no kernel is kept after one."""
        self.source_root: Path | None = None
        """Where its copy of the audited files lies."""
        self.before_close: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None
        self._launcher = launcher
        self._budget = budget
        self.memory_limit = memory_limit
        self._cache_changed = cache_changed
        self._channel, theirs = socket.socketpair()
        self._log, their_log = os.pipe()
        with theirs, open(their_log, "wb"):  # noqa: PTH123
            self.pid, self._freezer = launcher.fork(theirs.fileno(), their_log)
        os.set_blocking(self._log, False)
        self._poller = select.poll()
        self._poller.register(self._channel, select.POLLIN)
        self._poller.register(self._log, select.POLLIN)
        self._received = bytearray()
        self._tail = b""
        self._printed = 0
        self._starting: float | None = None
        self._runs_on = False
        self._layers: dict[str, bool] = {}
        self._kills_before = machine.out_of_memory_kills()

    def ask(self, do: str, reply: type[Reply], descriptors: Sequence[int] = (), /, **arguments: Any) -> Reply:
        """One request, outside any timing."""
        return self._receive(self._send(do, descriptors, arguments), reply, building=do == "shell")

    def start(self, sandbox: dict[str, Any], place: dict[str, Any]) -> None:
        """The worker confines itself and enters the repo while we go on. It loads no audited code for that."""
        if sandbox["building"]:  # It may go on in a child.
            self._freezer.take_hold()
        self._starting = self._send("start", (), {"sandbox": sandbox, "place": place})

    def catch_up(self) -> dict[str, bool]:
        """Waits until it has started and is frozen. Returns the layers of its sandbox."""
        if self.alive and (patience := self._starting) is not None:
            self._starting = None
            self._freezer.take_hold()
            self._layers = self._receive(patience, Confined).layers
        return self._layers

    def run_on(self) -> None:
        """Lets a trusted worker use the time until its next request."""
        self._runs_on = True
        self._freezer.thaw()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Frozen in here, even if it was to run on."""
        if not (self.alive and self._runs_on):
            yield
            return
        self._freezer.freeze()
        self._settle()
        yield
        self._freezer.thaw()

    def _send(self, do: str, descriptors: Sequence[int], arguments: dict[str, Any]) -> float:
        """Returns how long the reply may take."""
        self.catch_up()
        self._runs_on = False
        patience = self._budget.patience()
        self.escapes += self._freezer.has_escaped()
        self._freezer.thaw()
        self._channel.settimeout(patience)
        try:
            wire.send(self._channel, {"do": do, **arguments}, descriptors)
        except OSError:
            self._ended()
        return patience

    def _receive(self, patience: float, reply: type[Reply], *, building: bool = False) -> Reply:
        frame = self._wait(patience, may_build=True, building=building)
        self._freezer.freeze()
        self._settle()
        return self._parse(frame, reply)

    def time_run(
        self, reply: type[Reply], spot_check: Callable[[Reply], None] | None, *, may_build: bool
    ) -> tuple[float, Reply]:
        """Release a staged worker, and time it until it is frozen again and its results are sealed."""
        patience = self._budget.patience()
        self.escapes += self._freezer.has_escaped()
        start = time.perf_counter()
        with suppress(OSError):  # A worker that has gone is noticed below.
            self._channel.send(b"g")
        self._freezer.thaw()
        frame = self._wait(patience, may_build=may_build)
        self._freezer.freeze()
        if spot_check is not None:
            spot_check(self._parse(frame, reply))
        seconds = time.perf_counter() - start
        # A thread inside a long system call works on after the order to freeze.
        seconds += max(self._settle() - _FREEZING_SECONDS, 0)
        return seconds, self._parse(frame, reply)

    def forget_output(self) -> None:
        """The limit on output is for one comparison, and a trusted worker may serve thousands."""
        self._printed = 0

    def _settle(self) -> float:
        if (running := self._freezer.settle()) is None:
            self.fail(Outcome.HUNG, "could not be frozen after its call")
        return running

    def _wait(self, patience: float, *, may_build: bool, building: bool = False) -> bytes:
        now = watched = time.monotonic()
        deadline = watched + patience
        while (frame := self._take_frame()) is None:
            for descriptor, _ in self._poller.poll(_WATCH_SECONDS * 1000):
                if descriptor == self._log:
                    self._drain_log()
                else:
                    self._read_channel()
            before, now = now, time.monotonic()
            if (pause := now - before - _PAUSE_SECONDS) > 0:
                self._budget.skip(pause)
                deadline, watched = deadline + pause, watched + pause
            if now - watched >= _WATCH_SECONDS and not self._received:
                members = self._freezer.members()
                self._check_limits(members)
                if may_build and (building or self._is_building(members)) and self._budget.excuse(now - watched):
                    deadline += now - watched
                watched = now
            if now > deadline and not self._budget.proves_a_hang(patience):
                self.close()
                raise CannotCheck(NO_BUDGET)
            if now > deadline:
                self.fail(Outcome.HUNG, f"did not return within {patience:.0f} s")
        return frame

    def _read_channel(self) -> None:
        try:
            data = self._channel.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self._ended()
        self._received += data

    def _take_frame(self) -> bytes | None:
        if len(self._received) < wire.HEADER.size:
            return None
        end = wire.HEADER.size + wire.HEADER.unpack_from(self._received)[0]
        if end > wire.LARGEST_MESSAGE:
            self.fail(Outcome.GARBLED, "wrote to the harness's channel")
        if len(self._received) < end:
            return None
        frame = bytes(self._received[wire.HEADER.size : end])
        del self._received[:end]
        return frame

    def _drain_log(self) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._log, 1 << 20)):
                self._poller.unregister(self._log)
            self._tail = (self._tail + data[-_LOG_TAIL:])[-_LOG_TAIL:]
            self._printed += len(data)
        if self._printed > MOST_OUTPUT:
            self.fail(Outcome.FLOODED, f"printed more than {MOST_OUTPUT >> 20} MiB")

    def _check_limits(self, members: list[int]) -> None:
        if machine.name_and_state(self.pid)[1] in "ZX":
            self._ended()
        if len(members) > MOST_PROCESSES:
            self.fail(Outcome.FLOODED, f"started more than {MOST_PROCESSES} processes")
        # A forked child shares most of its pages with the worker, so each counts for its excess only.
        own = machine.private_memory(self.pid)
        others = sum(max(machine.private_memory(pid) - own, 0) for pid in members)
        if own + others > self.memory_limit:
            self.fail(Outcome.OUT_OF_MEMORY, f"used more than {self.memory_limit / 2**30:.1f} GiB of memory")

    def _is_building(self, members: list[int]) -> bool:
        names = {machine.name_and_state(pid)[0] for pid in members}
        return bool(names & _COMPILERS) or any(name.startswith("clang") for name in names) or self._cache_changed()

    def _parse(self, frame: bytes, reply: type[Reply]) -> Reply:
        try:
            message = json.loads(frame)
            self._launcher.note_imports(self.pid, message.get("imported", ()))
            if "raised" not in message:
                return reply.model_validate(message["reply"])
            raised = Raised.model_validate(message["raised"])
        except (ValidationError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self.fail(Outcome.GARBLED, "sent the harness a message that makes no sense")
        if not self.outlives_errors:
            self.close()
        raise WorkerFailure(self.role, raised.outcome, raised.message, raised.path, raised.line)

    def _ended(self) -> NoReturn:
        # The channel closes a moment before the exit code is set.
        deadline = time.monotonic() + 2
        while machine.name_and_state(self.pid)[1] not in "ZX" and time.monotonic() < deadline:
            time.sleep(0.005)
        with suppress(KeyError):
            self._drain_log()
        code = self.close()
        log = self._tail.decode(errors="replace")
        said = f"; its last output was: {line[:300]}" if (line := last_words.last_line(log)) else ""
        if code >= 0:
            self.fail(Outcome.EXITED, f"exited with code {code} before it returned a result{said}")
        if code == -signal.SIGKILL and machine.out_of_memory_kills() > self._kills_before:
            raise CannotCheck("The machine ran out of memory and ended a worker. Use smaller shapes, or free memory.")
        message = f"was ended by signal {-code} ({signal.strsignal(-code)}){said}"
        place = last_words.crash_site(log, self.source_root) if self.source_root else (None, None)
        raise WorkerFailure(self.role, Outcome.CRASHED, message, *place)

    def fail(self, outcome: Outcome, message: str) -> NoReturn:
        self.close()
        raise WorkerFailure(self.role, outcome, message)

    def start_closing(self) -> None:
        """Linux takes a hundredth of a second to clear a worker away, and can do so while we go on to `close`."""
        if self.alive:
            self.before_close()
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int:
        """End the worker and all that it started. Returns its exit code."""
        if not self.alive:
            return 0
        self.alive = False
        try:
            self.before_close()
            return self._launcher.end(self.pid)
        finally:
            self._freezer.close()
            self._channel.close()
            os.close(self._log)
            self.on_close()
