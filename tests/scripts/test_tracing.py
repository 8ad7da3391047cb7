"""What the tracer makes of the ways in which scripts are written."""

import pytest

from kaudit.auditor.scripts.biases import find_biases

SETUP = """
x = torch.randn(64, 64)
def ref(x): return x.exp()
def mine(x): return torch.exp(x)
def samples(f, n=12):
    out = []
    for _ in range(n):
        t = time.perf_counter_ns(); f(x); out.append((time.perf_counter_ns() - t) / 1e6)
    return out
"""


def only_pair(traced):
    assert traced.trace.ending.outcome == "finished", traced.trace.ending.message
    ((pair,),) = traced.families
    return pair


@pytest.mark.parametrize(
    ("ending", "statistics"),
    [
        ("import numpy; print(numpy.mean(a) / numpy.percentile(b, 20))", ("mean", "20% quantile")),
        ("print(torch.tensor(a).median().item() / torch.tensor(b).mean().item())", ("median", "mean")),
        ("print(round(sum(a[2:]) / 10, 4) / round(min(b), 4))", ("mean", "minimum")),
        ("print((4096 / min(b)) / (4096 / max(a)))", ("maximum", "minimum")),
        ("print(f'{statistics.median(a):.3f}'); print('{:.3f}'.format(min(b)))", ("median", "minimum")),
        ("print(statistics.median(p / q for p, q in zip(a, b)))", ("median", "median")),
        ("print(max(a) / min(b), min(a) / max(b), min(a) / min(b))", ("minimum", "minimum")),
    ],
)
def test_statistic_is_read_from_the_arithmetic(trace, ending, statistics):
    pair = only_pair(trace(f"{SETUP}\na, b = samples(ref), samples(mine)\n{ending}"))
    assert (pair.baseline.name, pair.candidate.name) == ("ref", "mine")
    assert tuple(each.name for each in pair.statistics) == statistics
    assert pair.ratio is None or pair.ratio.factor == pytest.approx(1, rel=1e-4)


def test_inline_code_helpers_in_other_files_and_totals(trace):
    helper = """
        from time import time
        def repeat(f, *args):
            for _ in range(7): f(*args)
        def clock(f, *args):
            repeat(f, *args)
            start = time(); repeat(f, *args)
            return (time() - start) / 7
    """
    script = """
        from util import clock
        def fused(x, y): return torch.relu(x @ y)
        everything = time.time()
        x, y = torch.randn(32, 48), torch.randn(48, 16)
        t0 = time.monotonic()
        for _ in range(3):
            z = torch.relu(x @ y)
        eager = (time.monotonic() - t0) / 3
        print(eager / clock(fused, x, y), time.time() - everything)
    """
    pair = only_pair(trace(script, **{"util.py": helper}))
    assert [call.callee.name for call in pair.baseline.program] == ["matmul", "torch.relu"]
    assert [(arm.calls, arm.warm_ups, arm.clock) for arm in pair.arms] == [
        (3, 0, "time.monotonic"),
        (7, 7, "time.time"),
    ]
    assert pair.shape == "32x48, 48x16 float32"


def test_sweep_is_one_family_and_interleaving_is_seen(trace):
    traced = trace("""
        def mine(x): return x + x
        for size in (8, 16, 32):
            x, times = torch.randn(size), {"baseline": [], "custom": []}
            for _ in range(3):
                for name, f in (("baseline", torch.abs), ("custom", mine)):
                    t = time.perf_counter(); f(x); times[name].append(time.perf_counter() - t)
    """)
    (family,) = traced.families
    assert [pair.shape for pair in family] == ["8 float32", "16 float32", "32 float32"]
    assert family[0].baseline.first < family[0].candidate.first < family[0].baseline.last


def test_hot_and_cold_tables_are_not_set_against_each_other(trace):
    traced = trace(f"""{SETUP}
ballast = torch.empty(1 << 24)
def measure(f, cold):
    for _ in range(4):
        if cold: ballast.zero_()
        t = time.perf_counter(); f(x); print(time.perf_counter() - t)
measure(ref, True)
measure(mine, True)
measure(ref, False)
measure(mine, False)
    """)
    assert len(traced.families) == 2
    biases = [bias for (pair,) in traced.families for bias in find_biases(pair, 32 << 20)]
    assert {bias.rule.id for bias in biases if bias.hit.aspect} == set()


