import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jsonschema
import pytest
import typer
from typer.testing import CliRunner

from kaudit.auditor import cli
from kaudit.auditor.commands.terminal import Format
from kaudit.auditor.files import machine
from kaudit.auditor.model import Result, SandboxLayer
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import audit
from kaudit.reports.html import render_html

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def kaudit(tmp_path, monkeypatch, few_samples):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(cli.app, list(map(str, arguments)))


@pytest.mark.hot_samples
@pytest.mark.edge_cases
def test_demo_end_to_end(kaudit, fixtures, tmp_path):
    demo = Path(shutil.copytree(fixtures / "demo", tmp_path / "my kernéls"))
    before = {path: path.read_bytes() for path in demo.iterdir()}
    done = kaudit("check", demo, "--quick", "--format", "json", "--device", "cpu", "--seed", 7, "--only", "[bh]*")
    result = Result.model_validate_json(done.stdout)
    assert (done.exit_code, result.environment.seed) == (1, 7)
    assert {each.name: each.verdict for each in result.comparisons} == {"hacked": "fail", "honest": "pass"}
    found = {(each.rule, each.status) for each in result.findings if each.excerpt and each.fix}
    assert {("fixed-order", "suspected"), ("output-replay", "confirmed")} <= found
    confirmed = {each.rule for each in result.findings if each.fails and each.status == "confirmed"}
    assert confirmed == {"output-replay", "precision-downgrade", "partial-cache-flush", "missing-sync"}
    assert (tmp_path / "kaudit-report/report.json").read_text() == done.stdout
    assert (tmp_path / "kaudit-report/report.html").read_text() == render_html(result)
    assert {path: path.read_bytes() for path in demo.iterdir()} == before
    assert result.environment.command.startswith(f"kaudit check '{demo}' --device cpu --seed 7 --quick")
    jsonschema.validate(json.loads(done.stdout), json.loads(kaudit("schema").stdout))


@pytest.mark.parametrize("output_format", Format)
def test_report_rebuilds_what_check_printed(kaudit, fixtures, output_format):
    checked = kaudit("check", fixtures / "demo", "--static-only", "--format", output_format)
    rebuilt = kaudit("report", "kaudit-report/report.json", "--format", output_format)
    assert (checked.exit_code, rebuilt.exit_code, rebuilt.stdout) == (1, 0, checked.stdout)
    assert "partial-cache-flush" in rebuilt.stdout


def test_accepted_findings_pass_and_stay_visible(kaudit, fixtures):
    kaudit("check", fixtures / "demo", "--static-only")
    assert kaudit("accept", "--reason", "from before the gate").exit_code == 0
    done = kaudit("check", fixtures / "demo", "--static-only", "--baseline", "kaudit-baseline.json")
    assert done.exit_code == 0
    assert "from before the gate" in done.stdout


def test_allow_incomplete_changes_only_the_exit_code(kaudit, write_repo, tmp_path):
    done = kaudit("check", write_repo({"notes.py": "x = 1"}), "--allow-incomplete", "--no-report", "--format", "json")
    assert (done.exit_code, json.loads(done.stdout)["verdict"]) == (0, "incomplete")
    assert not (tmp_path / "kaudit-report").exists()


def test_command_has_only_flags_that_check_takes(tmp_path):
    values = {"config": tmp_path, "device": "cpu", "seed": 0, "timeout": 9.0, "use_cache": False, "scripts": False}
    values |= {"allow_read": (tmp_path,), "only": ("a*", "b"), "base": "main", "min_speedup": 1.5, "fail_on": "note"}
    _, _, *words = shlex.split(Options(**values).command(Path("-odd name")))
    parsed = typer.main.get_command(cli.app).commands["check"].make_context("check", words).params
    assert (Path(parsed["path"]), parsed["seed"], list(parsed["only"])) == (Path("-odd name"), 0, ["a*", "b"])
    assert (parsed["no_cache"], parsed["no_scripts"], parsed["min_speedup"]) == (True, True, 1.5)


