"""Records which lines and instructions of the repo run. A kernel can notice that, so no output is judged meanwhile."""

import sys
import threading
from collections import defaultdict
from functools import cache
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any

import torch

from kaudit.auditor.worker.loading import Repo

_MOST_INSTRUCTIONS = 50_000
"""For one call. After so many, only lines are recorded, which is ten times cheaper."""


class Coverage:
    """From its making until the worker ends."""

    def __init__(self, repo: Repo) -> None:
        self._relative = cache(lambda file, root: repo.relative(file))
        self._repo = repo
        self._lines: dict[str, set[int]] = defaultdict(set)
        self._steps: set[int] = set()
        self._instructions = 0
        torch.autograd.set_multithreading_enabled(False)  # Its own threads cannot be traced.
        threading.settrace(self._entered)
        sys.settrace(self._entered)

    def take(self) -> dict[str, Any]:
        """What has run since the last time."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.set_stance("force_eager")  # Compiled code runs none of its lines.
        taken = {"lines": {path: sorted(lines) for path, lines in self._lines.items()}, "steps": sorted(self._steps)}
        self._lines, self._steps, self._instructions = defaultdict(set), set(), 0
        return taken

    def _entered(self, frame: FrameType, event: str, value: Any) -> Any:
        code = frame.f_code
        # The body of a module or a class runs the line of each `def`, which may also hold that function's code.
        if not code.co_flags & CO_OPTIMIZED or (path := self._relative(code.co_filename, self._repo.root)) is None:
            return None
        frame.f_trace_opcodes = self._instructions < _MOST_INSTRUCTIONS
        function = hash((path, code.co_firstlineno, code.co_name))

        def stepped(frame: FrameType, event: str, value: Any) -> Any:
            if event == "line" and frame.f_lineno:
                self._lines[path].add(frame.f_lineno)
                self._steps.add(hash((function, -frame.f_lineno)))
            elif event == "opcode":
                self._steps.add(hash((function, frame.f_lasti)))
                self._instructions += 1
                frame.f_trace_opcodes = self._instructions < _MOST_INSTRUCTIONS
            return stepped

        return stepped