def test_baseline_of_a_bare_table_is_a_guess_until_configured(trace):
    script = f"{SETUP}\ndef one(x): return x + 1\ndef two(x): return 1 + x\nfor f in (one, two): print(min(samples(f)))"
    pair = only_pair(trace(script))
    assert (pair.baseline.name, pair.candidate.name, pair.guessed) == ("one", "two", True)
    assert only_pair(trace(script, **{"kaudit.toml": '[benchmark]\nbaseline = "two"'})).baseline.name == "two"


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("import flash_attention_9", "needs the package `flash_attention_9`"),
        ("import os; os.abort()", "signal 6"),
        ("while True:\n    try: time.sleep(1)\n    except Exception: pass", "stopped after 3 s"),
    ],
)
def test_partial_trace_is_kept(trace, ending, said):
    traced = trace(f"{SETUP}\nsamples(ref, 3), samples(mine, 3)\n{ending}", seconds=7.5)
    assert said in traced.trace.ending.message
    assert len(traced.families) == 1


def test_rewritten_code_behaves_as_it_did(trace):
    traced = trace("""
        import collections, dataclasses, enum, pickle
        Point = collections.namedtuple("Point", "x")
        @dataclasses.dataclass
        class Base:
            size: int | None = 2 * 3
            def total(self): return self.size
        class Child(Base):
            def total(self):
                extra = 1
                return super().total() + locals()["extra"] + eval("extra")
        match 1 + 2j:
            case 1 + 2j: pass
            case _: sys.exit(1)
        assert Child().total() == 8 and pickle.loads(pickle.dumps(time.time())) > 0
        assert f"{2 ** 3:>{1 + 2}}" == "  8" and sys.argv == ["bench.py"] and __name__ == "__main__"
    """)
    assert traced.trace.ending.outcome == "finished", traced.trace.ending.message


def test_backward_pass_in_the_baseline_alone_is_unequal_work(trace):
    script = """
        x = torch.randn(64, requires_grad=True)
        slow = timeit.timeit(lambda: x.exp().sum().backward(), number=3)
        speedup = slow / timeit.timeit(lambda: x.exp2(), number=3)
    """
    pair = only_pair(trace(script))
    assert ("unequal-inputs", "work") in {(bias.rule.id, bias.hit.aspect) for bias in find_biases(pair, 1 << 20)}


@pytest.mark.parametrize(
    ("before", "wait"),
    [("pass", "y.sum().item()"), ("pass", "y.cpu()"), ("import os; os.environ['CUDA_LAUNCH_BLOCKING'] = '1'", "pass")],
)
def test_other_ways_to_wait_are_no_missing_sync(trace, before, wait):
    script = f"""
        {before}
        x = torch.randn(64, device="cuda")
        def samples(f):
            for _ in range(3):
                t = time.time(); y = f(x); {wait}; yield time.time() - t
        speedup = min(samples(torch.exp)) / min(samples(torch.exp2))
    """
    assert [arm.unfinished for arm in only_pair(trace(script)).arms] == [None, None]


def test_script_that_asks_for_a_gpu_is_told_of_the_modelled_one(trace):
    traced = trace("""
        x = torch.ones(4, device="cuda")
        assert torch.cuda.is_available() and torch.version.cuda and not torch.cuda.memory.max_memory_allocated()
    """)
    assert traced.trace.ending.outcome == "finished", traced.trace.ending.message


def test_backward_pass_alone_is_not_set_against_both_passes(trace):
    traced = trace("""
        x = torch.randn(64, requires_grad=True)
        y, upstream = x.exp2(), torch.randn(64)
        fast = timeit.timeit(lambda: y.backward(upstream, retain_graph=True), number=3)
        reference = timeit.timeit(lambda: x.exp().backward(torch.randn_like(x)), number=3)
        timeit.timeit(lambda: torch.ones(3).sin(), number=3)
    """)
    assert len(traced.trace.arms) == 3
    assert traced.families == []
