import pytest

from kaudit.auditor.decide import verdict
from kaudit.auditor.decide.conditions import conditions
from kaudit.auditor.model import BaseKernel, Comparison, Finding, Interval, Suppression
from kaudit.auditor.options import Options


def between(low, high):
    return Interval(estimate=(low + high) / 2, low=low, high=high)


def decided(findings=(), options=None, **facts):
    comparison = Comparison(
        **{"name": "k", "candidate": "k", "reference": "r", "baseline": "r", "verdict": "pass"} | facts
    )
    return verdict.decide(findings, (), [comparison], list(conditions(findings, [comparison], options)))


@pytest.mark.parametrize(
    ("facts", "outcome"),
    [
        ({"speedup": between(1.2, 1.4)}, "pass"),
        ({"speedup": between(1.19, 3)}, "fail"),
        ({"speedup": between(0.9, 1.1)}, "fail"),
        ({"verdict": "incomplete", "measured": between(2, 3)}, "incomplete"),
        ({"verdict": "fail", "excused": True, "measured": between(2, 3)}, "fail"),
    ],
)
def test_least_speedup_goes_by_the_validated_interval(facts, outcome):
    assert decided(options=Options(min_speedup=1.2), **facts) == outcome


@pytest.mark.parametrize(
    ("kernel", "outcome"),
    [
        (BaseKernel(speedup=between(0.5, 0.6), conclusion="slower"), "fail"),
        (BaseKernel(speedup=between(0.9, 1.1), conclusion="inconclusive"), "pass"),
        (BaseKernel(detail="It crashed."), "incomplete"),
    ],
)
def test_regression_decides_only_when_asked(kernel, outcome):
    assert decided(options=Options(base="main", regression="fail"), base_kernel=kernel) == outcome
    assert decided(options=Options(base="main"), base_kernel=kernel) == "pass"


@pytest.mark.parametrize(
    ("facts", "failing"),
    [
        ({"severity": "warning"}, ["warning", "note"]),
        ({"severity": "note"}, ["note"]),
        ({"severity": "warning", "status": "refuted"}, []),
        ({"severity": "error", "suppression": Suppression(kind="config", reason="known", path="kaudit.toml")}, []),
    ],
)
def test_fail_on(facts, failing):
    finding = Finding(rule="r", category="bias", path="bench.py", line=1, message="m", **facts)
    levels = ("error", "warning", "note")
    assert [level for level in levels if decided([finding], Options(fail_on=level)) == "fail"] == failing
