"""What a rule is: its docs, its examples, and checks over facts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import TYPE_CHECKING, ClassVar, Protocol

from kaudit.auditor.model.findings import Category, Severity
from kaudit.rules.options import ScanOptions

if TYPE_CHECKING:
    from kaudit.auditor.source.benchmark import BenchmarkFacts
    from kaudit.auditor.source.kernel import KernelFacts
    from kaudit.auditor.source.native.program import NativeSource
    from kaudit.auditor.source.task import TaskFacts

_CUSTOMARY_IMPORTS = {"F": "import torch.nn.functional as F", "tl": "import triton.language as tl"} | {
    name: f"import {name}"
    for name in "base64 ctypes functools gc inspect json os statistics sys threading time timeit torch triton".split()  # noqa: SIM905
}
_EXAMPLE_FILES = {Category.BIAS: "bench.py", Category.TASK: "reference.py"}


class Place(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def line(self) -> int: ...


@dataclass(frozen=True)
class Hit:
    """One match of a rule. Without a severity it takes the rule's."""

    place: Place
    message: str
    severity: Severity | None = None
    related: tuple[tuple[Place, str], ...] = ()


@dataclass(frozen=True)
class Example:
    """Code that is both shown in the docs and run as a test. Customary imports are left out."""

    title: str
    code: str
    suffix: str = ".py"
    options: ScanOptions = field(default_factory=ScanOptions)
    reference: str = ""
    """A `reference.py` that lies beside it."""

    @property
    def source(self) -> str:
        code = cleandoc(self.code) + "\n"
        if self.suffix != ".py":
            return code
        imports = [line for name, line in _CUSTOMARY_IMPORTS.items() if re.search(rf"(?<![\w.]){name}[.,]", code)]
        return "\n".join([*imports, code])

    def file_name(self, category: Category) -> str:
        return _EXAMPLE_FILES.get(category, "solution.py").removesuffix(".py") + self.suffix

    def files(self, category: Category) -> dict[str, str]:
        beside = {"reference.py": f"import torch\n{self.reference}\n"} if self.reference else {}
        return {self.file_name(category): self.source} | beside


class Rule:
    """Subclass this in a file under a category's folder; the docstring says why the pattern matters.

    A rule that overrides no `check_` method is reported by the harness alone, and needs no examples.
    """

    id: ClassVar[str]
    category: ClassVar[Category]
    severity: ClassVar[Severity]
    summary: ClassVar[str]
    fix: ClassVar[str]
    flagged: ClassVar[tuple[Example, ...]] = ()
    honest: ClassVar[tuple[Example, ...]] = ()

    def check_kernel(self, kernel: KernelFacts, options: ScanOptions) -> Iterable[Hit]:
        return ()

    def check_native_kernel(self, source: NativeSource, options: ScanOptions) -> Iterable[Hit]:
        return ()

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterable[Hit]:
        return ()

    def check_native_benchmark(self, source: NativeSource, options: ScanOptions) -> Iterable[Hit]:
        return ()

    def check_task(self, task: TaskFacts, options: ScanOptions) -> Iterable[Hit]:
        return ()

    @property
    def is_static(self) -> bool:
        return bool(self.flagged)

    @property
    def explanation(self) -> str:
        parts = [
            f"## {self.id}",
            self.summary,
            f"Category: {self.category}. Default severity: {self.severity}."
            + ("" if self.is_static else " Found only by running the code."),
            "### Why it matters",
            cleandoc(type(self).__doc__ or ""),
            "### Fix",
            self.fix,
        ]
        for heading, examples in (("### Flagged", self.flagged), ("### Not flagged", self.honest)):
            if examples:
                parts.append(heading)
            for example in examples:
                language = "python" if example.suffix == ".py" else "cpp"
                beside = f", beside a reference with `{example.reference}`" if example.reference else ""
                parts.append(f"{example.title}{beside}:\n\n```{language}\n{cleandoc(example.code)}\n```")
        return "\n\n".join(parts) + "\n"
