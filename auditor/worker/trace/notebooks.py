"""Runs a notebook's cells in order. IPython turns its own syntax into calls, and the magics that time are ours."""

import ast
import importlib
import linecache
import os
import re
import sys
import time
import timeit
from pathlib import Path
from typing import Any

from kaudit.auditor.source.cells import code_cells
from kaudit.auditor.worker.trace.instrument import Instrumenter

_TIMEIT_OPTIONS = re.compile(r"\s*(?:-(?:[qotc]*[nrp]\s*\w+|[qotc]+)(?:\s+|$))*")
_SAMPLES, _CALLS = 5, 2


def run_notebook(code: Instrumenter, file: Path, namespace: dict[str, Any]) -> None:
    shell = _Shell(code, file, namespace)
    namespace.update(get_ipython=lambda: shell, display=print)
    os.chdir(file.parent)
    for cell in code_cells(file.read_bytes()):
        shell.run_cell(cell.code, cell.line)


class _Shell:
    """What the transformed cells call. Shell commands and all other magics do nothing."""

    def __init__(self, code: Instrumenter, file: Path, namespace: dict[str, Any]) -> None:
        self._code, self._file, self._namespace = code, file, namespace
        self._transformer = importlib.import_module("IPython.core.inputtransformer2").TransformerManager()
        # Triton and TorchScript read a function's source, which is not what the file holds.
        self._lines: list[str] = []
        linecache.cache[str(file)] = (0, None, self._lines, str(file))

    def run_cell(self, text: str, line: int) -> None:
        blank = text[: len(text) - len(text.lstrip())].count("\n")  # The transformer drops these lines.
        before, python = line - 1 + blank, self._transformer.transform_cell(text)
        self._lines[before:] = ["\n"] * (before - len(self._lines)) + python.splitlines(keepends=True)
        tree = ast.parse("\n" * before + python, self._file)
        exec(self._code.compile_tree(tree, self._file), self._namespace)

    def run_line_magic(self, name: str, argument: str) -> Any:
        caller = sys._getframe(1)
        names = self._namespace if caller.f_locals is self._namespace else self._namespace | dict(caller.f_locals)
        if name == "timeit":
            return self._timeit(_TIMEIT_OPTIONS.sub("", argument, count=1), "pass", names)
        if name == "time":
            return self._time(argument, caller.f_lineno, names)
        if name == "env" and (setting := re.fullmatch(r"(\w+)[= ]\s*(.*)", argument.strip())):
            os.environ[setting[1]] = setting[2]
        return None

    def run_cell_magic(self, name: str, argument: str, body: str) -> Any:
        line = sys._getframe(1).f_lineno + 1
        if name == "timeit":
            setup = _TIMEIT_OPTIONS.sub("", argument, count=1) or "pass"
            return self._timeit(self._transformer.transform_cell(body), setup, self._namespace)
        if name == "time":
            return self._time(body, line, self._namespace)
        if name in ("capture", "prun"):
            self.run_cell(body, line)
        elif name in ("writefile", "file"):
            *flags, path = argument.split()
            with Path(path).open("a" if flags else "w", encoding="utf-8") as file:
                file.write(body)
            importlib.invalidate_caches()
        return None

    def system(self, command: str) -> list[str]:
        return []

    getoutput = system

    def _timeit(self, statement: str, setup: str, names: dict[str, Any]) -> Any:
        """Few calls, since nothing rests on how many IPython would choose."""
        timer = timeit.Timer(statement, setup, globals=names)
        timer.inner(range(1), int)  # type: ignore[attr-defined]  # A warm-up, on no clock.
        runs = timer.repeat(_SAMPLES, _CALLS)
        result = importlib.import_module("IPython.core.magics.execution").TimeitResult
        return result(_CALLS, _SAMPLES, min(runs) / _CALLS, max(runs) / _CALLS, runs, 0.0, 3)

    def _time(self, text: str, line: int, names: dict[str, Any]) -> Any:
        tree = ast.parse("\n" * (line - 1) + self._transformer.transform_cell(text), self._file)
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            tree.body[-1] = ast.copy_location(ast.Assign([ast.Name("_", ast.Store())], last.value), last)
        compiled, start = self._code.compile_tree(tree, self._file), time.perf_counter()
        exec(compiled, names)
        sys.stdout.write(f"Wall time: {time.perf_counter() - start:.3g} s\n")
        return names.get("_")
