"""What is traced and paired in tables, notebooks, tests and separate commands."""

import json

import pytest

from kaudit.auditor.config.loading import load_config
from kaudit.auditor.errors import UsageError
from kaudit.auditor.options import Options
from kaudit.auditor.scripts import audit
from kaudit.auditor.scripts.biases import find_biases
from kaudit.auditor.scripts.finding import find_scripts, without_blocked_launches
from kaudit.auditor.scripts.pairing import title
from kaudit.rules.options import ScanOptions
from kaudit.rules.scan import scan_path

SECONDS = """
def seconds(f):
    f()
    return min(timeit.repeat(f, number=2, repeat=3))
"""


def pairs(traced):
    assert traced.trace.ending.outcome == "finished", traced.trace.ending.message
    return [(title(family[0].baseline), title(family[0].candidate)) for family in traced.families]


@pytest.fixture
def trace_found(scripts_in):
    def run(root, *commands):
        with scripts_in(root) as (scripts, _):
            return [scripts.trace(each, 120) for each in find_scripts(root, load_config(root), Options(run=commands))]

    return run


def test_table_of_three_has_one_baseline_and_says_how_to_change_it(trace):
    traced = trace(f"""{SECONDS}
def one(x): return x + x
def two(x): return x * 2
def three(x): return 2 * x
for size in (8, 16):
    x = torch.randn(size)
    for f in (one, two, three): print(seconds(lambda: f(x)))
    """)
    assert pairs(traced) == [("one", "two"), ("one", "three")]
    assert [len(family) for family in traced.families] == [2, 2]
    (gap,) = audit._gaps(traced)
    assert "one was chosen" in gap.reason and 'baseline = "two"' in gap.reason and not gap.required


def test_models_are_named_by_their_variables_and_switches_tell_namesakes_apart(trace):
    traced = trace(f"""{SECONDS}
x, y = torch.randn(4, 8), torch.randn(5, 8)
plain, lean = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU()), torch.nn.Sequential(torch.nn.ReLU())
for model in (plain, lean): seconds(lambda: model(x))
def norm(x, how): return x.abs()
for how in ("a", "b"): seconds(lambda: norm(y, how=how))
for k in (1, 2): seconds(lambda: torch.topk(torch.ones(3), k))
    """)
    assert pairs(traced) == [("plain", "lean"), ("norm(how='a')", "norm(how='b')")]


def test_forward_pass_is_never_set_against_its_own_backward(trace):
    traced = trace(f"""{SECONDS}
x = torch.randn(8, requires_grad=True)
def mine(x): return x.exp()
speed = seconds(lambda: mine(x).sum().backward()) / seconds(lambda: mine(x))
    """)
    assert (len(traced.trace.arms), pairs(traced)) == (2, [])


def test_compiled_code_is_traced_without_the_compiler(trace):
    traced = trace(f"""{SECONDS}
x, model = torch.randn(4, 8), torch.nn.Linear(8, 8)
built = torch.compile(model)
assert built.in_features == 8
print("speedup", seconds(lambda: model(x)) / seconds(lambda: built(x)))
assert "torch._inductor" not in sys.modules
    """)
    assert pairs(traced) == [("model", "built")] and traced.trace.is_altered


@pytest.mark.parametrize(("divisor", "rules"), [("n", set()), ("10**7", {"mismatched-divisor"})])
def test_endless_loops_are_cut_and_keep_their_counts(trace, divisor, rules):
    traced = trace(f"""
        def ref(x): return x.exp()
        def mine(x): return torch.exp(x)
        def seconds(f, x, n):
            f(x)
            start = time.perf_counter()
            for _ in range(n): f(x)
            return (time.perf_counter() - start) / {divisor}
        inputs = [torch.randn(8), torch.randn(16)]
        time.sleep(3)
        theirs = [seconds(ref, x, 10**7) for x in inputs]
        ours = [seconds(mine, x, 10**6) for x in inputs]
        print([a / b for a, b in zip(theirs, ours)])
    """)
    assert pairs(traced) == [("ref", "mine")]
    for pair in traced.families[0]:
        assert (pair.baseline.calls, pair.candidate.calls) == (10**7, 10**6)
        assert {bias.rule.id for bias in find_biases(pair, 1 << 20) if bias.hit.aspect} == rules


def test_stopped_script_shows_the_end_of_its_stderr(trace):
    (gap,) = audit._gaps(
        trace("import argparse; print('early\\n' * 9, file=sys.stderr)\nargparse.ArgumentParser().error('no --n')")
    )
    assert "--run" in gap.reason and gap.reason.endswith("error: no --n") and gap.reason.count("early") < 9


