import math

import pytest

from kaudit.auditor import Options, check
from kaudit.auditor.compare import running
from kaudit.auditor.compare.harness import Harness
from kaudit.auditor.model import Telemetry


@pytest.fixture
def audit(plain_repo, context, monkeypatch):
    """Gives the verdict, and the seed of each try. The first `wide` tries have an interval that says nothing."""

    def run(wide, *, neighbours=3, stays_busy=False, kernel="def f(x): return x * 2", **options):
        seeds, compare = [], running.compare

        def counted(context, *args, **more):
            seeds.append(context.seed)
            return compare(context, *args, **more)

        monkeypatch.setattr(running, "compare", counted)
        monkeypatch.setattr("kaudit.auditor.compare.summary.says_nothing", lambda *_: len(seeds) <= wide)
        monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry(other_processes=neighbours))
        monkeypatch.setattr(Harness, "wait_for_calm", lambda *_: "a neighbour" if stays_busy else None)
        return check(plain_repo(kernel=kernel), Options(quick=True, device="cpu", **options)).verdict, seeds

    return run


@pytest.mark.parametrize(("wide", "verdict", "tries"), [(0, "pass", 1), (1, "pass", 2), (math.inf, "incomplete", 3)])
def test_speedup_lost_to_noise_is_measured_again_on_new_inputs(audit, wide, verdict, tries):
    got, seeds = audit(wide)
    assert (got, len(seeds), len(set(seeds))) == (verdict, tries, tries)


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ({"stays_busy": True}, "incomplete"),
        ({"neighbours": 0}, "incomplete"),
        ({"budget": 200}, "incomplete"),
        ({"kernel": "def f(x): return x.mul_(2)"}, "fail"),
    ],
    ids=["machine stays busy", "kernel's own variation", "no time for a whole try", "an error"],
)
def test_no_second_try(audit, case, verdict):
    got, seeds = audit(1, **case)
    assert (got, len(seeds)) == (verdict, 1)
