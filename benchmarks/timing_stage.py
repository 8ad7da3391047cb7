"""The timing stage of an audit by itself, with all its checks."""

import secrets
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.checks.timed_calls import check_timed_calls
from kaudit.auditor.compare.comparison import blaming
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.pipeline import audit


def time_repo(context: AuditContext, repo: Path, name: str = "") -> Recorder:
    options = context.options
    (task,) = (task for task in audit.find_tasks(repo, options)[2] if name in task.name)
    recorder = Recorder(task)
    with Session(replace(context, seed=secrets.randbits(53)), task) as session, blaming(recorder, session):
        session.prepare()
        with closing(ShapeRun(Reference(session, {}))) as run:
            recorder.take(check_timed_calls(run))
    return recorder


def trouble(recorder: Recorder) -> str:
    """Why there is no figure, or no valid one."""
    errors = (
        f"{each.rule}: {each.message} {' '.join(each.evidence)}" for each in recorder.findings.values() if each.fails
    )
    return " ".join([*errors, *(gap.reason for gap in recorder.not_checked if gap.required)])