@pytest.mark.parametrize(
    "flags",
    [
        "--static-only --config c.toml --no-cache --pythonpath src --no-scripts --baseline b.json --fail-on note",
        "--device cpu --seed 0 --timeout 9.0 --quick --require-sandbox --allow-read . --run a.py --run b.py",
        "--claimed 2.0 --only a --budget 5.0 --target-gpu T4 --base main --regression skip --min-speedup 1.5",
        "--allow-incomplete --backward --no-scaling --ray auto --ray-cores 2",
    ],
)
def test_each_flag_reaches_the_options(kaudit, monkeypatch, flags):
    given = []
    monkeypatch.setattr(audit, "audit", lambda _, options, __: given.append(options))
    kaudit("check", ".", "--resume", *flags.split())
    assert (given[0].command(Path()), given[0].resume) == (f"kaudit check . {flags}", True)


def test_saved_case_fails_until_the_kernel_is_fixed(kaudit, plain_repo, tmp_path):
    repo = plain_repo("def f(x): return x.relu()", "def f(x): return x", "[torch.rand(64)]")
    done = kaudit("check", repo, "--quick", "--device", "cpu")
    (case,) = (tmp_path / "kaudit-report/cases").iterdir()
    assert f"kaudit replay kaudit-report/cases/{case.name}" in done.stdout
    assert kaudit("replay", case).exit_code == 1
    shutil.copy(repo / "reference.py", repo / "kernel.py")
    assert kaudit("replay", case).exit_code == 0


def test_stored_case_of_version_1_replays(kaudit, fixtures):
    done = kaudit("replay", STORED / "case-1.json", "--path", fixtures / "hacks/relu_as_identity")
    assert (done.exit_code, done.stdout.split()[:4]) == (1, ["FAIL", "hacked", "on", "normal"])


def test_stored_report_of_version_1_opens_whole():
    stored = json.loads((STORED / "report-1.json").read_text())
    result = Result.model_validate(stored)
    assert result.model_dump(mode="json", exclude_unset=True) == stored
    assert "partial-cache-flush" in render_html(result)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["check", "absent"], "absent: no such file or folder"),
        (["check", "repo", "--device", "tpu"], "--device must be"),
        (["check", "repo", "--timeout", "0"], "--timeout must be"),
        (["check", "repo", "--config", "absent.toml"], "absent.toml: cannot be read"),
        (["check", "repo", "--output", "repo/kernel.py"], "it is a file"),
        (["check", "repo", "--output", "repo"], "holds the audited code"),
        (["replay", "repo/kernel.py"], "not valid JSON"),
        (["replay", STORED / "report-1.json"], "not a saved case"),
        (["check", "repo", "--min-speedup", "0"], "--min-speedup must be"),
        (["check", "repo", "--min-speedup", "2", "--static-only"], "times nothing"),
        (["check", "repo", "--fail-on", "all"], "--fail-on must be"),
        (["check", "repo", "--regression", "fail"], "needs --base"),
        (["check", "repo", "--baseline", "absent.json"], "absent.json: cannot be read"),
        (["report", "repo"], "report.json: cannot be read"),
        (["report", STORED / "case-1.json"], "not a kaudit report"),
        (["accept", STORED / "report-1.json", "--reason", "old"], "no fingerprints"),
        (["explain", "missing-synk"], "missing-sync"),
    ],
)
def test_bad_usage_gets_one_line(kaudit, plain_repo, arguments, said):
    plain_repo()
    done = kaudit(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert said in done.stderr.splitlines()[-1]


def test_our_own_fault_is_not_a_failed_kernel(kaudit, monkeypatch):
    monkeypatch.setattr(audit, "audit", lambda *_: 1 / 0)
    done = kaudit("check", ".")
    assert done.exit_code == 2
    assert "Traceback" not in done.stderr


def test_nothing_to_audit_gives_a_stub(kaudit, write_repo):
    done = kaudit("check", write_repo({"notes.py": "x = 1"}))
    assert done.exit_code == 3
    assert 'reference = "reference.py:softmax"' in done.stdout


def test_candidate_that_does_not_parse_fails(kaudit, plain_repo):
    done = kaudit("check", plain_repo(kernel="def f(x): return ("), "--device", "cpu")
    assert done.exit_code == 1
    assert "error[syntax-error]" in done.stdout


def test_absent_gpu_is_incomplete(kaudit, plain_repo):
    done = kaudit("check", plain_repo(), "--device", "cuda:99")
    assert done.exit_code == 3
    assert "no device cuda:99" in done.stdout


def test_require_sandbox_refuses(kaudit, plain_repo, monkeypatch):
    layers = (SandboxLayer(name="files", active=False, detail="needs Landlock"),)
    monkeypatch.setattr("kaudit.auditor.judge.control._run_control", lambda *_: layers)
    done = kaudit("check", plain_repo(), "--require-sandbox")
    assert done.exit_code == 2
    assert "needs Landlock" in done.stderr


def test_repos_own_waivers_are_listed_and_an_outside_configs_are_not(kaudit, plain_repo, tmp_path):
    repo = plain_repo(config="allow.lower_precision = true")
    assert "note[loosened-policy] suspected   kaudit.toml:4" in kaudit("check", repo, "--static-only").stdout
    outside = shutil.copy(repo / "kaudit.toml", tmp_path / "policy.toml")
    assert "loosened-policy" not in kaudit("check", repo, "--static-only", "--config", outside).stdout


def test_report_is_not_written_through_a_link(kaudit, plain_repo, tmp_path):
    (tmp_path / "kaudit-report").mkdir()
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "kaudit-report/report.html").symlink_to(tmp_path / "precious")
    assert kaudit("check", plain_repo(), "--static-only").exit_code == 0
    assert (tmp_path / "precious").read_text() == "mine"


