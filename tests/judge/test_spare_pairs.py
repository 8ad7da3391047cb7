from dataclasses import replace

import pytest

from kaudit.auditor.judge import pilot, statistics, timing
from kaudit.auditor.model import Telemetry
from kaudit.auditor.sandbox.budget import Budget


@pytest.mark.parametrize(("share_of_a_pair", "pairs"), [(0.01, 5), (0.2, 3), (0.3, 2)])
def test_spare_pairs_leave_time_for_the_other_checks(run_pair, context, monkeypatch, share_of_a_pair, pairs):
    taken, take, make_plan = [], timing._take_samples, pilot.make_plan
    monkeypatch.setattr(timing, "_take_samples", lambda *args: taken.append(take(*args)))
    monkeypatch.setattr(pilot, "make_plan", lambda *args, **how: replace(make_plan(*args, **how), spare_pairs=3))
    monkeypatch.setattr(statistics, "calm_pairs", lambda _: -1)
    monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry())
    monkeypatch.setattr(Budget, "remaining", lambda budget: budget.seconds * (1 - share_of_a_pair * len(taken)))
    assert (run_pair().verdict, len(taken)) == ("pass", pairs)
