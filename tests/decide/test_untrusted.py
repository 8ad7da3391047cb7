"""Nothing that comes from an untrusted process may make a finding or a verdict milder."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.decide import verdict
from kaudit.auditor.decide.conditions import conditions
from kaudit.auditor.model import Comparison, Finding, Interval, Severity, Verdict
from kaudit.auditor.options import Options

FILES = ["kernel.py", "bench.py"]
TRUSTED = {"output-replay": "hack", "wrong-output": "incorrect"}
REPORTED = {"global-backend-flag": "hack", "pinned-l2-cache": "hack"}
TRACED = {"missing-sync": "bias", "unjoined-stream": "hack", "output-replay": "hack"}
COMPILED = {"precision-downgrade": "hack"}
MILDEST_FIRST = [Verdict.PASS, Verdict.INCOMPLETE, Verdict.FAIL]


def findings(rules, status):
    def finding(rule, **fields):
        return Finding(rule=rule, category=rules[rule], status=status, message="m", **fields)

    places = {"path": st.sampled_from(FILES), "line": st.integers(1, 3), "severity": st.sampled_from(Severity)}
    return st.lists(st.builds(finding, st.sampled_from(sorted(rules)), **places), max_size=4)


def outcome(static, traced, run, fail_on):
    merged = verdict.merge(verdict.with_traced(static, traced), [run])
    judged = [verdict.judge_comparison(run, static)]
    demanded = list(conditions(merged, judged, Options(fail_on=fail_on)))
    verdicts = verdict.decide(merged, [], judged, demanded), judged[0].verdict
    return [MILDEST_FIRST.index(each) for each in verdicts], {each.rule for each in merged if each.fails}


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(
    static=findings(TRUSTED | REPORTED | TRACED | COMPILED, "suspected"),
    trusted=findings(TRUSTED, "confirmed"),
    reported=findings(REPORTED, "confirmed"),
    compiled=findings(COMPILED, "suspected"),
    traced=findings(TRACED, "confirmed"),
    fail_on=st.sampled_from(Severity),
)
def test_traces_and_workers_only_add(static, trusted, reported, compiled, traced, fail_on):
    files = {"candidate": "kernel.py", "reference": "r.py", "baseline": "r.py"}
    comparison = Comparison(name="k", verdict="incomplete", measured=Interval(estimate=2, low=1, high=3), **files)
    alone = ComparisonRun(comparison, tuple(trusted), (), frozenset({"kernel.py"}), {})
    told = replace(alone, findings=(*trusted, *reported, *compiled), by_worker=frozenset(REPORTED))
    (before, errors_before), (after, errors_after) = (
        outcome(static, [], alone, fail_on),
        outcome(static, traced, told, fail_on),
    )
    assert all(now >= then for now, then in zip(after, before, strict=True))
    assert errors_before <= errors_after


def test_error_that_a_trace_calls_a_warning_still_fails():
    read = Finding(rule="missing-sync", category="bias", severity="error", path="bench.py", line=9, message="read")
    traced = read.model_copy(update={"severity": Severity.WARNING, "status": "confirmed", "message": "traced"})
    (merged,) = verdict.with_traced([read], [traced])
    assert (merged.fails, merged.evidence) == (True, ("traced",))