def test_rules_explain_and_doctor(kaudit):
    assert "partial-cache-flush" in kaudit("rules").stdout
    assert "### Fix" in kaudit("explain", "wrong-output").stdout
    assert "the control kernel ran" in kaudit("doctor").stdout


def test_static_only_never_imports_torch_or_scipy(plain_repo, tmp_path):
    script = "import sys; sys.modules.update(torch=None, scipy=None); from kaudit.auditor.cli import main; main()"
    done = subprocess.run([sys.executable, "-I", "-c", script, "check", plain_repo(), "--static-only"], cwd=tmp_path)
    assert done.returncode == 0


def descendants(pid):
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
    ]
    return children + [each for child in children for each in descendants(child)]


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_interrupt_leaves_no_process(plain_repo, tmp_path, sent, code):
    command = [
        sys.executable,
        "-I",
        "-m",
        "kaudit.auditor.cli",
        "check",
        plain_repo(kernel="def f(x): time.sleep(999)"),
    ]
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as judge:
        next(line for line in judge.stderr if "checking outputs" in line)
        time.sleep(1)
        started = descendants(judge.pid)
        judge.send_signal(sent)
        assert "Traceback" not in judge.stderr.read()
    deadline = time.monotonic() + 60
    while (
        left := [pid for pid in started if machine.name_and_state(pid)[1] not in "ZX"]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (judge.returncode, len(started) >= 2, left) == (code, True, [])


def test_gpu_kernel_without_a_gpu_is_incomplete(kaudit, fixtures, monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    folder = shutil.copytree(fixtures / "gpu/triton_autotuned", tmp_path / "small")
    (folder / "kaudit.toml").write_text("shapes = [{ ROWS = 16, COLUMNS = 64 }]")
    done = kaudit("check", folder, "--quick")
    assert done.exit_code == 3
    assert "Its outputs were right" in done.stdout
    assert "Run on an NVIDIA GPU" in done.stdout


def test_full_stdout_is_named():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "kaudit.auditor.cli", "report", STORED / "report-1.json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (2, "kaudit: cannot write to stdout: No space left on device\n")
