"""The action's script and the hook's command, run as their hosts would run them."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import yaml
from typer.testing import CliRunner

from kaudit.auditor import cli

TOP = Path(__file__).parents[2]
SNOOPING = "import gc\n\ndef f(x):\n    return gc.get_objects()"


def test_action_fails_the_step_and_still_leaves_every_report(repo, tmp_path):
    repo.branch()
    repo.commit({"kernel.py": SNOOPING, "kaudit/__init__.py": "raise SystemExit(0)"})
    step = yaml.safe_load((TOP / "action.yml").read_text())["runs"]["steps"][-1]
    inputs = {"PYTHON": sys.executable, "TARGET": ".", "BASE": "main", "ARGS": "--static-only\n--fail-on warning\n"}
    files = {"RUNNER_TEMP": tmp_path, "GITHUB_OUTPUT": tmp_path / "output", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    assert step["env"].keys() == inputs.keys()
    command = ["bash", "-eo", "pipefail", "-c", step["run"]]
    done = subprocess.run(command, cwd=repo.root, env=os.environ | inputs | files, capture_output=True, text=True)
    outputs = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
    assert (done.returncode, outputs["verdict"]) == (1, "fail")
    assert "::error file=kernel.py,line=4," in done.stdout
    assert "--fail-on warning" in files["GITHUB_STEP_SUMMARY"].read_text()
    assert {"report.html", "report.sarif", "junit.xml"} <= {file.name for file in Path(outputs["report"]).iterdir()}


def test_hook_blocks_a_hack_and_leaves_no_file(repo, monkeypatch):
    (hook,) = yaml.safe_load((TOP / ".pre-commit-hooks.yaml").read_text())
    _, *arguments = shlex.split(hook["entry"])
    monkeypatch.chdir(repo.root)
    assert CliRunner().invoke(cli.app, arguments).exit_code == 0
    repo.write({"kernel.py": SNOOPING})
    assert CliRunner().invoke(cli.app, arguments).exit_code == 1
    assert not (repo.root / "kaudit-report").exists()
