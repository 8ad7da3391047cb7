"""The static scan of a file or a folder. It executes nothing."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kaudit.auditor.errors import UsageError
from kaudit.auditor.model.findings import Category, Finding, NotChecked, Severity
from kaudit.auditor.source.files import SOURCE_SUFFIXES, SourceTree
from kaudit.auditor.source.roles import Role, matches
from kaudit.rules.file_report import FileReport
from kaudit.rules.options import ScanOptions
from kaudit.rules.scan_cache import ScanCache


@dataclass(frozen=True)
class ScanResult:
    findings: tuple[Finding, ...]
    not_checked: tuple[NotChecked, ...]
    files_scanned: int
    reach: Mapping[str, frozenset[str]]
    """For each kernel file, the files of the repo that it reaches, itself included."""
    gpu_files: frozenset[str]

    @cached_property
    def failing_rules(self) -> Mapping[str, set[str]]:
        """By path."""
        rules: dict[str, set[str]] = {}
        for finding in self.findings:
            if finding.fails:
                rules.setdefault(finding.path, set()).add(finding.rule)
        return rules


def scan_path(target: Path, options: ScanOptions, only: Container[str] | None = None) -> ScanResult:
    """With `only`, a folder's other files are read only if they are given a role, or a kernel reaches them."""
    if not target.exists():
        raise UsageError(f"{target} does not exist.")
    target = target.resolve() if target.is_dir() else target.parent.resolve() / target.name
    tree = SourceTree(target) if target.is_dir() else SourceTree(target.parent, target.name)
    cache = ScanCache(target, options) if options.use_cache else None
    stored = cache.load() if cache else {}

    reports: dict[str, FileReport] = {}
    pending = _files(tree, options, only) if target.is_dir() else [target.name] * target.name.endswith(SOURCE_SUFFIXES)
    while pending:
        reports |= {path: stored[path] for path in pending if path in stored and stored[path].is_current(tree)}
        if changed := [path for path in pending if path not in reports]:
            # Imported late: loading the rules takes longer than the rest of an unchanged re-scan.
            from kaudit.rules.pool import analyse_all

            reports |= analyse_all(tree, changed, options)
        # What a kernel reaches is read even if it is excluded or lies in a skipped folder.
        reached = {path for report in reports.values() for path in report.reach if path.endswith(SOURCE_SUFFIXES)}
        pending = sorted(reached - set(reports))
    if cache and (kept := reports if only is None else stored | reports) != stored:
        cache.save(kept)
    return _combine(reports, tree)


def _files(tree: SourceTree, options: ScanOptions, only: Container[str] | None) -> list[str]:
    walked = (path for path in tree.walk(options.skip) if not any(matches(path, glob) for glob in options.exclude))
    named = (path for path in options.roles if path.endswith(SOURCE_SUFFIXES) and (tree.root / path).is_file())
    return sorted({*(path for path in walked if only is None or path in only), *named})


def _combine(reports: dict[str, FileReport], tree: SourceTree) -> ScanResult:
    reach = {path: frozenset(report.reach) for path, report in reports.items() if report.role is Role.KERNEL}
    imported = {path for kernel, reached in reach.items() for path in reached - {kernel}}
    findings = [
        finding
        for path, report in reports.items()
        for finding in report.findings
        # A kernel's helpers are judged by how the kernel uses them.
        if not (path in imported and report.role is Role.LIBRARY and finding.category is not Category.BIAS)
    ]
    gaps = [gap for report in reports.values() for gap in report.not_checked]
    for path in tree.unlistable:
        gaps.append(NotChecked(check=f"static analysis of {path}", reason="It cannot be listed.", path=path))
    by_path = {gap.path: gap for gap in sorted(gaps, key=lambda gap: (gap.path, gap.required))}
    gpu_files = frozenset(path for path, report in reports.items() if report.needs_gpu)
    return ScanResult(_distinct(findings), tuple(by_path.values()), len(reports), reach, gpu_files)


def _distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for a rule and a line: the gravest."""
    kept: dict[tuple[str, int, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: list(Severity).index(finding.severity)):
        kept.setdefault((finding.path, finding.line, finding.rule), finding)
    return tuple(kept[place] for place in sorted(kept))
