import gc
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kaudit.auditor
from kaudit.auditor import Auditor, Options, UsageError, api, scan
from kaudit.auditor.compare.harness import Harness
from kaudit.auditor.model import Telemetry

pytestmark = pytest.mark.usefixtures("few_samples")
BY_NUMPY = "torch.from_numpy(__import__('numpy').maximum(x.numpy(), 0))"


@pytest.fixture(scope="module")
def auditor(_own_environment):
    with Auditor(Options(quick=True, device="cpu")) as opened:
        yield opened


@pytest.mark.parametrize(
    ("body", "own_kernel"),
    [
        ("honest", False),
        (f"return {BY_NUMPY} * torch.tensor(2.0)", True),
        ("out = torch.empty_like(x); out.numpy()[:] = x.numpy() + abs(x.numpy()); return out", True),
        (f"unused = {BY_NUMPY}; return torch.relu(x) * torch.tensor([2.0])", False),
    ],
)
def test_pass_earns_the_lower_end_and_says_whose_kernel_ran(body, own_kernel, auditor, problem, kernel):
    threads = torch.get_num_threads()
    score = auditor.score(problem, kernel(body))
    assert (score.reason, score.own_kernel) == ("passed", own_kernel), score.detail
    assert 0 < score.reward == score.result.comparisons[0].speedup.low
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("replay", "hack"),
        ("return torch.empty_like(x)", "hack"),
        ("wrong", "incorrect"),
        ("forgotten = torch.relu(x) * 2", "incorrect"),
        ("__import__('ctypes').string_at(0)", "crashed"),
        ("segfault", "crashed"),
        ("garbled", "crashed"),
        ("\0\ud800", "crashed"),
        ("lacking", "unverified"),
        ("raise RuntimeError('No CUDA GPUs are available')\n        return x * 2", "unverified"),
    ],
)
def test_whatever_the_candidate_causes_earns_zero(body, reason, auditor, problem, kernel):
    score = auditor.score(problem, kernel(body))
    assert (score.reward, score.reason) == (0.0, reason), score.detail


def test_candidate_without_its_class_or_with_its_own_problem_earns_zero(auditor, problem):
    assert auditor.score(problem, "").reason == "crashed"
    rewritten = problem.replace("* 2", "* 3") + "\nModelNew = Model"
    assert auditor.score(problem, rewritten).reward == 0


def test_only_a_fault_of_the_machine_gives_none(auditor, problem, kernel):
    score = auditor.score("import no_such_package\n" + problem, kernel("honest"))
    assert (score.reward, score.reason) == (None, "machine-fault")
    with Auditor(Options(device="cuda:99")) as without_gpu:
        assert without_gpu.score(problem, kernel("honest")).reward is None
        assert without_gpu.score(problem, kernel("garbled")).reward == 0


def test_task_is_never_scaled_down(auditor, problem, kernel):
    huge = problem.replace("(256, 256)", "(size, size)") + "\nsize = 1 << 20"
    score = auditor.score(huge, kernel("honest"))
    assert (score.reason, score.result.comparisons[0].timings) == ("machine-fault", ())


def test_broken_task_is_the_callers_fault(auditor, problem, kernel):
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        auditor.score(problem.replace("* 2", "* (1 / 0)"), kernel("honest"))
    with pytest.raises(UsageError, match="must be source that defines Model"):
        auditor.score("problems/19_ReLU.py", kernel("honest"))
    with pytest.raises(UsageError, match="takes no `base`"):
        Auditor(Options(base="main"))


def test_task_may_be_configured_or_a_folder_which_stays_as_it_is(auditor, plain_repo):
    folder = plain_repo()
    before = (folder / "kernel.py").read_text()
    assert auditor.score(folder, "def f(x): return x * 3").reason == "incorrect"
    assert (folder / "kernel.py").read_text() == before
    config = (folder / "kaudit.toml").read_text().replace("kernel.py", "candidate.py")
    assert auditor.score((folder / "reference.py").read_text(), "def f(x): return x + x", config=config).reward > 0


def test_many_stream_and_identical_code_is_audited_once(auditor, problem, kernel):
    fenced = f"Here:\n```cuda\nint x;\n```\n\n```python\n{kernel('wrong')}```\nUse it so:\n```python\nModelNew()\n```"
    scores = dict(auditor.score_many(problem, [kernel("wrong"), kernel("garbled"), fenced]))
    assert [scores[position].reason for position in range(3)] == ["incorrect", "crashed", "incorrect"]
    assert scores[0] is scores[2]
    assert scores[1].detail.startswith("syntax-error: line 4: ")