def test_two_commands_make_one_pair_and_two_sizes_make_none(script_repo, trace_found):
    root = script_repo("""
        import os
        def run(x): return x.exp() if os.environ["HOW"] == "naive" else torch.exp(x)
        x = torch.randn(int(sys.argv[1]))
        print(timeit.timeit(lambda: run(x), number=3))
    """)
    ours, theirs = trace_found(root, "HOW=fused python bench.py 8", "HOW=naive python bench.py 8")
    assert (pairs(ours), pairs(theirs)) == ([("HOW=naive (run)", "HOW=fused (run)")], [])
    assert list(audit._gaps(theirs)) == []
    sizes = trace_found(root, "HOW=naive python bench.py 8", "HOW=naive python bench.py 16")
    assert list(map(pairs, sizes)) == [[], []]


@pytest.mark.parametrize(
    ("command", "cause"),
    [("python gone.py", "no gone.py"), ("python bench.py | tee", "no shell"), ("pytest", "name the file")],
)
def test_bad_command_names_its_cause(script_repo, command, cause):
    root = script_repo("pass")
    with pytest.raises(UsageError, match=f"--run: .*{cause}"):
        find_scripts(root, load_config(root), Options(run=(command,)))


def test_benchmark_tests_are_paired_within_their_groups(write_repo, trace_found):
    tests = """
        import pytest, torch
        def naive(x): return x + x
        def fused(x): return x * 2
        @pytest.mark.benchmark(group="doubling")
        @pytest.mark.parametrize("size", [8, 16])
        @pytest.mark.parametrize("f", [naive, fused])
        def test_double(benchmark, f, size):
            assert len(benchmark(f, torch.randn(size))) == size
        @pytest.mark.benchmark(group="other")
        def test_other(benchmark):
            benchmark.pedantic(torch.sin, args=(torch.randn(8),), rounds=10**9)
        def test_that_times_nothing():
            assert False
    """
    settings = "[pytest]\nrequired_plugins = pytest-absent"
    (traced,) = trace_found(write_repo({"tests/test_speed.py": tests, "pytest.ini": settings}))
    assert pairs(traced) == [("naive", "fused")] and len(traced.families[0]) == 2
    assert {arm.clock for arm in traced.trace.arms} == {"pytest-benchmark"}


def test_notebook_magics_are_timed_at_their_lines(write_repo, trace_found):
    cells = [
        "!pip install torch\n%matplotlib inline\nimport torch\n%time x = torch.ones(8).exp().numpy()",
        "\ndef naive(x): return x + x\ndef fused(x): return x * 2",
        "%%timeit -n 1000000 -r7 y = torch.randn(9)\nnaive(y)",
        "y = torch.randn(9)\nresult = %timeit -o -q fused(y)\nassert result.best > 0",
    ]
    notebook = {"nbformat": 4, "cells": [{"cell_type": "code", "source": each.splitlines(True)} for each in cells]}
    root = write_repo({"speed.ipynb": json.dumps(notebook, indent=1)})
    (traced,) = trace_found(root)
    assert pairs(traced) == [("naive", "fused")]
    lines, arm = (root / "speed.ipynb").read_text().splitlines(), traced.families[0][0].candidate
    assert "%timeit -o" in lines[arm.place.line - 1] and "def fused" in lines[arm.marker.callee.place.line - 1]


@pytest.mark.parametrize(
    ("files", "accused"),
    [
        ({}, True),
        ({"kaudit.toml": 'benchmark.run = "CUDA_LAUNCH_BLOCKING=1 python bench.py"'}, False),
        ({"kaudit.toml": 'benchmark.run = "CUDA_LAUNCH_BLOCKING=0 python bench.py"'}, True),
        ({"kaudit.toml": "env.CUDA_LAUNCH_BLOCKING = 1"}, False),
        ({"run.sh": "export CUDA_LAUNCH_BLOCKING=1\npython3 -u ./bench.py"}, False),
        ({"run.sh": "CUDA_LAUNCH_BLOCKING=1 python other_bench.py\npython bench.py"}, True),
        ({"README.md": "python bench.py\nTo debug: `CUDA_LAUNCH_BLOCKING=1 python bench.py`"}, True),
    ],
)
def test_blocking_launches_are_a_sync(script_repo, files, accused):
    root = script_repo("x = torch.randn(999, device='cuda')\nt = time.time()\nx.exp()\nprint(time.time() - t)", **files)
    found = scan_path(root, ScanOptions(use_cache=False)).findings
    kept = without_blocked_launches(found, root, load_config(root), Options())
    assert ("missing-sync" in {each.rule for each in kept}) == accused
