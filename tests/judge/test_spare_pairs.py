import pytest

from kaudit.auditor.judge import timing
from kaudit.auditor.sandbox.budget import Budget


@pytest.mark.parametrize(("share_of_a_pair", "pairs"), [(0.01, 5), (0.2, 3), (0.3, 2)])
def test_spare_pairs_leave_time_for_the_other_checks(run_pair, monkeypatch, share_of_a_pair, pairs):
    taken, take = [], timing._take_samples
    monkeypatch.setattr(timing, "_take_samples", lambda *args: taken.append(take(*args)))
    monkeypatch.setattr(timing, "_wants_more", lambda plan, done, *_: done < 5)
    monkeypatch.setattr(Budget, "remaining", lambda budget: budget.seconds * (1 - share_of_a_pair * len(taken)))
    assert (run_pair().verdict, len(taken)) == ("pass", pairs)
