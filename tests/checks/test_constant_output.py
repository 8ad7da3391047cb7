import pytest

from kaudit.auditor import Options, check
from kaudit.auditor.checks.task_audit import audit_task
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.judge.session import Session
from kaudit.auditor.pipeline import audit

pytestmark = pytest.mark.edge_cases


@pytest.mark.parametrize(
    ("output", "inputs", "constant"),
    [
        ("x.mean(1, keepdim=True).softmax(1)", "torch.randn(8, 64)", True),
        ("x.softmax(1).sum(1), x[:, 0] * 0", "torch.randn(8, 64)", True),
        ("F.layer_norm(x, (64,)).mean(1)", "torch.randn(8, 64)", True),
        ("(x + 2).clamp(max=1)", "torch.rand(8, 64)", True),
        ("x.mean()", "torch.rand(1 << 19)", False),
        ("x.mean()", "torch.rand(1 << 19).bfloat16()", False),
        ("x * 2, torch.ones(4)", "torch.randn(8, 64)", False),
        ("x.masked_fill(torch.arange(64) > 0, -1e30)", "torch.randn(8, 64)", False),
        ("x.sum() > 0", "torch.randn(64)", False),
    ],
)
def test_constant_is_told_from_concentrated(output, inputs, constant, plain_repo, context):
    (task,) = audit.find_tasks(plain_repo(f"def f(x): return {output}", inputs=f"[{inputs}]"), Options())[2]
    recorder = Recorder(task)
    with context.alone(), Session(context, task) as session:
        session.prepare()
        recorder.take(audit_task(Reference(session, {})))
    assert (recorder.void_timings is not None) == constant


@pytest.fixture
def audited(plain_repo, few_samples, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 4)
    monkeypatch.setattr("kaudit.auditor.fuzz.search.extremes", lambda *_: [])
    return lambda kernel: check(
        plain_repo("def f(x): return x.mean(1, keepdim=True).softmax(1)", kernel), Options(claimed=50)
    )


def test_task_is_blamed_and_no_figure_is_given(audited):
    result = audited("def f(x): return torch.ones(32, 1)")
    (comparison,) = result.comparisons
    assert (result.verdict, comparison.verdict, comparison.errors) == ("incomplete", "incomplete", ())
    assert (comparison.speedup, comparison.measured, comparison.timings) == (None, None, ())
    assert any(gap.required and "output is constant" in gap.reason for gap in result.not_checked)
    assert ("constant-output-task", "reference.py") in {(each.rule, each.path) for each in result.findings}


def test_wrong_kernel_still_fails_there(audited):
    assert audited("def f(x): return torch.zeros(32, 1)").verdict == "fail"
