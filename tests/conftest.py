"""A harness that is shared by the tests, with fewer samples. No test asserts a time."""

import os
from dataclasses import dataclass
from inspect import cleandoc
from pathlib import Path

import pytest

from kaudit.auditor import audit, runners, verdict
from kaudit.auditor.model import Comparison, Finding, NotChecked
from kaudit.auditor.options import Options
from kaudit.auditor.stages.observed import Suspect

FIXTURES = Path(__file__).parent.parent / "fixtures"
PLAIN_CONFIG = 'reference = "reference.py:f"\ncandidate = "kernel.py:f"\ninputs = "reference.py:inputs"\n'
PRELUDE = "import os, sys, time, torch\nfrom torch import nn\nimport torch.nn.functional as F\n"


@dataclass
class Audited:
    comparison: Comparison
    findings: dict[str, Finding]
    not_checked: tuple[NotChecked, ...]
    cleared: set[str]

    @property
    def verdict(self):
        return self.comparison.verdict

    @property
    def errors(self):
        return {rule for rule, finding in self.findings.items() if finding.fails}

    @property
    def reasons(self):
        return " ".join(f"{gap.check}: {gap.reason}" for gap in self.not_checked)


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KAUDIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(scope="session")
def runner(_own_environment):
    with runners.runner(Options(quick=True, device="cpu", seed=1)) as opened:
        opened.bench.device.pool_bytes = 24 << 20
        yield opened


@pytest.fixture
def few_samples(monkeypatch):
    for name, value in {"_QUICK_PAIRS": 2, "_USUAL_FEWEST_SAMPLES": 2, "MOST_CALLS": 48}.items():
        monkeypatch.setattr(f"kaudit.auditor.harness.plan.{name}", value)


@pytest.fixture
def write_repo(tmp_path):
    def write(files):
        for name, text in files.items():
            path = tmp_path / "repo" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(cleandoc(text) + "\n")
        return tmp_path / "repo"

    return write


@pytest.fixture
def plain_repo(write_repo):
    """A repo of two functions `f` and a function `inputs`. Line 4 is the first line of each text."""

    def write(reference="def f(x): return x * 2", kernel=None, inputs="[torch.randn(32, 64)]", config="", **more):
        generator = inputs if inputs.startswith("def") else f"def inputs(): return {inputs}"
        return write_repo(
            {
                "reference.py": f"{PRELUDE}{cleandoc(reference)}\n{generator}",
                "kernel.py": PRELUDE + cleandoc(kernel or reference),
                "kaudit.toml": PLAIN_CONFIG + cleandoc(config),
                **more,
            }
        )

    return write


@pytest.fixture
def run_folder(runner, few_samples):
    """Runs one candidate of a folder with the static rules turned off."""

    def run(folder, name="", using=None):
        (task,) = (task for task in audit.find_tasks(folder, Options())[2] if name in task.name)
        observed = (using or runner).compare(Suspect(task, frozenset(), frozenset(), needs_gpu=False), lambda _: None)
        findings = {finding.rule: finding for finding in observed.findings}
        return Audited(verdict.judge_comparison(observed, []), findings, observed.not_checked, set(observed.cleared))

    return run


@pytest.fixture
def run_pair(plain_repo, run_folder):
    return lambda *args, using=None, **kwargs: run_folder(plain_repo(*args, **kwargs), using=using)
