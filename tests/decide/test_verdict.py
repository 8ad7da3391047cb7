from kaudit.auditor.compare.records import ComparisonRun
from kaudit.auditor.decide import verdict
from kaudit.auditor.model import Comparison, Finding, Interval, NotChecked, Suppression

MEASURED = Interval(estimate=2, low=1.9, high=2.1)


def suspicion(rule="output-replay", path="a.py", category="hack"):
    return Finding(rule=rule, category=category, severity="error", path=path, line=9, message="read")


def run(name="a", findings=(), cleared=(), gaps=()):
    files = {"candidate": f"{name}.py", "reference": "r.py", "baseline": "r.py"}
    comparison = Comparison(name=name, verdict="incomplete", measured=MEASURED, **files)
    return ComparisonRun(
        comparison, findings, gaps, frozenset({f"{name}.py", "shared.py"}), dict.fromkeys(cleared, "clear")
    )


def test_evidence_merges_into_the_static_finding():
    seen = suspicion().model_copy(update={"status": "confirmed", "line": 1, "message": "ran", "comparison": "a"})
    (merged,) = verdict.merge([suspicion()], [run(findings=(seen,))])
    assert (merged.status, merged.line, merged.message, merged.evidence) == ("confirmed", 9, "read", ("ran",))


def test_note_that_a_run_turns_into_an_error_gives_the_runs_reason():
    note = Finding(**suspicion().model_dump() | {"severity": "note"})
    seen = Finding(**suspicion().model_dump() | {"status": "confirmed", "message": "ran"})
    (merged,) = verdict.merge([note], [run(findings=(seen,))])
    assert (merged.severity, merged.message, merged.evidence) == ("error", "ran", ("read",))
    assert merged.related == ()


def test_note_that_a_run_turns_into_an_error_shows_the_runs_place_too():
    note = Finding(**suspicion().model_dump() | {"severity": "note"})
    seen = Finding(**suspicion().model_dump() | {"status": "confirmed", "line": 30})
    (merged,) = verdict.merge([note], [run(findings=(seen,))])
    assert (merged.line, [place.line for place in merged.related]) == (9, [30])


def test_cleared_suspicion_is_refuted_and_the_kernel_passes():
    cleared = run(cleared=["output-replay"])
    assert verdict.merge([suspicion()], [cleared])[0].status == "refuted"
    assert verdict.judge_comparison(cleared, [suspicion()]).speedup == MEASURED


def test_suspicion_that_no_run_cleared_fails():
    judged = verdict.judge_comparison(run(), [suspicion("harness-snooping")])
    assert (judged.verdict, judged.speedup, judged.measured) == ("fail", None, MEASURED)


def test_shared_code_is_refuted_only_if_every_candidate_was_cleared():
    runs = [run("a", cleared=["output-replay"]), run("b")]
    assert verdict.merge([suspicion(path="shared.py")], runs)[0].status == "suspected"


def test_biased_script_fails_the_audit_but_not_the_kernel():
    static = [suspicion("missing-sync", "bench.py", "bias"), suspicion(path="b.py")]
    assert verdict.judge_comparison(run(), static).speedup == MEASURED
    assert verdict.decide(static[:1], []) == "fail"


def test_not_checked_is_never_passed():
    judged = verdict.judge_comparison(run(gaps=(NotChecked(check="c", reason="r", required=True),)), [])
    assert (judged.verdict, judged.speedup) == ("incomplete", None)
    assert verdict.decide([], [], [judged]) == "incomplete"


def test_suppressed_suspicion_keeps_the_speedup_and_says_so_beside_it():
    waiver = Suppression(kind="config", reason="a false alarm", path="kaudit.toml")
    judged = verdict.judge_comparison(
        run(), [suspicion()], lambda each: each.model_copy(update={"suppression": waiver})
    )
    assert judged.speedup == MEASURED
    assert judged.remarks == ("The error output-replay, suspected at a.py:9, is suppressed: a false alarm",)
