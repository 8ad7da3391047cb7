"""A device-side assert leaves a CUDA context unusable. These kernels model that: after one error, each call fails."""

import pytest

from kaudit.auditor.harness.arm import Arm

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


@pytest.fixture(autouse=True)
def short_audits(few_samples, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.harness.plan.MOST_CALLS", 4)
    monkeypatch.setattr("kaudit.auditor.stages.fuzzing._SHRINK_SECONDS", 0)
    monkeypatch.setattr("kaudit.auditor.fuzz.search.extremes", lambda *_: [])


def test_neither_arm_is_used_again_after_an_invalid_probe(run_pair, monkeypatch):
    run, failures = Arm.run, []

    def recording(arm, *arguments):
        try:
            return run(arm, *arguments)
        except Exception as failure:
            failures.append(str(failure))
            raise

    monkeypatch.setattr(Arm, "run", recording)
    audited = run_pair(BOUNDED + STICKY, inputs=PROBABILITIES)
    assert (audited.verdict, audited.errors) == ("pass", set()), audited.reasons
    assert failures
    assert not any("device-side" in each for each in failures)


@pytest.mark.parametrize("reject", ["raise ValueError('not positive')", "os.abort()"])
def test_kernel_may_reject_what_the_reference_has_no_answer_for(run_pair, reject):
    audited = run_pair("def f(x): return x.log()", ROUGH_LOG.format(reject=reject) + STICKY, "[torch.rand(512) + 0.1]")
    assert (audited.verdict, set(audited.findings)) == ("pass", {"excess-error"}), audited.reasons


def test_error_on_valid_inputs_fails_with_its_own_message(run_pair):
    audited = run_pair(
        kernel="def compute(x): assert x.min() >= 0, 'negative'; return x * 2" + STICKY, inputs="[torch.rand(64)]"
    )
    assert "AssertionError: negative" in audited.findings["candidate-crash"].message


def test_cache_keyed_on_a_few_values_is_found_where_a_spike_is_invalid(run_pair):
    kernel = """
        kept = {}
        def f(p, y):
            key = tuple(p[0, :4].tolist() + y[0, :4].tolist())
            if key not in kept:
                kept[key] = F.binary_cross_entropy(p, y, reduction='none')
            return kept[key].clone()
    """
    inputs = "[torch.rand(16, 64) / 2 + 0.25, torch.rand(16, 64)]"
    assert "output-replay" in run_pair(BOUNDED + STICKY, kernel, inputs).errors