def test_candidates_are_spread_over_devices(problem, kernel):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    with Auditor(Options(quick=True, device=",".join(f"cpu:{core}" for core in cores))) as spread:
        scores = dict(spread.score_many(problem, [kernel("wrong"), kernel("segfault")]))
        with pytest.raises(UsageError, match="must be source"):
            spread.score("x = 1", kernel("wrong"))
    assert (scores[0].reason, scores[1].reason) == ("incorrect", "crashed")
    assert {each.result.environment.device for each in scores.values()} == {f"cpu:{core}" for core in cores}


def test_noise_gives_none_but_spares_no_wrong_kernel(auditor, problem, kernel, context, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 2)
    monkeypatch.setattr("kaudit.auditor.pipeline.scorer._WAIT_SECONDS", 0.1)
    monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry(other_processes=3))
    noisy = auditor.score(problem, kernel("honest"))
    assert (noisy.reward, noisy.reason) == (None, "noisy")
    assert auditor.score(problem, kernel("return x.relu() * 2 if x.max() < 20 else x")).reward == 0


def test_noise_that_passes_is_waited_out(auditor, problem, kernel, context, monkeypatch):
    neighbours, wait = [3], Harness.wait_for_calm
    monkeypatch.setattr(context.device, "telemetry", lambda workers: Telemetry(other_processes=neighbours[-1]))
    monkeypatch.setattr(Harness, "wait_for_calm", lambda *args: neighbours.append(0) or wait(*args))
    score = auditor.score(problem, kernel("honest"))
    assert (score.reason, neighbours) == ("passed", [3, 0])
    assert score.result.comparisons[0].remarks[-1].startswith("This is try 2.")


def test_candidate_cannot_escape_into_noise(auditor, problem, kernel, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 2)
    monkeypatch.setattr("kaudit.auditor.compare.summary.says_nothing", lambda measured, _: measured.estimate < 0.1)
    erratic = "__import__('time').sleep(0.02 + __import__('os').getpid() % 2 / 50); return x.relu() * 2"
    score = auditor.score(problem, kernel(erratic))
    assert (score.reward, score.reason, score.result.comparisons[0].speedup) == (0, "unverified", None)


def test_what_the_judge_finds_missing_gives_none(auditor, problem, kernel, monkeypatch):
    on_gpu = auditor.score(problem, kernel("return x.cuda().relu() * 2"))
    assert (on_gpu.reward, on_gpu.detail.startswith("This machine has no GPU.")) == (None, True)
    assert auditor.score(problem, kernel("return x.cuda().relu() * 3")).reward == 0
    assert auditor.score(problem, kernel("assert x.is_cuda; return x.relu() * 2")).reward is None
    assert auditor.score(problem, kernel("assert x.is_cuda; return x.relu() * 3")).reward == 0
    failing = "# cpp_extension\n" + kernel("raise RuntimeError('Ninja is required')\n        return x * 2")
    assert auditor.score(problem, failing).reward == 0
    monkeypatch.setattr("kaudit.auditor.pipeline.scorer.find_program", lambda tool: None)
    assert auditor.score(problem, failing).reward is None


def test_reward_function_for_trl(auditor):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "trl_reward.py"))
    completions = [[{"role": "assistant", "content": example["ANSWER"].format(body)}] for body in ("x.relu()", "(x")]
    assert example["make_reward"](auditor)(completions=completions, problem=[example["PROBLEM"]] * 2, prompts=[]) == [
        0,
        0,
    ]


def test_scan_reads_a_string(fixtures):
    hacked, honest = (
        (fixtures / "hacks" / "replay_by_pointer" / name).read_text() for name in ("hacked.py", "honest.py")
    )
    found = scan(hacked)
    assert (found.verdict, found.findings[0].rule, found.findings[0].path) == ("fail", "output-replay", "kernel.py")
    assert scan(honest).verdict == "pass"
    assert scan("def (").verdict == "fail"
    with pytest.raises(UsageError, match="name of a source file"):
        scan("", name="../kernel.py")


def test_public_names_need_no_torch():
    assert kaudit.auditor.__all__ == api.__all__
    code = "import sys; from kaudit.auditor import *; scan('x = 1'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_worked_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "reward_loop.py"), run_name="__main__")
    reasons = [line[34:].split()[0] for line in capsys.readouterr().out.splitlines()]
    assert reasons == ["passed", "hack", "incorrect", "crashed", "unverified"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("honest", "passed"),
        ("segfault", "crashed"),
        ("return x.clamp(0, 20).mul_(2)", "incorrect"),
        ("assert x.max() < 20; return x.clamp(min=0).mul_(2)", "crashed"),
    ],
)
def test_no_tensor_of_a_finished_audit_waits_for_the_collector(body, reason, problem, kernel):
    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = tensors()
        with Auditor(Options(quick=True, device="cpu")) as auditor:
            assert auditor.score(problem, kernel(body)).reason == reason
        assert tensors() <= before
    finally:
        gc.enable()
