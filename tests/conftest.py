"""A harness that is shared by the tests, with fewer samples. No test asserts a time."""

import gc
import math
import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from inspect import cleandoc
from pathlib import Path

import pytest

from kaudit.auditor.compare import comparison, harness
from kaudit.auditor.compare.harness import open_context
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.compare.records import Candidate
from kaudit.auditor.compare.running import compare
from kaudit.auditor.decide import verdict
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.model import Comparison, Finding, NotChecked, Telemetry
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit, execution

FIXTURES = Path(__file__).parent.parent / "fixtures"
PLAIN_CONFIG = 'reference = "reference.py:f"\ncandidate = "kernel.py:f"\ninputs = "reference.py:inputs"\n'
PRELUDE = "import os, sys, time, torch\nfrom torch import nn\nimport torch.nn.functional as F\n"
EDGE_CASES = ("fuzz_extremes", "check_batch_invariance", "start_next_worker")
"""A fifth of an audit's time. They change no verdict, unless the task requires batch invariance."""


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


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would go through torch and all the tests.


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
def without_a_clock():
    """No test asserts a time, so none pays for a flush, or retakes a sample because of the other test process."""

    def change(device):
        device.draws_ahead = "PYTEST_XDIST_WORKER" not in os.environ  # No core is spare then.
        device.pool_bytes, device.flush, device.telemetry = 8 << 20, lambda: None, lambda workers: Telemetry()

    return change


@pytest.fixture(scope="session")
def context(_own_environment, without_a_clock):
    with open_context(Options(quick=True, device="cpu", seed=1)) as opened:
        without_a_clock(opened.device)
        yield opened


@pytest.fixture
def few_samples(request, monkeypatch):
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks.isdisjoint({"hot_samples", "gpu"}):
        monkeypatch.setattr("kaudit.auditor.judge.pilot.hot_length", lambda *_: (0, None))
    if marks.isdisjoint({"edge_cases", "gpu"}):
        kept = [check for check in comparison.CHECKS if check.run.__name__ not in EDGE_CASES]
        monkeypatch.setattr(comparison, "CHECKS", kept)
    for name, value in {"_QUICK_PAIRS": 2, "_USUAL_FEWEST_SAMPLES": 2, "MOST_CALLS": 16}.items():
        monkeypatch.setattr(f"kaudit.auditor.judge.plan.{name}", value)
    monkeypatch.setattr("kaudit.auditor.judge.pilot._QUICK_RUNS", 2)
    # So few samples give a wide interval on any machine.
    for name in ("_QUICK_SPARE_PAIRS", "_MOST_SPARE_PAIRS"):
        monkeypatch.setattr(f"kaudit.auditor.judge.plan.{name}", 0)
    for name in ("MOST_NOISE", "_WIDEST"):
        monkeypatch.setattr(f"kaudit.auditor.compare.noise.{name}", math.inf)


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
def run_folder(context, few_samples):
    """Runs one candidate of a folder with the static rules turned off."""

    def run(folder, name="", using=None, needs_gpu=False, cache=None):
        (task,) = (task for task in audit.find_tasks(folder, Options())[2] if name in task.name)
        observed = compare(using or context, Candidate(task, frozenset(), frozenset(), needs_gpu), cache=cache)
        findings = {finding.rule: finding for finding in observed.findings}
        return Audited(verdict.judge_comparison(observed, []), findings, observed.not_checked, set(observed.cleared))

    return run


@pytest.fixture
def run_pair(plain_repo, run_folder):
    def run(*texts, using=None, needs_gpu=False, **more):
        return run_folder(plain_repo(*texts, **more), using=using, needs_gpu=needs_gpu)

    return run


@pytest.fixture
def prepare(plain_repo, context):
    """A pair's trusted side and an empty recorder, for running single checks."""
    with ExitStack() as stack:

        def prepared(*texts, **more):
            (task,) = audit.find_tasks(plain_repo(*texts, **more), Options())[2]
            stack.enter_context(context.alone())
            session = stack.enter_context(Session(context, task))
            session.prepare()
            return Reference(session, {}), Recorder(task)

        yield prepared


@pytest.fixture(autouse=True)
def _shared_harness(request, monkeypatch):
    """Whole audits use the session's launcher, unless they are marked `own_harness` or need another kind."""

    def opened(options, cores=None):
        if options.device not in ("auto", "cpu") or options.backward or options.require_sandbox or cores:
            return open_context(options, cores)
        request.getfixturevalue("few_samples")
        shared = request.getfixturevalue("context")
        return nullcontext(replace(shared, options=options, seed=harness.fresh_seed(options)))

    if not any(map(request.node.get_closest_marker, ("own_harness", "gpu"))):
        for module in (harness, execution):
            monkeypatch.setattr(module, "open_context", opened)
