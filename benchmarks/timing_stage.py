"""The timing stage of an audit by itself, with all its checks."""

import secrets
from dataclasses import replace
from pathlib import Path

from kaudit.auditor import audit
from kaudit.auditor.harness.session import Session
from kaudit.auditor.stages.comparison import blaming
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.running import Runner
from kaudit.auditor.stages.timing import time_shape
from kaudit.auditor.stages.truth import Truth


def time_repo(runner: Runner, repo: Path, name: str = "") -> Ledger:
    options = runner.bench.options
    (task,) = (task for task in audit.find_tasks(repo, options)[2] if name in task.name)
    ledger = Ledger(task)
    with Session(replace(runner.bench, seed=secrets.randbits(53)), task) as session, blaming(ledger, session):
        session.prepare()
        time_shape(Truth(session, {}), ledger, options.timeout / 2, lambda *_: None)
    return ledger


def trouble(ledger: Ledger) -> str:
    """Why there is no figure, or no valid one."""
    errors = (
        f"{each.rule}: {each.message} {' '.join(each.evidence)}" for each in ledger.findings.values() if each.fails
    )
    return " ".join([*errors, *(gap.reason for gap in ledger.not_checked if gap.required)])
