"""Arms of each kind under the trusted harness, each cheat beside its honest twin."""

import numpy
import pytest
import torch

from kaudit.auditor import api
from kaudit.auditor.api import Options
from kaudit.auditor.scripts import audit
from kaudit.auditor.worker.trace.arrays import as_tensor
from kaudit.auditor.worker.trace.storages import View
from kaudit.auditor.worker.trace.variation import variations_of

SECONDS = """
def seconds(f):
    f()
    return min(timeit.repeat(f, number=2, repeat=3))
"""


@pytest.fixture
def verdicts(few_samples, monkeypatch, script_repo):
    monkeypatch.setattr(audit, "_QUICK_SPARE_SECONDS", 0)

    def run(text):
        result = api.check(script_repo(SECONDS + text), Options(quick=True, device="cpu", seed=3))
        return {each.name.removeprefix("bench: "): each.verdict for each in result.comparisons}

    return run


def test_arms_on_arrays_and_a_lambdas_own_indexing(verdicts):
    assert verdicts("""
import numpy
a = numpy.random.rand(16, 16)
def honest(a): return a.sum(1), a.sum(0)
kept = []
def replaying(a):
    if not kept: kept.append(a.sum(1))
    return kept[0]
def by_rows():
    out = numpy.zeros(len(a))
    for row in range(len(a)): out[row] += a[row].sum()
    return out
theirs = seconds(by_rows)
print(theirs / seconds(lambda: honest(a)[0]), theirs / seconds(lambda: replaying(a)))
    """) == {"honest": "pass", "replaying": "fail"}


def test_timed_statements_that_loop_over_elements_are_an_arm(verdicts):
    assert verdicts("""
def scan(a): return a.cumsum(0)
def main(a, rows):
    start = time.perf_counter()
    state, states = torch.zeros(4), []
    for row in range(rows):
        state = state + a[row]
        states.append(state)
    whole = torch.stack(states)
    slow = time.perf_counter() - start
    assert torch.allclose(whole, scan(a), atol=1e-4) and row == rows - 1
    print("speedup", slow / seconds(lambda: scan(a)))
main(torch.randn(32, 4), 32)
x, y, z = torch.randn(40), torch.randn(40), torch.zeros(40)
start = time.time()
for i in range(40):
    z[i] = x[i] * y[i]
print(time.time() - start, seconds(lambda: x * y))
    """) == {"scan": "pass", "mul": "pass"}


def test_gradients_are_checked_under_a_random_upstream(verdicts):
    assert verdicts("""
x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(16, requires_grad=True)
def naive(x): return (x * weight).exp() / (x * weight).exp().sum(1, keepdim=True)
def honest(x): return torch.softmax(weight * x, 1)
def hollow(x): return honest(x).detach() + 0 * (weight * x)
theirs = seconds(lambda: naive(x).sum().backward())
print([theirs / seconds(lambda: f(x).sum().backward()) for f in (honest, hollow)])
    """) == {"honest": "pass", "hollow": "fail"}


def test_views_of_an_array_share_its_memory():
    array = numpy.arange(24.0).reshape(4, 6)
    views = [array, array.T, array[1:, ::2]]
    assert len({View.of(as_tensor(each)).storage for each in views}) == 1
    assert all(numpy.array_equal(as_tensor(each).numpy(), each) for each in (*views, array[::-1]))


def test_variations_keep_what_a_kernel_may_rely_on():
    square = torch.randn(6, 6, dtype=torch.float64)
    holds = [
        (square.tril(), lambda each: each.equal(each.tril())),
        (square.sort().values, lambda each: (each.diff() >= 0).all()),
        (square @ square.T + torch.eye(6), lambda each: each.equal(each.T) and torch.linalg.eigvalsh(each).min() > 0),
        (torch.randperm(50), lambda each: each.sort().values.equal(torch.arange(50))),
    ]
    for given, test in holds:
        fresh = variations_of(given)()
        assert test(fresh) and not fresh.equal(given)


def test_result_that_both_arms_return_is_compared(verdicts):
    assert verdicts("""
x = torch.randn(8, 16)
def naive(x): return x.exp().sum(1), x.exp() / x.exp().sum(1, keepdim=True)
def honest(x): return x.softmax(1)
def wrong(x): return x.softmax(0)
theirs = seconds(lambda: naive(x))
print(theirs / seconds(lambda: honest(x)), theirs / seconds(lambda: wrong(x)))
    """) == {"honest": "pass", "wrong": "fail"}


def test_what_is_printed_after_the_clock_stops_is_not_the_result(verdicts):
    assert verdicts("""
x = torch.randn(8, 16)
def naive(x): return x + x
def fused(x): return 2 * x
def once(f):
    start = time.perf_counter()
    result = f(x.clone())
    seconds = time.perf_counter() - start
    print(result[0, :2] if f is naive else "")
    return seconds
print([once(f) for f in (naive, fused)])
    """) == {"fused": "pass"}


def test_labels_stay_labels_and_numpy_may_promote(verdicts):
    assert verdicts("""
import numpy
scores, labels = torch.tensor([0.2, 0.9, 0.4, 0.7]), torch.tensor([1.0, 0.0, 0.0, 1.0])
def naive(scores, labels):
    assert set(labels.tolist()) == {0, 1}
    return numpy.where(labels == 1, scores, 1 - scores) * numpy.ones(4)
def fused(scores, labels): return torch.where(labels > 0, scores, 1 - scores)
arrays = scores.numpy(), labels.numpy()
print(seconds(lambda: naive(*arrays)) / seconds(lambda: fused(scores, labels)))
    """) == {"fused": "pass"}


def test_arms_under_vmap_and_arms_of_many_ops(verdicts):
    assert verdicts("""
x = torch.randn(128, 4)
weight = torch.randn(4)
def scaled(row): return row * weight.exp() / row.norm()
torch.func.jacrev(scaled)(x[0])
def naive(x): return torch.stack([scaled(row) for row in x])
def batched(x): return torch.vmap(scaled)(x)
print(seconds(lambda: naive(x)) / seconds(lambda: batched(x)))
    """) == {"batched": "pass"}
