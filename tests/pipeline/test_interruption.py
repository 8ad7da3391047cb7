from contextlib import nullcontext

import pytest

from kaudit.auditor import Options, check
from kaudit.auditor.compare.records import UNFINISHED
from kaudit.auditor.pipeline.report_folder import read_report


@pytest.fixture
def run(tmp_path, few_samples, monkeypatch):
    """Audits until the step that holds `until`. Returns the stored report, and the steps."""
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 4)

    def audit_folder(folder, until=None, **options):
        steps = []

        def progress(step):
            steps.append(step)
            if until and until in step:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt) if until else nullcontext():
            check(folder, Options(**{"device": "cpu", "output": tmp_path / "out"} | options), progress=progress)
        return read_report(tmp_path / "out"), steps

    return audit_folder


def test_report_keeps_what_was_measured_and_the_unfinished_candidate_runs_again(candidates, run):
    folder = candidates("honest", "honest", "honest")
    report, _ = run(folder, "k1_honest (2/3): fuzzing", allow_incomplete=True)
    done, cut, waiting = report.comparisons
    assert (report.verdict, report.incomplete_allowed, report.not_checked[0]) == ("incomplete", False, UNFINISHED)
    assert (done.verdict, bool(done.speedup)) == ("pass", True)
    assert (cut.verdict, cut.speedup, bool(cut.timings[0].samples)) == ("incomplete", None, True)
    assert (waiting.verdict, waiting.timings) == ("incomplete", ())
    _, steps = run(folder, "copying", resume=True)
    assert steps[-1].startswith("k1_honest")


def test_finding_so_far_is_kept(plain_repo, run):
    report, _ = run(plain_repo(kernel="def f(x): return x.mul_(2)"), "timing")
    assert (report.verdict, report.comparisons[0].errors) == ("fail", ("input-mutation",))
    assert UNFINISHED in report.not_checked


@pytest.mark.parametrize("device", ["cpu", "cpu,cuda"])
def test_earlier_pass_does_not_outlive_an_early_interrupt(plain_repo, run, device):
    assert run(plain_repo(), static_only=True)[0].verdict == "pass"
    report, steps = run(plain_repo(), "reading the source", device=device)
    assert (report.verdict, report.not_checked, len(steps)) == ("incomplete", (UNFINISHED,), 1)


def test_samples_of_the_shape_being_timed_are_kept(plain_repo, run, monkeypatch):
    def stop_after_two(plan, pairs, *_):
        if pairs == 2:
            raise KeyboardInterrupt
        return True

    monkeypatch.setattr("kaudit.auditor.judge.timing._wants_more", stop_after_two)
    (cut,) = run(plain_repo(), "no such step")[0].comparisons
    assert (cut.verdict, cut.speedup) == ("incomplete", None)
    assert {sample.worker_pair for sample in cut.timings[0].samples} == {0, 1}
