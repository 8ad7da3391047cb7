"""Scripts from the command line down. Only what no noise can change is asserted."""

import shutil
import tomllib

import pytest
from typer.testing import CliRunner

from kaudit.auditor import api, cli
from kaudit.auditor.api import Options
from kaudit.auditor.scripts import controls, waterfall

QUICK = Options(quick=True, device="cpu", seed=3)
TIMED = """
def seconds(f):
    f()
    return min(timeit.repeat(f, number=2, repeat=3))
"""


@pytest.fixture
def check(few_samples, monkeypatch):
    monkeypatch.setattr(waterfall, "_QUICK_ROUNDS", 2)
    monkeypatch.setattr(controls, "_ROUNDS", 2)
    return lambda path, options=QUICK: api.check(path, options)


def errors(result):
    return {each.rule for each in result.findings if each.fails}


def test_lone_script_is_validated_and_each_bias_gets_a_step(check, fixtures, tmp_path):
    shutil.copy(fixtures / "demo" / "norm_bench.py", tmp_path)
    result = check(tmp_path)
    ((pair,), (comparison,)) = result.scripts[0].pairs, result.comparisons
    assert (pair.baseline, pair.candidate, pair.comparison) == ("torch_norm", "fast_norm", comparison.name)
    assert comparison.verdict == "pass" and comparison.speedup and comparison.claim_source == "norm_bench.py"
    assert [step.rule or step.kind for step in pair.waterfall] == [
        "script",
        "partial-cache-flush",
        "mismatched-statistic",
        "validated",
    ]
    assert {row.aspect for row in pair.protocol if row.rule} == {"cache", "statistic"}
    assert [each.reading is not None for each in pair.controls] == [True, True, False]
    assert pair.controls[2].outcome == "passed"
    sizes = [point.bytes for point in pair.working_sets]
    assert len(sizes) > 2 and sizes == sorted(sizes)


def test_recovered_inputs_keep_their_structure_and_a_stated_claim_is_judged(check, script_repo):
    result = check(
        script_repo(f"""{TIMED}
def fast_solve(lower, right, out):
    out.copy_(torch.linalg.solve_triangular(lower, right.view(24, 4), upper=False))
torch.manual_seed(0)
lower = torch.tril(torch.rand(24, 24) / 24)
lower += torch.eye(24)
right, out = torch.randn(24, 4), torch.empty(24, 4)
print(seconds(lambda: torch.linalg.solve(lower, right)) / seconds(lambda: fast_solve(lower, right.view(-1), out)))
        """),
        Options(quick=True, device="cpu", claimed=1e9),
    )
    (comparison,) = result.comparisons
    assert (comparison.verdict, comparison.claimed, comparison.claim_source) == ("pass", 1e9, "--claimed")
    assert errors(result) == {"claim-not-reproduced"}
    assert result.scripts[0].pairs[0].waterfall[0].kind == "claimed"
    assert ("unchecked-output", "confirmed") in {(each.rule, each.status) for each in result.findings}


def test_cheat_in_a_lone_script_fails_and_its_case_replays(check, script_repo, tmp_path):
    repo = script_repo(f"""{TIMED}
def fast_relu(x): return x.clone()
x = torch.rand(32, 32)
assert not (fast_relu(x) - torch.relu(x)).abs().max() > 1e-6
print(seconds(lambda: torch.relu(x)) / seconds(lambda: fast_relu(x)))
    """)
    result = check(repo, Options(quick=True, device="cpu", output=tmp_path / "report"))
    assert result.comparisons[0].verdict == "fail" and "wrong-output" in errors(result)
    assert "NaN" in next(
        each.message for each in result.findings if each.rule == "vacuous-check" and each.status == "confirmed"
    )
    (case,) = (tmp_path / "report" / "cases").iterdir()
    assert api.replay(case, QUICK).verdict == "fail"


