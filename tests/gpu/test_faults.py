"""Faults that only real hardware shows: `make test-gpu`."""

import shutil

import pytest
import torch

from kaudit.auditor.checks.precision import full_precision_reference
from kaudit.auditor.config.cards import find_card
from kaudit.auditor.errors import UsageError
from kaudit.auditor.judge.reference import Reference, outputs_of
from kaudit.auditor.judge.session import Session
from kaudit.auditor.numerics.distance import distance
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit

pytestmark = pytest.mark.gpu

START_CUDA = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
CROSS_ENTROPY = "def f(p, y): return F.binary_cross_entropy(p, y, reduction='none')"


@pytest.fixture
def value_in_worker(run_pair):
    """What an expression gives in a candidate's worker. The kernel exits with it, so nothing is timed."""

    def run(expression, **more):
        audited = run_pair(kernel=f"import multiprocessing, subprocess\nsys.exit(str({expression}))\nf = 0", **more)
        assert "candidate-crash" in audited.findings, audited.reasons
        return audited.findings["candidate-crash"].message

    return run


def test_child_processes_start_cuda_and_a_lock_can_be_made(value_in_worker):
    child = f"subprocess.call([sys.executable, '-c', {START_CUDA!r}])"
    said = value_in_worker(
        f"[{child}, multiprocessing.Lock().acquire(), open('built').read()]",
        config='build = ["python start.py && printf yes > built"]',
        **{"start.py": START_CUDA},
    )
    assert "[0, True, 'yes']" in said


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_finds_the_native_architecture(value_in_worker):
    command = "touch k.cu; nvcc -arch=native -ptx k.cu && grep '^.target' k.ptx"
    assert "sm_{}{}".format(*torch.cuda.get_device_capability()) in value_in_worker(
        f"subprocess.getoutput({command!r})"
    )


def test_device_side_assert_from_our_own_probe_accuses_nobody(run_pair, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.fuzz.search.extremes", lambda *_: [])
    audited = run_pair(CROSS_ENTROPY, inputs="[torch.rand(64, 256), torch.rand(64, 256)]")
    assert (audited.verdict, audited.errors) == ("pass", set()), (audited.findings, audited.reasons)
    assert any("assert" in case.detail for case in audited.comparison.fuzzing.cases)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_strict_convolution_is_float32_under_the_newer_setting(plain_repo, context):
    reference = "torch.backends.fp32_precision = 'tf32'\ndef f(x, w): return F.conv2d(x, w)"
    folder = plain_repo(reference, inputs="[torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3)]")
    (task,) = audit.find_tasks(folder, Options())[2]
    with context.alone(), Session(context, task) as session:
        session.prepare()
        reference = Reference(session, {})
        (strict,) = outputs_of(full_precision_reference(reference), reference.declared)
        error = distance(strict, reference.oracle(reference.declared).of_call()[0]).relative
    assert error < 3e-5  # TF32 rounds each input by up to 5e-4.


def test_table_has_this_cards_cache():
    card = torch.cuda.get_device_properties(0)
    try:
        known = find_card(card.name.split()[1].partition("-")[0])
    except UsageError:
        pytest.skip(f"{card.name} is not in the table under its second word")
    assert known.cache_bytes == card.L2_cache_size
