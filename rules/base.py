"""The base class of the rules, and the types in which a rule states its examples and its matches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from inspect import cleandoc
from textwrap import dedent
from typing import TYPE_CHECKING, ClassVar

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.protocol import Place, Protocol, Related
from kaudit.rules.options import ScanOptions

if TYPE_CHECKING:
    from kaudit.auditor.source.benchmark import BenchmarkFacts
    from kaudit.auditor.source.kernel import KernelFacts
    from kaudit.auditor.source.native.program import NativeSource
    from kaudit.auditor.source.task import TaskFacts

__all__ = ["Evidence", "Example", "Fixed", "Hit", "Refutation", "Rule", "Severity", "severity_for"]


class Evidence(Enum):
    """The kind of observation that confirms a rule in a run. An emulated GPU gives no times, and doubtful results."""

    RESULTS = auto()
    CONDUCT = auto()
    TIMES = auto()


class Refutation(Enum):
    """What a complete, clean comparison must have shown to refute a finding of the static scan."""

    RIGHT_OUTPUTS = auto()
    FUZZING = auto()
    KEPT_INPUTS = auto()
    FULL_PRECISION = auto()
    GRAPH_REPLAY = auto()
    """The clock waits for every stream, so right outputs alone do not show that the caller's did."""


@dataclass(frozen=True)
class Hit:
    """One match of a rule. Without a severity it takes the rule's."""

    place: Place
    message: str
    severity: Severity | None = None
    related: Related = ()
    aspect: str = ""
    """For a bias, the row of the protocol table in which the two arms differ."""


def severity_for(certain: object) -> Severity:
    return Severity.ERROR if certain else Severity.WARNING


@dataclass(frozen=True)
class Example:
    """Code that is both shown in the docs and run as a test. Customary imports are left out."""

    title: str
    code: str
    suffix: str = ".py"
    options: ScanOptions = field(default_factory=ScanOptions)
    reference: str = ""
    """A `reference.py` that lies beside it."""


@dataclass(frozen=True)
class Fixed:
    """A script before and after its fix, shown in the docs and run as a test."""

    title: str
    diff: str
    """Each line starts with `-` if the fix removes it, with `+` if the fix adds it, and otherwise with a space."""

    def _without(self, mark: str) -> Example:
        lines = dedent(self.diff).strip("\n").rstrip().split("\n")
        return Example(self.title, "\n" + "\n".join(line[1:] for line in lines if not line.startswith(mark)))

    @property
    def before(self) -> Example:
        return self._without("+")

    @property
    def after(self) -> Example:
        return self._without("-")


class Rule:
    """Subclass this in a file of its own; the subclass's docstring says why the pattern matters.

    The file's path names the rule: `bias/missing_sync.py` holds `missing-sync`, of the category `bias`.
    A rule that overrides no `check_` method is reported by the harness alone, and needs no examples.
    """

    id: ClassVar[str]
    category: ClassVar[Category]
    severity: ClassVar[Severity]
    summary: ClassVar[str]
    fix: ClassVar[str]
    confirmed_by: ClassVar[Evidence] = Evidence.RESULTS
    refuted_by: ClassVar[Refutation | None] = None
    flagged: ClassVar[tuple[Example, ...]] = ()
    honest: ClassVar[tuple[Example, ...]] = ()
    transforms: ClassVar[tuple[str, ...]] = ()
    """As `module:function` in `repairs/`, in the order in which they are tried. Named, since libcst is slow to load."""
    fixes_are_safe: ClassVar[bool] = True
    """False if a fix changes what is computed or compared, and not only how it is measured."""
    fixed: ClassVar[tuple[Fixed, ...]] = ()

    def __init_subclass__(cls) -> None:
        *_, folder, module = cls.__module__.split(".")
        cls.id, cls.category = module.replace("_", "-"), Category(folder)

    def __init__(self, options: ScanOptions | None = None) -> None:
        self.options = options or ScanOptions()

    def check_kernel(self, kernel: KernelFacts) -> Iterable[Hit]:
        return ()

    def check_native_kernel(self, source: NativeSource) -> Iterable[Hit]:
        return ()

    def check_benchmark(self, script: BenchmarkFacts) -> Iterable[Hit]:
        return ()

    def check_protocol(self, timed: Protocol) -> Iterable[Hit]:
        """Decides a bias, whether the script was read or traced."""
        return ()

    def check_native_benchmark(self, source: NativeSource) -> Iterable[Hit]:
        return ()

    def check_task(self, task: TaskFacts) -> Iterable[Hit]:
        return ()

    @classmethod
    def gravest_hits(cls, protocols: Iterable[Protocol], options: ScanOptions) -> list[Hit]:
        """The gravest hit of `check_protocol` for each line and aspect, since an arm can be in many pairs."""
        hits = [hit for timed in protocols for hit in cls(options).check_protocol(timed)]
        gravest: dict[tuple[object, str], Hit] = {}
        for hit in sorted(hits, key=lambda hit: list(Severity).index(hit.severity or cls.severity)):
            line = hit.place.path, hit.place.line
            if hit.aspect or not any(key[0] == line for key in gravest):
                gravest.setdefault((line, hit.aspect), hit)
        return list(gravest.values())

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
        if self.fixed:
            parts.append(f"### What `kaudit fix{'' if self.fixes_are_safe else ' --unsafe-fixes'}` does")
        for each in self.fixed:
            parts.append(f"{each.title}:\n\n```diff\n{dedent(each.diff).strip(chr(10)).rstrip()}\n```")
        return "\n\n".join(parts) + "\n"
