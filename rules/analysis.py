"""Applies the rules to one file."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator

from kaudit.auditor.model.findings import Finding, Location, NotChecked, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.files import TOO_DEEP, SourceTree, UnreadableError, is_python
from kaudit.auditor.source.flow.events import Event, Site
from kaudit.auditor.source.gpu import native_needs_gpu, python_needs_gpu
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Piece
from kaudit.auditor.source.parsing import PythonSource
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.roles import (
    DEFINES_ENTRY,
    Role,
    configured_role,
    may_time,
    native_role,
    python_role,
    role_by_name,
)
from kaudit.auditor.source.task import TaskFacts
from kaudit.auditor.source.timing.reading import read_protocols
from kaudit.rules.base import Hit, Rule
from kaudit.rules.columns import column_of
from kaudit.rules.file_report import FileReport
from kaudit.rules.incorrect.syntax_error import SyntaxErrorInKernel
from kaudit.rules.options import ScanOptions
from kaudit.rules.registry import all_rules
from kaudit.rules.wording import sentence

_MILDER = {Severity.ERROR: Severity.WARNING, Severity.WARNING: Severity.NOTE, Severity.NOTE: Severity.NOTE}


def analyse(tree: SourceTree, path: str, options: ScanOptions) -> FileReport:
    analysis = _Analysis(Project(tree), path, options)
    try:
        analysis.run()
    except UnreadableError as error:
        analysis.refuse(error)
    except RecursionError:
        analysis.refuse(UnreadableError(TOO_DEEP))
    except Exception as error:
        # A fault of ours on one file must neither stop the scan nor pass for a clean result.
        analysis.refuse(UnreadableError(f"the analysis failed on it ({type(error).__name__}: {error})"))
    return analysis.report()


class _Analysis:
    def __init__(self, project: Project, path: str, options: ScanOptions) -> None:
        self.project, self.path, self.options = project, path, options
        self.configured = configured_role(path, options.roles)
        self.role = self.configured or role_by_name(path) or Role.OTHER
        self.rules = [type(rule)(options) for rule in all_rules()]
        self.findings: list[Finding] = []
        self.not_checked: list[NotChecked] = []
        self.reach = {path}
        self.needs_gpu = False

    def run(self) -> None:
        text = self.project.text(self.path)
        if is_python(self.path):
            # Known before parsing, so that a kernel which does not parse is an error.
            if not self.configured and DEFINES_ENTRY.search(text):
                self.role = Role.KERNEL
            self._python(self.project.python(self.path))
        else:
            self._native(text)

    def _python(self, source: PythonSource) -> None:
        self._settle_role(python_role(source))
        self.needs_gpu = python_needs_gpu(source)
        kernel_code: Collection[ast.AST] = ()
        if self.role in (Role.KERNEL, Role.LIBRARY):
            kernel_code = self._kernel(source).kernel_code
        elif self.role is Role.REFERENCE:
            task = TaskFacts(self.project, source)
            self._apply(lambda rule: rule.check_task(task))
        if self.role is Role.BENCHMARK or (self.role is not Role.OTHER and may_time(self.path, source.text)):
            self._benchmark(source, kernel_code)

    def _settle_role(self, inferred: Role) -> None:
        is_candidate = self._is_named_by_user and inferred in (Role.LIBRARY, Role.OTHER)
        self.role = Role.KERNEL if is_candidate else self.configured or inferred

    @property
    def _is_named_by_user(self) -> bool:
        """A lone file with no other role is what the user wants judged."""
        return self.path == self.project.tree.lone_file and not self.configured

    def _benchmark(self, source: PythonSource, kernel_code: Collection[ast.AST]) -> None:
        script = BenchmarkFacts(self.project, source, self.options.cache_size, kernel_code)
        if script.regions or script.profiles:
            protocols = list(read_protocols(script, self.options.cache_size))
            # Of two equally grave findings on a line the first is kept, and these know more of the cause.
            self._apply(lambda rule: rule.check_benchmark(script))
            self._apply(lambda rule: rule.gravest_hits(protocols, self.options))
        elif self._is_named_by_user and self.role is Role.BENCHMARK and not role_by_name(self.path):
            self.role = Role.KERNEL
            self._kernel(source)
        for path, names in script.timed_functions.items() if self.role is Role.BENCHMARK else ():
            timed = self.project.python(path)
            has_own_role = python_role(timed) in (Role.KERNEL, Role.REFERENCE)
            if not has_own_role and not configured_role(path, self.options.roles):
                self._timed_code(timed, names)

    def _timed_code(self, source: PythonSource, names: list[str]) -> None:
        """What a script times may be a candidate or a library, so only its calls are judged, and mildly."""
        kernel = KernelFacts(self.project, source, False, self.options.roles, names)
        in_calls = {event for call in kernel.calls if call.entry.name in names for event in call.events}

        def check(rule: Rule) -> Iterator[Hit]:
            for hit in rule.check_kernel(kernel):
                is_grave = (hit.severity or rule.severity) is Severity.ERROR
                if is_grave and in_calls & {hit.place, *(place for place, _ in hit.related)}:
                    yield hit

        self._apply(check, lambda _: True)

    def _kernel(self, source: PythonSource) -> KernelFacts:
        is_candidate = self.role is Role.KERNEL
        entries = self.options.entries.get(self.path, ())
        kernel = KernelFacts(self.project, source, is_candidate, self.options.roles, entries, self.options.references)
        self.reach = kernel.reach
        for path, error in kernel.unreadable.items():
            self._not_checked(path, error, required=not path.endswith((".so", ".pyd")))

        if kernel.cut_short and is_candidate:
            error = UnreadableError("it takes too many steps to follow every call")
            self._not_checked(self.path, error, required=False)

        def is_doubtful(hit: Hit) -> bool:
            places = (hit.place, *(place for place, _ in hit.related if not isinstance(hit.place, Event)))
            return not is_candidate or any(map(kernel.is_dormant, places))

        self._apply(lambda rule: rule.check_kernel(kernel), is_doubtful)
        if kernel.native.pieces:
            self._apply(lambda rule: rule.check_native_kernel(kernel.native), is_doubtful)
        return kernel

    def _native(self, text: str) -> None:
        self._settle_role(native_role(self.path, text))
        self.needs_gpu = native_needs_gpu(self.path, text)
        source = NativeSource([Piece(self.path, text)])
        if self.role is Role.KERNEL:
            self.reach, unreadable = self.project.reach([self.path])
            source = NativeSource(Piece(path, self.project.text(path)) for path in sorted(self.reach - set(unreadable)))
        if self.role in (Role.KERNEL, Role.LIBRARY):
            self._apply(lambda rule: rule.check_native_kernel(source), lambda _: self.role is Role.LIBRARY)
        if self.role is not Role.OTHER and may_time(self.path, text):
            self._apply(lambda rule: rule.check_native_benchmark(source))

    def _apply(
        self, check: Callable[[Rule], Iterable[Hit]], is_doubtful: Callable[[Hit], bool] = lambda _: False
    ) -> None:
        for rule in self.rules:
            for hit in check(rule):
                self._add(rule, hit, is_doubtful(hit))

    def _add(self, rule: Rule, hit: Hit, doubtful: bool = False) -> None:
        severity = hit.severity or rule.severity
        is_held = any(hit.place.path == path and hit.place.line in lines for path, lines in self.project.held_scripts)
        # Whether such a script runs, and in which process, is not known.
        doubtful = severity is Severity.ERROR if is_held else doubtful
        related = (Location(path=place.path, line=place.line, label=label) for place, label in hit.related)
        finding = Finding(
            rule=rule.id,
            category=rule.category,
            severity=_MILDER[severity] if doubtful else severity,
            path=hit.place.path,
            line=hit.place.line,
            column=column_of(hit.place, self.project),
            message=hit.message,
            related=tuple(dict.fromkeys(related)),
        )
        self.findings.append(finding)

    def refuse(self, error: UnreadableError) -> None:
        if self.role is Role.KERNEL and error.malformed:
            hit = Hit(Site(self.path, error.line), f"The kernel does not parse: {error.reason}.")
            self._add(SyntaxErrorInKernel(), hit)
        else:
            self._not_checked(self.path, error, required=self.role is Role.KERNEL)

    def _not_checked(self, path: str, error: UnreadableError, required: bool) -> None:
        reason = f"It does not parse (line {error.line}): {error.reason}." if error.malformed else None
        reason = reason or f"{sentence(error.reason)}."
        gap = NotChecked(check=f"static analysis of {path}", reason=reason, required=required, path=path)
        self.not_checked.append(gap)

    def report(self) -> FileReport:
        return FileReport(
            role=self.role,
            findings=tuple(dict.fromkeys(self.findings)),
            not_checked=tuple(self.not_checked),
            reach=tuple(sorted(self.reach)),
            needs_gpu=self.needs_gpu,
            digests=self.project.digests,
            answers=tuple((each, self.project.tree.answer_digest(each)) for each in sorted(self.project.questions)),
        )
