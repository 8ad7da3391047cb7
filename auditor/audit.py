"""An audit from start to end: find the tasks, read the source, run the comparisons, decide."""

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from kaudit.auditor import verdict
from kaudit.auditor.config.loading import LoadedConfig, load_config
from kaudit.auditor.errors import UsageError
from kaudit.auditor.execution import Executed, execute
from kaudit.auditor.gate.accepted import suppressions_in
from kaudit.auditor.gate.conditions import conditions
from kaudit.auditor.gate.examination import Examination, config_path
from kaudit.auditor.gate.fingerprints import Fingerprints, is_proof
from kaudit.auditor.gate.proposal import open_proposal
from kaudit.auditor.gate.review import Review
from kaudit.auditor.gate.waivers import Waivers, check_suppressions
from kaudit.auditor.model import Environment, Finding, NotChecked, Result
from kaudit.auditor.options import Options
from kaudit.auditor.stages import reading
from kaudit.auditor.stages.excerpts import with_context
from kaudit.auditor.stages.observed import Progress
from kaudit.auditor.tasks.discovery import NOTHING_TO_AUDIT, discover
from kaudit.auditor.tasks.task import Task

_NOTHING_TO_READ = NotChecked(
    check="reading the source", reason="There is no Python, C++, CUDA or notebook file to read.", required=True
)
_NOT_RUN = NotChecked(check="running the kernel", reason="--static-only executes nothing.")


def audit(target: Path, options: Options, progress: Progress) -> Result:
    started, clock = datetime.now(UTC), time.monotonic()
    with _examine(target, options, progress) as seen:
        runs, with_waiver = seen.done.runs, _waiving(seen)
        merged = verdict.merge(verdict.with_traced(seen.static, seen.done.script_findings), runs)
        marked = (with_waiver(each).model_copy(update={"new": seen.is_new(each)}) for each in merged)
        findings = with_context(seen.root, sorted(marked, key=lambda finding: not finding.stands))
        comparisons = tuple(verdict.judge_comparison(run, seen.static, with_waiver) for run in runs)
    not_checked = (*_gaps(seen, options), *(gap for run in runs for gap in run.not_checked))
    demanded = tuple(conditions(findings, comparisons, options))
    commit = seen.change.commit if seen.change else None
    repeated = replace(options, seed=seen.done.environment.get("seed"), base=commit)
    return Result(
        verdict=verdict.decide(findings, not_checked, comparisons, demanded),
        target=str(target),
        folder_in_repo=_folder_in_repo(seen.root),
        static_only=options.static_only,
        quick=options.quick,
        files_scanned=seen.files_scanned,
        findings=findings,
        comparisons=comparisons,
        scripts=tuple(seen.done.scripts),
        not_checked=not_checked,
        change=seen.change,
        conditions=demanded,
        incomplete_allowed=options.allow_incomplete,
        environment=Environment(
            kaudit=version("kaudit"),
            python=platform.python_version(),
            platform=f"{platform.system()} {platform.release()} {platform.machine()}",
            started=started.isoformat(timespec="seconds"),
            seconds=time.monotonic() - clock,
            command=repeated.command(target),
            **seen.done.environment,
        ),
    )


@contextmanager
def runnable_tasks(target: Path, options: Options) -> Iterator[list[Task]]:
    """All the tasks, as an audit with these options would run them."""
    if options.base is None:
        yield find_tasks(target, options)[2]
        return
    _check_target(target, options)
    with open_proposal(target, options) as proposal:
        yield list(map(proposal.runnable, proposal.tasks))


def find_tasks(target: Path, options: Options) -> tuple[Path, LoadedConfig, list[Task], list[NotChecked]]:
    """The repo's root, its config, its tasks, and the candidates that have none. A file stands for its own tasks."""
    folder = _check_target(target, options)
    root = folder.resolve()
    config = load_config(folder, options.config)
    skip = [options.output.resolve()] if options.output else []
    tasks, unpaired = discover(
        root, config, skip, configured_only=options.static_only, only=None if target.is_dir() else target.name
    )
    return root, config, tasks, unpaired


def _check_target(target: Path, options: Options) -> Path:
    """Returns its folder."""
    if not (target.is_dir() or target.is_file()):
        raise UsageError(f"{target}: no such file or folder")
    folder = target if target.is_dir() else target.parent
    if options.output and folder.resolve().is_relative_to(options.output.resolve()):
        raise UsageError(f"--output {options.output} holds the audited code; name a folder of its own")
    return folder


@contextmanager
def _examine(target: Path, options: Options, progress: Progress) -> Iterator[Examination]:
    if options.base is not None:
        _check_target(target, options)
        progress(f"reading {options.base} and the change")
        with open_proposal(target, options) as proposal:
            yield Review(proposal, target, options).examine(progress)
        return
    root, config, tasks, gaps = find_tasks(target, options)
    check_suppressions(config)
    trusted = options.config is not None
    accepted = suppressions_in(options.baseline, options.baseline) if options.baseline else {}
    progress("reading the source")
    scan = reading.read_source(target, config, tasks, options)
    yield Examination(
        root=root,
        files_scanned=scan.files_scanned,
        static=[*scan.findings, *reading.loosened_policy(root, config, trusted=trusted)],
        unpaired=gaps,
        unread=list(scan.not_checked),
        done=Executed() if options.static_only else execute(target, config, tasks, scan, options, progress),
        waivers=Waivers(config if trusted else None, config_path(root, config), Fingerprints(root), accepted),
    )


def _waiving(seen: Examination) -> Callable[[Finding], Finding]:
    """Gives a finding its fingerprint, and the suppression that covers it."""
    source = Fingerprints(seen.root)
    reach = {run.comparison.name: run.reach for run in seen.done.runs}

    def with_waiver(finding: Finding) -> Finding:
        if is_proof(finding):
            fingerprint = source.of_proof(finding, reach.get(finding.comparison or "") or [finding.path])
        else:
            fingerprint = source.at(finding.rule, finding.path, finding.line)
        named = finding.model_copy(update={"fingerprint": fingerprint})
        return named.model_copy(update={"suppression": seen.waivers.covering(named)})

    return with_waiver


def _gaps(seen: Examination, options: Options) -> list[NotChecked]:
    if options.static_only:
        return [_NOT_RUN if seen.files_scanned else _NOTHING_TO_READ, *seen.unread]
    gaps = [*seen.unpaired, *seen.done.not_checked]
    if seen.expects_a_run and not seen.done.runs and not any(gap.required for gap in gaps):
        gaps.append(NOTHING_TO_AUDIT)
    return [*gaps, *seen.unread]


def _folder_in_repo(root: Path) -> str:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    return "/".join(root.relative_to(top).parts)
