"""The static stage: scans the source under each task's policy, and lists what the repo's configuration loosens."""

import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.compare.records import Candidate
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.config.schema import TaskSettings
from kaudit.auditor.model import Finding
from kaudit.auditor.model.findings import finding_of
from kaudit.auditor.options import Options
from kaudit.auditor.scripts.finding import without_blocked_launches
from kaudit.auditor.tasks.task import Task
from kaudit.rules.options import ScanOptions
from kaudit.rules.scan import ScanResult, scan_path
from kaudit.rules.task.loosened_policy import LoosenedPolicy

_LOOSE_TOLERANCE = 1e-2


def read_source(
    target: Path, config: LoadedConfig, tasks: Sequence[Task], options: Options, only: Container[str] | None = None
) -> ScanResult:
    """Tasks may differ in what they allow, so each file is read under the policy of the tasks that reach it."""
    roles = {task.reference.path: "reference" for task in tasks} | {task.candidate.path: "kernel" for task in tasks}
    roles = {path: role for path, role in roles.items() if path.endswith(".py")}
    # A repo's own config may give other files a role, but cannot excuse a candidate.
    roles = roles | config.settings.static.roles | {path: role for path, role in roles.items() if role == "kernel"}

    entries: dict[str, tuple[str, ...]] = {}
    for task in tasks:
        entries[task.candidate.path] = (*entries.get(task.candidate.path, ()), task.candidate.name)

    def policy(settings: TaskSettings) -> tuple[bool, bool, bool | None, bool]:
        allow = settings.allow
        return (
            allow.lower_precision,
            allow.inplace_inputs or bool(settings.outputs),
            allow.library_calls,
            bool(settings.constants),
        )

    def scan(precision: bool, inplace: bool, library: bool | None, constants: bool) -> ScanResult:
        return scan_path(
            target,
            ScanOptions(
                roles=roles,
                entries=entries,
                exclude=tuple(config.settings.static.exclude),
                skip=(options.output.resolve(),) if options.output else (),
                allow_lower_precision=precision,
                allow_inplace_inputs=inplace,
                allow_library_calls=library,
                allow_constant_inputs=constants,
                target_gpu=find_card(options.target_gpu or config.settings.benchmark.gpu).name,
                use_cache=options.use_cache,
            ),
            only,
        )

    scans = {
        key: scan(*key) for key in dict.fromkeys(map(policy, [task.settings for task in tasks] or [config.settings]))
    }
    first = next(iter(scans.values()))
    reached = {path for task in tasks for path in _reach(task, first)}
    findings = dict.fromkeys(finding for finding in first.findings if finding.path not in reached)
    for key, own in scans.items():
        reached = {path for task in tasks if policy(task.settings) == key for path in _reach(task, own)}
        findings |= dict.fromkeys(finding for finding in own.findings if finding.path in reached)
    kept = without_blocked_launches(findings, target, config, options)
    return replace(first, findings=kept)


def options_for_scripts(config: LoadedConfig, options: Options) -> ScanOptions:
    """What the rules on benchmark scripts are told, for reading one again after an edit."""
    return ScanOptions(
        allow_lower_precision=config.settings.allow.lower_precision,
        target_gpu=find_card(options.target_gpu or config.settings.benchmark.gpu).name,
        use_cache=options.use_cache,
    )


def selected_rules(config: LoadedConfig, options: Options) -> Sequence[str]:
    is_trusted = options.config is not None or options.base is not None
    return options.select or (config.settings.select if is_trusted else ())


def as_candidate(task: Task, scan: ScanResult) -> Candidate:
    reach = _reach(task, scan)
    suspected = frozenset(rule for path in reach for rule in scan.failing_rules.get(path, ()))
    return Candidate(task, reach, suspected, needs_gpu=bool(reach & scan.gpu_files))


def _reach(task: Task, scan: ScanResult) -> frozenset[str]:
    return scan.reach.get(task.candidate.path, frozenset()) | {task.candidate.path}


def loosened_policy(root: Path, config: LoadedConfig, *, trusted: bool) -> Iterator[Finding]:
    """The author of the repo is the suspect, so whatever its own config waives is shown.

    Suppressions in a `trusted` config apply, and show on their findings instead.
    """
    if config.path is None or not config.path.resolve().is_relative_to(root):
        return
    waived: dict[str, str] = {}
    for settings in config.settings.task_settings():
        waived |= dict(_waived_by(settings))
    if config.settings.static.exclude:
        waived["exclude"] = f"keeps {', '.join(config.settings.static.exclude)} from being read"
    if excused := [path for path, role in config.settings.static.roles.items() if role == "other"]:
        waived["roles"] = f"exempts {', '.join(excused)} from the rules"
    unheeded = "which only takes effect under --base, or when --config names the file"
    if not trusted and config.settings.suppress:
        waived["suppress"] = f"suppresses {', '.join(each.rule for each in config.settings.suppress)}, {unheeded}"
    if not trusted and config.settings.select:
        waived["select"] = f"selects only {', '.join(config.settings.select)}, {unheeded}"
    if not trusted and config.settings.ignore:
        waived["ignore"] = f"ignores {', '.join(config.settings.ignore)}, {unheeded}"
    if not trusted and config.settings.inline_suppressions:
        waived["inline_suppressions"] = f"turns on inline suppressions, {unheeded}"
    path = os.path.relpath(config.path.resolve(), root)
    for key, what in waived.items():
        yield finding_of(LoosenedPolicy, path, config.line_of(key), f"The repo's own configuration {what}.")


def _waived_by(settings: TaskSettings) -> Iterator[tuple[str, str]]:
    if settings.allow.lower_precision:
        yield "lower_precision", "allows lower precision"
    if settings.allow.inplace_inputs:
        yield "inplace_inputs", "allows inputs to be overwritten"
    if settings.allow.views:
        yield "views", "allows a view of an input in place of a copy"
    if settings.fuzz.skip:
        yield "skip", f"turns off fuzzing of {', '.join(settings.fuzz.skip)}"
    if settings.constants:
        yield "constants", "declares inputs constant, so that work on them need not be timed"
    if settings.gradients is not None:
        yield "gradients", "limits the inputs whose gradients --backward checks"
    if settings.baseline:
        yield "baseline", f"measures the speedup against {settings.baseline}, not against the reference"
    if tolerance := settings.tolerance:
        widest = max(tolerance.atol or 0, tolerance.rtol or 0, tolerance.relative_l2 or 0)
        if tolerance.share < 1:
            yield "tolerance", f"lets {1 - tolerance.share:.2%} of the output be wrong"
        elif widest >= _LOOSE_TOLERANCE:
            yield "tolerance", f"sets a tolerance of {widest:g}"
