from contextlib import closing

from kaudit.auditor.checks.diagnosis import explain_wrong
from kaudit.auditor.ipc.recipe import Recipe


def test_same_output_judged_right_on_a_second_try_is_no_change_of_phase(prepare, monkeypatch):
    reference, _ = prepare(kernel="def f(x): return x * 2 + 1")
    with closing(reference.start_candidate()) as candidate:
        _, wrong = reference.attempt(candidate, reference.declared)
        verdicts = iter([None])  # As at the edge of the margin.
        monkeypatch.setattr(reference, "judge", lambda *_, **__: next(verdicts, wrong))
        rules = [each.rule.id for each in explain_wrong(reference, candidate, wrong, Recipe())]
    assert rules == ["wrong-output"]
