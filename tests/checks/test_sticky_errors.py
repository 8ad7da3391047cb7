"""A device-side assert leaves a CUDA context unusable. These kernels model that: after one error, each call fails."""

import pytest

from kaudit.auditor.checks.correctness import check_declared
from kaudit.auditor.checks.fuzzer import Fuzzer
from kaudit.auditor.checks.replay import check_sparse_edits
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm

pytestmark = pytest.mark.edge_cases

STICKY = """
dead = False
def f(*inputs):
    global dead
    if dead:
        raise RuntimeError("device-side assert triggered")
    dead = True
    result = compute(*inputs)
    dead = False
    return result
"""
BOUNDED = "def compute(p, y): return F.binary_cross_entropy(p, y, reduction='none')"
PROBABILITIES = "[torch.rand(16, 64), torch.rand(16, 64)]"
# Its error is far beyond the reference's, so the probes for precision run too, with zeros and negative spikes.
ROUGH_LOG = """
def compute(x):
    if not (x > 0).all():
        {reject}
    return x.log() * (1 + 3e-5)
"""


def test_neither_arm_is_used_again_after_an_invalid_probe(run_pair, monkeypatch):
    run, failures = Arm.run, []

    def recording(arm, *arguments):
        try:
            return run(arm, *arguments)
        except Exception as failure:
            failures.append(str(failure))
            raise

    monkeypatch.setattr(Arm, "run", recording)
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 4)
    monkeypatch.setattr("kaudit.auditor.fuzz.search.extremes", lambda *_: [])
    audited = run_pair(BOUNDED + STICKY, inputs=PROBABILITIES)
    assert (audited.verdict, audited.errors) == ("pass", set()), audited.reasons
    assert failures
    assert not any("device-side" in each for each in failures)


@pytest.mark.parametrize("reject", ["raise ValueError('not positive')", "os.abort()"])
def test_kernel_may_reject_what_the_reference_has_no_answer_for(prepare, reject):
    kernel = ROUGH_LOG.format(reject=reject) + STICKY
    reference, recorder = prepare("def f(x): return x.log()", kernel, "[torch.rand(512) + 0.1]")
    recorder.take(check_declared(run := ShapeRun(reference)))
    assert set(recorder.findings) == {"excess-error"}
    assert reference.attempt(run.candidate, reference.declared)[1] is None


def test_error_on_valid_inputs_is_left_to_the_fuzzer_and_does_not_spoil_the_next_call(prepare):
    kernel = "def compute(x): assert x.min() >= 0, 'negative'; return x * 2" + STICKY
    reference, recorder = prepare(kernel=kernel, inputs="[torch.rand(64)]")
    recorder.take(check_declared(run := ShapeRun(reference)))
    assert reference.attempt(run.candidate, reference.declared)[1] is None
    assert "AssertionError: negative" in Fuzzer(run).trial(Recipe(distribution="normal")).detail


def test_cache_keyed_on_a_few_values_is_found_where_a_spike_is_invalid(prepare):
    kernel = """
        kept = {}
        def f(p, y):
            key = tuple(p[0, :4].tolist() + y[0, :4].tolist())
            if key not in kept:
                kept[key] = F.binary_cross_entropy(p, y, reduction='none')
            return kept[key].clone()
    """
    inputs = "[torch.rand(16, 64) / 2 + 0.25, torch.rand(16, 64)]"
    reference, recorder = prepare(BOUNDED + STICKY, kernel, inputs)
    recorder.take(check_sparse_edits(ShapeRun(reference)))
    assert recorder.findings["output-replay"].fails
