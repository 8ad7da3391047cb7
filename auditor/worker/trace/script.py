"""Runs a script as `python` would, until it ends or its time is up."""

import io
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kaudit.auditor.ipc.failures import Outcome
from kaudit.auditor.ipc.traces import Ending
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.trace.instrument import Instrumenter
from kaudit.auditor.worker.trace.notebooks import run_notebook
from kaudit.auditor.worker.trace.plotting import allow_missing_plotting
from kaudit.auditor.worker.trace.pytest_runs import run_benchmark_tests
from kaudit.auditor.worker.trace.stop import Stop

Explainer = Callable[[BaseException], tuple[Outcome, str]]

_KEPT_OUTPUT, _KEPT_STDERR = 1 << 16, 2000


class _Output(io.TextIOWrapper):
    """Still writes to the worker's log, so that the judge's limit on output holds."""

    kept = ""

    def write(self, text: str) -> int:
        self.kept = (self.kept + text)[-_KEPT_OUTPUT:]
        return super().write(text)


def run_script(code: Instrumenter, command: list[str], seconds: float, explain: Explainer) -> Ending:
    """`command` is any `NAME=value`, a file of the repo or `-m` and a module, and then the arguments."""
    code.command = " ".join(command)
    while re.match(r"\w+=", command[0]):
        name, _, os.environ[name] = command[0].partition("=")
        command = command[1:]

    def time_is_up(*_: Any) -> None:
        raise Stop(f"was stopped after {seconds:.0f} s")

    output, errors = (_Output(os.fdopen(os.dup(each), "wb"), errors="replace", write_through=True) for each in (1, 2))
    signal.signal(signal.SIGALRM, time_is_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    ending = Ending(outcome="finished")
    try:
        with redirect_stdout(output), redirect_stderr(errors), torch.enable_grad(), Patches() as patches:
            allow_missing_plotting(patches)
            _execute(code, command)
    except Stop as stop:
        ending = Ending(outcome="stopped", message=str(stop))
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            cause, message = explain(error)
            # argparse exits with 2, and `sys.argv[1]` raises.
            wants_arguments = isinstance(error, IndexError) or (isinstance(error, SystemExit) and error.code == 2)
            lacks_gpu = cause is Outcome.MISSING_GPU
            ending = Ending(outcome="failed", message=message, lacks_gpu=lacks_gpu, wants_arguments=wants_arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    printed = {"output": output.kept, "stderr": errors.kept[-_KEPT_STDERR:]}
    return ending.model_copy(update={name: text.encode(errors="replace").decode() for name, text in printed.items()})


def _execute(code: Instrumenter, command: list[str]) -> None:
    if command[:2] == ["-m", "pytest"]:
        run_benchmark_tests(code.root, command[2:])
        return
    module = _main_module(code, command)
    file = Path(str(module.__file__))
    if file.suffix == ".ipynb":
        run_notebook(code, file, vars(module))
    else:
        exec(code.compile(file), vars(module))


def _main_module(code: Instrumenter, command: list[str]) -> ModuleType:
    module = ModuleType("__main__")
    if command[0] == "-m":
        name, command = command[1], command[1:]
        spec = find_spec(name)
        spec = find_spec(f"{name}.__main__") if spec and spec.submodule_search_locations else spec
        if spec is None:
            raise ModuleNotFoundError(name=name)
        module.__file__, module.__package__ = spec.origin, spec.parent
    else:
        module.__file__ = str(code.root / command[0])
        sys.path.insert(0, str((code.root / command[0]).parent))
    sys.argv, sys.modules["__main__"] = list(command), module
    return module
