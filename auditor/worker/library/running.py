"""What a worker loads in place of a kernel: a callable that runs a test, and returns one side of what it compares."""

import multiprocessing.process
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from traceback import walk_stack
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy
import torch

from kaudit.auditor.ipc.library_runs import Request, Seen
from kaudit.auditor.worker.emulation.errors import NotModelled
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.library.draws import retyped
from kaudit.auditor.worker.library.parameters import Choice
from kaudit.auditor.worker.library.plugin import Skipped, run_case
from kaudit.auditor.worker.library.statements import guard_statements
from kaudit.auditor.worker.library.watching import TooLarge, Watch
from kaudit.auditor.worker.loading import Repo
from kaudit.auditor.worker.trace.stacks import Stacks
from kaudit.auditor.worker.trace.stop import Stop

if TYPE_CHECKING:
    from kaudit.auditor.worker.emulation.triton_cpu.accesses import Accesses

_CPU_SECONDS = 12.0
"""For work that is not counted."""


class Tests:
    last: ClassVar[tuple[Seen, BaseException | None]]
    """What the last run saw, and the error that ended it."""

    def __init__(self, root: Path) -> None:
        self._root, self._stacks = root, Stacks(root)
        self._watch: Watch | None = None
        self._accesses: Accesses | None = None
        self._choice: Choice | None = None
        # They stay, since the tests' modules are imported only once.
        patches = Patches()
        patches.on_import("triton", partial(self._follow_launches, patches))
        patches.set(multiprocessing.process.BaseProcess, "start", _refuse_processes)
        apply = vars(torch.autograd.Function)["apply"].__func__
        patches.set(torch.autograd.Function, "apply", classmethod(partial(self._apply, apply)))
        guard_statements(patches, self._stacks, self._statement)

    def run(self, text: str) -> list[torch.Tensor]:
        request = Request.model_validate_json(text)
        watch, error, self._choice = Watch(self._stacks, request), None, None
        _seed(0)  # For what a module draws as it is imported.
        try:
            run_case(self._root, request.case, partial(self._watched, watch, request))
        except BaseException as raised:
            error = raised
        # A fallback's result says nothing of the kernel. The next test starts with a clean record.
        unmodelled, NotModelled.first = NotModelled.first, None
        error = unmodelled or error
        outcome = "too-large" if isinstance(error, TooLarge) else "skipped" if isinstance(error, Skipped) else "failed"
        tensors, pairs = ([], ()) if unmodelled or outcome == "too-large" else watch.comparisons.results()
        facts: dict[str, Any] = {"outcome": "ran" if error is None or type(error) is Stop else outcome}
        if choice := self._choice:
            facts |= {"parameters": choice.describe(), "variations": choice.variations}
            facts |= {"shrunk": choice.shrunk, "retyped": choice.retyped, "takes_dtype": choice.takes_dtype}
        op, kernels = watch.subject()
        facts |= {"op": op, "kernels": kernels[:256], "files": tuple(watch.files)[:256], "stray": watch.stray}
        message = str(error)[:300] if outcome == "skipped" else ""
        seen = Seen(message=message, pairs=tuple(map(watch.located, pairs)), **facts)
        Tests.last = seen, error if seen.outcome == "failed" else None
        return tensors

    @contextmanager
    def _watched(self, watch: Watch, request: Request, choice: Choice) -> Iterator[None]:
        self._choice = choice
        with ExitStack() as stack:
            _seed(request.values.seed)
            # Some test modules turn this on for good, and it would fill new memory with NaN in some workers only.
            torch.use_deterministic_algorithms(False) if torch.are_deterministic_algorithms_enabled() else None
            if name := request.wide or (choice.retyped and request.case.dtype):
                stack.enter_context(retyped(getattr(torch, name), watch.in_test))
            signal.signal(signal.SIGPROF, _time_is_up)
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS * request.effort, 1.0)
            stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            stack.callback(setattr, self, "_watch", None)
            self._watch = watch
            with torch.enable_grad(), watch:
                yield

    def _statement(self, asserts: bool) -> AbstractContextManager[None]:
        return self._watch.comparisons.statement(asserts) if self._watch else nullcontext()

    def _follow_launches(self, patches: Patches, triton: ModuleType) -> None:
        kind = triton.runtime.jit.JITFunction
        if hasattr(triton, "knobs") and triton.knobs.runtime.interpret:
            from kaudit.auditor.worker.emulation.triton_cpu.accesses import Accesses

            kind = triton.runtime.interpreter.InterpretedFunction
            self._accesses = Accesses(patches, self._stacks.innermost)
        patches.wrap(kind, "run", self._launch)

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(apply, function, *args, **kwargs)
        return self._watch.apply(run, function) if self._watch else run()

    def _launch(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch = partial(run, kernel, *args, **kwargs)
        if self._watch is None or kwargs.get("warmup"):
            return launch()
        return self._watch.launch(launch, kernel, [*args, *kwargs.values()], self._accesses)


def load(repo: Repo, recipe: Any) -> Callable[[str], list[torch.Tensor]]:
    return Tests(repo.root).run


def _seed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _time_is_up(*_: object) -> None:
    # A module that is left half imported would break later tests.
    if not any(frame.f_code.co_name == "_find_and_load" for frame, _ in walk_stack(sys._getframe())):
        raise TooLarge


def _refuse_processes(_: object) -> None:
    raise Skipped("it starts other processes")