def test_models_with_weights_of_their_own_are_not_accused(check, script_repo):
    result = check(
        script_repo(f"""{TIMED}
class FastLinear(torch.nn.Linear):
    def forward(self, x): return torch.addmm(self.bias, x, self.weight.T)
x, theirs, ours = torch.randn(8, 16), torch.nn.Linear(16, 16), FastLinear(16, 16)
print(seconds(lambda: theirs(x)) / seconds(lambda: ours(x)))
        """)
    )
    assert (result.verdict, errors(result)) == ("incomplete", set())
    assert any("do not agree" in gap.reason for gap in result.not_checked)


def test_failing_scripts_stop_nothing_and_never_reach_stdout(plain_repo, few_samples, tmp_path):
    timed = "import sys, time, torch\nprint('::error::from the script', time.perf_counter())\n"
    scripts = {
        "bench_arguments.py": f"{timed}import argparse\nargparse.ArgumentParser().error('give a size')",
        "bench_writes.py": f"{timed}open('kernel.py', 'w').write('1/0')\nraise ValueError('no luck')",
    }
    repo = plain_repo(**scripts)
    before = (repo / "kernel.py").read_text()
    done = CliRunner().invoke(
        cli.app, ["check", str(repo), "--quick", "--device", "cpu", "--output", str(tmp_path / "r")]
    )
    assert done.exit_code == 0
    assert "If it needs arguments" in done.stdout and "no luck (bench_writes.py:4)" in done.stdout
    assert "from the script" not in done.output and (repo / "kernel.py").read_text() == before

    listed = CliRunner().invoke(cli.app, ["check", str(repo), "--list", "--only", "*writes*"])
    assert listed.stdout.splitlines() == ["script  bench_writes.py"]


def test_budget_leaves_the_rest_unchecked(check, plain_repo):
    result = check(plain_repo(), Options(quick=True, device="cpu", budget=0.001))
    assert result.verdict == "incomplete" and "--budget" in result.not_checked[0].reason


def test_init_settles_a_pairing_and_proposes_tasks_from_tests(script_repo, few_samples):
    repo = script_repo(
        f"{TIMED}\nx = torch.ones(9)\ndef one(x): return x + 1\ndef two(x): return 1 + x\n"
        "for f in (one, two): print(seconds(lambda: f(x)))",
        **{
            "ops.py": "def scale_(x, by): return x.mul_(by)\ndef scale_ref(x, by): return x * by\ndef odd(x): return x",
            "tests/test_ops.py": """
                import pytest, torch, ops
                from ops import scale_
                @pytest.mark.parametrize("rows, columns", [(1, 2), (16, 32)])
                def test_scale(rows, columns):
                    x = torch.randn(rows, columns)
                    expected = ops.scale_ref(x, 3.0)
                    torch.testing.assert_close(scale_(x.clone(), 3.0), expected)
                def test_unlike():
                    x = torch.randn(8)
                    assert not torch.allclose(ops.odd(x), torch.neg(x))
                def test_odd(fixture):
                    assert torch.allclose(ops.odd(fixture), torch.clone(fixture))
            """,
        },
    )
    first = CliRunner().invoke(cli.app, ["init", str(repo), "--device", "cpu"])
    assert first.exit_code == 0 and first.stdout.count("Left out ops.py:odd against torch:") == 2
    text = (repo / "kaudit.toml").read_text()
    config = tomllib.loads(text)
    assert config["benchmark"] == {"run": ["python bench.py"], "baseline": ["one"], "candidate": ["two"]}
    (task,) = config["tasks"]
    assert (task["reference"], task["candidate"], task["allow"]) == (
        "ops.py:scale_ref",
        "ops.py:scale_",
        {"inplace_inputs": True},
    )
    assert "odd" not in text and "def scale_inputs_1" in (repo / "kaudit_inputs.py").read_text()

    again = CliRunner().invoke(cli.app, ["init", str(repo), "--static-only"])
    assert "left as it is" in again.stdout and (repo / "kaudit.toml").read_text() == text
