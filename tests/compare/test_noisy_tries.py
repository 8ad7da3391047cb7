import math
import time
from types import SimpleNamespace

import pytest

from kaudit.auditor import Options, check
from kaudit.auditor.compare import harness, running
from kaudit.auditor.model import Telemetry
from kaudit.auditor.pipeline.report_folder import read_report


@pytest.fixture
def audit(plain_repo, context, monkeypatch):
    """Gives the result, and the seed of each try. The first `wide` tries have an interval that says nothing."""

    def run(wide, *, neighbours=3, wait=lambda: None, a_try=0, kernel="def f(x): return x * 2", **options):
        seeds, compare = [], running.compare

        def counted(context, *args, **more):
            seeds.append(context.seed)
            return compare(context, *args, **more)

        monkeypatch.setattr(running, "compare", counted)
        monkeypatch.setattr("kaudit.auditor.compare.summary.says_nothing", lambda *_: len(seeds) <= wide)
        monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry(other_processes=neighbours))
        monkeypatch.setattr(harness.Harness, "wait_for_calm", lambda *_: wait())
        monkeypatch.setattr(harness, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + a_try * len(seeds)))
        return check(plain_repo(kernel=kernel), Options(quick=True, device="cpu", **options)), seeds

    return run


@pytest.mark.parametrize(("wide", "verdict", "tries"), [(0, "pass", 1), (1, "pass", 2), (math.inf, "incomplete", 3)])
def test_speedup_lost_to_noise_is_measured_again_on_new_inputs(audit, wide, verdict, tries):
    result, seeds = audit(wide, budget=200)
    assert (result.verdict, len(seeds), len(set(seeds))) == (verdict, tries, tries)
    said = [each.partition(".")[0] for each in result.comparisons[0].remarks if "try" in each]
    assert said == [f"This is try {tries}"] * (tries > 1)


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ({"wait": lambda: "a neighbour"}, "incomplete"),
        ({"neighbours": 0}, "incomplete"),
        ({"budget": 200, "a_try": 101}, "incomplete"),
        ({"kernel": "def f(x): return x.mul_(2)"}, "fail"),
    ],
    ids=["machine stays busy", "kernel's own variation", "no time for another try", "an error"],
)
def test_no_second_try(audit, case, verdict):
    result, seeds = audit(1, **case)
    assert (result.verdict, len(seeds)) == (verdict, 1)


def test_interrupt_during_the_wait_keeps_the_first_try(audit, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(1, wait=interrupt, output=tmp_path / "out")
    result = read_report(tmp_path / "out")
    assert result.verdict == "incomplete"
    assert result.comparisons[0].measured is not None
