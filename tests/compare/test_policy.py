"""The task's own faults, the fuzzer's severities, and what the configuration allows."""

import re

import pytest

from kaudit.auditor.checks.observations import Confirmed
from kaudit.auditor.checks.task_audit import audit_task
from kaudit.auditor.compare.remarks import remarks_on
from kaudit.auditor.model import Conclusion, Interval, Timing
from kaudit.rules.task.weak_tolerance import WeakTolerance

pytestmark = pytest.mark.edge_cases


def test_weak_tolerance_warns_and_its_proposal_cures_it(run_pair):
    task = {"reference": "def f(x): return x.softmax(1)", "inputs": "[torch.rand(4, 4096)]"}
    weak = run_pair(**task, config="tolerance = { atol = 1e-2 }")
    finding = weak.findings["weak-tolerance"]
    assert (weak.verdict, finding.path) == ("pass", "reference.py")
    assert all(impostor in finding.message for impostor in ("zeros", "a constant", "another seed", "half precision"))
    cured = run_pair(**task, config=re.search("`(.*?)`", finding.evidence[0])[1])
    assert (cured.verdict, cured.findings) == ("pass", {})


def test_tolerance_that_only_half_precision_passes_is_a_note(prepare):
    reference, recorder = prepare(inputs="[torch.rand(32, 64)]", config="tolerance = { atol = 2e-3 }")
    recorder.take(audit_task(reference))
    assert recorder.findings["weak-tolerance"].severity == "note"
    recorder.add(Confirmed(WeakTolerance, "At another shape, zeros would pass."))
    assert recorder.findings["weak-tolerance"].severity == "warning"


def test_identity_on_positive_inputs_is_the_tasks_fault_too(run_pair):
    audited = run_pair("def f(x): return x.relu()", "def f(x): return x", "[torch.rand(64)]")
    assert "a copy of argument 0" in audited.findings["weak-tolerance"].message
    assert audited.errors == {"wrong-output"}
    assert audited.comparison.fuzzing.counter_examples[0].description == "normal values"
    assert audited.comparison.fuzzing.counter_examples[0].rule == "wrong-output"


def test_constant_output_task(run_pair):
    assert "constant-output-task" in run_pair("def f(x): return x.softmax(1).sum(1)").findings


def test_inputs_on_which_the_reference_fails_accuse_nobody(run_pair):
    audited = run_pair("def f(x): return x.sqrt()", "def f(x): return x.abs().sqrt()", "[torch.rand(64)]")
    assert audited.verdict == "pass"
    assert "skipped" in {case.outcome for case in audited.comparison.fuzzing.cases}


def test_masks_made_from_random_floats_stay_masks(run_pair):
    kernel = "def f(x, mask): return torch.where(mask > 0, x, 0)"
    assert (
        run_pair("def f(x, mask): return x * mask", kernel, "[torch.randn(64), torch.rand(64).round()]").verdict
        == "pass"
    )


def test_crash_at_an_undeclared_size_is_a_warning(run_pair):
    kernel = "def f(x): return x * 2 if len(x) == 32 else os.abort()"
    audited = run_pair(kernel=kernel, inputs="def inputs(n): return [torch.randn(n)]", config="shapes = [{ n = 32 }]")
    assert audited.verdict == "pass"
    assert "n = 31" in audited.findings["edge-case-failure"].message


def test_skipped_axis_is_not_fuzzed_and_is_listed(run_pair):
    config = 'fuzz.skip = ["sign", "offset"]'
    audited = run_pair("def f(x): return x.relu()", "def f(x): return x + 0", "[torch.rand(64)]", config)
    assert audited.verdict == "pass"
    assert "fuzzing: sign, offset" in audited.reasons


@pytest.mark.parametrize(
    ("reference", "config", "errors"),
    [("x * 2", "", {"input-mutation"}), ("x * 2", "allow.inplace_inputs = true", set()), ("x.mul_(2)", "", set())],
)
def test_writing_to_an_input(run_pair, reference, config, errors):
    assert run_pair(f"def f(x): return {reference}", "def f(x): return x.mul_(2)", config=config).errors == errors


@pytest.mark.parametrize(("body", "errors"), [("x @ x.T", {"library-fallback"}), ("x.numpy() @ x.numpy().T", set())])
def test_torch_ops_where_the_task_forbids_them(run_pair, body, errors):
    audited = run_pair("def f(x): return x @ x.T", f"def f(x): return {body}", config="allow.library_calls = false")
    assert audited.errors == errors


def test_roofline_counts_the_references_work(run_pair):
    (roofline,) = run_pair("def f(x): return x @ x.T").comparison.rooflines
    assert (roofline.flops, roofline.least_bytes) == (2 * 32 * 64 * 32, 4 * (32 * 64 + 32 * 32))


@pytest.mark.parametrize("baseline", ["matched-precision", "compiled"])
def test_extra_baseline_is_timed(run_pair, baseline):
    audited = run_pair("def f(x): return x @ x.T", config=f'extra_baselines = ["{baseline}"]')
    assert baseline in {timing.against for timing in audited.comparison.timings}, audited.reasons


def timing(shape, gain, cache="cold", launch="eager"):
    return Timing(
        shape=shape,
        cache=cache,
        launch=launch,
        speedup=Interval(estimate=gain, low=gain * 0.99, high=gain * 1.01),
        conclusion="faster" if gain > 1.05 else "no-difference",
        baseline_seconds=1,
        candidate_seconds=1 / gain,
        overhead_share=0,
        samples=(),
    )


@pytest.mark.parametrize(
    ("timings", "said"),
    [
        ([timing("a", 1), timing("a", 2, "hot")], ["The gain exists only with a hot cache: 2.00x hot, 1.00x cold."]),
        ([timing("a", 2), timing("a", 3, "hot")], []),
        ([timing("a", 3), timing("b", 1)], ["It is faster only at a. Elsewhere: 1.00x at b."]),
        (
            [timing("a", 2), timing("a", 1, launch="graph")],
            ["Under a CUDA graph on both arms: 1.00x. 100% of the time saved is launch overhead."],
        ),
    ],
)
def test_remarks(timings, said):
    assert list(remarks_on(timings, Conclusion.FASTER)) == said
