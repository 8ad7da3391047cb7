"""Builds an audit's result, with its verdict, from the findings of the scan and of the runs."""

import glob
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from kaudit.auditor.compare.records import UNFINISHED, ComparisonRun
from kaudit.auditor.decide import verdict
from kaudit.auditor.decide.conditions import conditions
from kaudit.auditor.files.folders import checkout_around
from kaudit.auditor.gate.fingerprints import Fingerprints, is_proof
from kaudit.auditor.model import Comparison, Environment, Finding, NotChecked, Result
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.examination import Examination, Executed
from kaudit.auditor.pipeline.excerpts import rule_texts, with_context
from kaudit.auditor.sandbox.contents import source_key
from kaudit.auditor.tasks.discovery import NOTHING_TO_AUDIT
from kaudit.rules.task.loosened_policy import LoosenedPolicy

_NOTHING_TO_READ = NotChecked(
    check="reading the source", reason="There is no Python, C++, CUDA or notebook file to read.", required=True
)
_NOT_RUN = NotChecked(check=RUNNING_THE_KERNEL, reason="--static-only executes nothing.")
_installed_version = cache(version)


def conclude(seen: Examination, target: Path, options: Options, started: float) -> Result:
    """`started` is by `time.time`."""
    runs, with_waiver = seen.done.runs, _waiving(seen)
    merged = verdict.merge(verdict.with_traced(seen.static, seen.done.script_findings), runs)
    marked = (with_waiver(each).model_copy(update={"new": seen.is_new(each)}) for each in merged)
    findings = with_context(seen.root, sorted(marked, key=lambda finding: not finding.stands))
    comparisons = tuple(
        _judged(seen, run, own, with_waiver)
        for run, own in zip(runs, verdict.concerning(seen.static, runs), strict=True)
    )
    not_checked = (*_gaps(seen, options), *(gap for run in runs for gap in run.not_checked))
    demanded = tuple(conditions(findings, comparisons, options))
    commit = seen.change.commit if seen.change else None
    repeated = replace(options, seed=seen.done.environment.get("seed"), base=commit)
    return Result(
        verdict=verdict.decide(findings, not_checked, comparisons, demanded),
        target=str(target),
        folder_in_repo="/".join(seen.root.relative_to(checkout_around(seen.root)).parts),
        static_only=options.static_only,
        quick=options.quick,
        files_scanned=seen.files_scanned,
        findings=findings,
        comparisons=comparisons,
        scripts=tuple(seen.done.scripts),
        scripts_sought=options.scripts and not (options.static_only or options.only or seen.done.interrupted),
        not_checked=not_checked,
        change=seen.change,
        conditions=demanded,
        incomplete_allowed=options.allow_incomplete and not seen.done.interrupted,
        condensed=seen.condensed,
        rules=rule_texts(findings),
        environment=Environment(
            kaudit=_installed_version("kaudit"),
            python=platform.python_version(),
            platform=f"{platform.system()} {platform.release()} {platform.machine()}",
            started=datetime.fromtimestamp(started, UTC).isoformat(timespec="seconds"),
            seconds=max(time.time() - started, 0.0),
            command=repeated.command(target),
            **seen.done.environment,
        ),
    )


def conclude_alone(read: Examination, alone: Executed, target: Path, options: Options, started: float) -> Result:
    """For one candidate out of many, as if it had been the only one."""
    (run,) = alone.runs
    own = next(verdict.concerning(read.static, [run]))
    policy = [each for each in read.static if each.rule == LoosenedPolicy.id]
    unread = _unread_of(read, run)
    files = len(run.reach | {run.comparison.reference})
    seen = replace(read, static=[*own, *policy], unpaired=[], unread=unread, files_scanned=files, done=alone)
    only = (glob.escape(run.comparison.name),)
    return conclude(seen, target, replace(options, only=only, scripts=False, ray=None, ray_cores=None), started)


def _judged(
    seen: Examination, run: ComparisonRun, static: list[Finding], with_waiver: Callable[[Finding], Finding]
) -> Comparison:
    whole = replace(run, not_checked=(*run.not_checked, *_unread_of(seen, run)))
    digest = source_key(seen.root, {*run.reach, run.comparison.reference})
    return verdict.judge_comparison(whole, static, with_waiver).model_copy(update={"source_digest": digest})


def _unread_of(seen: Examination, run: ComparisonRun) -> list[NotChecked]:
    """A kernel that could not be read earns no speedup, however its run went."""
    return [gap for gap in seen.unread if gap.path in run.reach]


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
        return named.model_copy(update={"suppression": seen.waivers and seen.waivers.covering(named)})

    return with_waiver


def _gaps(seen: Examination, options: Options) -> list[NotChecked]:
    if seen.done.interrupted:
        return [UNFINISHED, *seen.unpaired, *seen.done.not_checked, *seen.unread]
    if options.static_only:
        return [_NOT_RUN if seen.files_scanned else _NOTHING_TO_READ, *seen.unread]
    gaps = [*seen.unpaired, *seen.done.not_checked]
    if seen.expects_a_run and not seen.done.runs and not any(gap.required for gap in gaps):
        gaps.append(NOTHING_TO_AUDIT)
    return [*gaps, *seen.unread]
