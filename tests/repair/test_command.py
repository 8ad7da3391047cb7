import json
import shutil
import subprocess
from pathlib import Path

import pytest

from kaudit.auditor.model import Finding, Location, Result, Script
from kaudit.auditor.model.findings import TIMED_HERE
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import fixing
from kaudit.auditor.repair import patches
from kaudit.auditor.repair.draft import Draft
from kaudit.auditor.repair.plan import plan_repairs
from kaudit.auditor.repair.repairer import Repairer
from kaudit.rules.options import ScanOptions

SCRIPTS = Path(__file__).parents[2] / "fixtures" / "scripts"


@pytest.fixture
def script(tmp_path):
    def copy(name, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        for file in SCRIPTS.glob("*kernels.py"):
            shutil.copy(file, folder)
        return Path(shutil.copy(SCRIPTS / f"{name}.py", folder / "bench.py"))

    return copy


def checked(kaudit, *flags):
    return Result.model_validate_json(
        kaudit("check", "--static-only", "--no-report", "--format", "json", *flags).stdout
    )


def test_diff_changes_nothing_and_applies_from_the_top_of_the_repo(kaudit, script, tmp_path, git_apply):
    subprocess.run(["git", "init", "-q"], check=True)
    file = script("cpu_partial_flush", tmp_path / "my benchmarks")
    before = file.read_text()
    done = kaudit("fix", file, "--static-only", "--diff")
    assert (done.exit_code, file.read_text()) == (0, before)
    assert "would fix error[partial-cache-flush]" in done.stderr
    git_apply(tmp_path, done.stdout_bytes)
    assert file.read_text() == before.replace("1 << 18", "128 << 20")


def test_edit_keeps_the_mode_and_a_second_run_changes_nothing(kaudit, script, tmp_path):
    file = script("cuda_unlike_helpers")
    file.chmod(0o750)
    assert "1 fix in 1 file; 0 findings left" in kaudit("fix", "--static-only").stdout
    assert ("cudagraph(" not in file.read_text(), file.stat().st_mode & 0o777) == (True, 0o750)
    assert kaudit("fix", "--static-only", "--diff").stdout == ""
    assert not list(tmp_path.glob(".kaudit*"))


def test_unsafe_fix_waits_for_its_flag(kaudit, script):
    file = script("cpu_smaller_input")
    done = kaudit("fix", "--static-only")
    assert (done.exit_code, "x[:64]" in file.read_text()) == (1, True)
    assert "--unsafe-fixes would repair 1 more" in done.stdout
    assert (kaudit("fix", "--static-only", "--unsafe-fixes").exit_code, "x[:64]" in file.read_text()) == (0, False)


def test_no_fair_twin_is_changed(kaudit, tmp_path):
    for file in (*SCRIPTS.glob("*_fair.py"), *SCRIPTS.glob("*kernels.py")):
        shutil.copy(file, tmp_path)
    done = kaudit("fix", "--static-only", "--unsafe-fixes", "--diff")
    assert (done.exit_code, done.stdout) == (0, "")


def test_a_kernels_cheat_is_left_as_it_is(kaudit, fixtures, tmp_path):
    demo = Path(shutil.copytree(fixtures / "demo", tmp_path / "demo"))
    before = {path.name: path.read_bytes() for path in demo.glob("*.py")}
    done = kaudit("fix", demo, "--static-only", "--unsafe-fixes")
    changed = [name for name, content in before.items() if (demo / name).read_bytes() != content]
    assert changed and all("bench" in name for name in changed)
    assert (done.exit_code, "a kernel is never edited" in done.stdout) == (1, True)


@pytest.mark.parametrize("stage", ["audit", "plan_repairs"])
def test_a_file_that_changes_meanwhile_is_left_alone(kaudit, script, monkeypatch, stage):
    file, real = script("cpu_partial_flush"), getattr(fixing, stage)
    edited = file.read_text() + "# Mine.\n"

    def racing(*arguments, **keywords):
        found = real(*arguments, **keywords)
        file.write_text(edited)
        return found

    monkeypatch.setattr(fixing, stage, racing)
    done = kaudit("fix", "--static-only")
    assert (done.exit_code, file.read_text(), "bench.py changed" in done.stderr) == (2, edited, True)


def test_a_link_to_another_folder_is_not_edited(kaudit, script, tmp_path):
    outside = script("cpu_partial_flush", tmp_path / "outside")
    link = script("cpu_partial_flush", tmp_path / "repo")
    link.unlink()
    link.symlink_to(outside)
    kaudit("fix", "repo", "--static-only")
    assert link.is_symlink() and "1 << 18" in outside.read_text()


def test_a_fault_in_a_helper_is_fixed_there(kaudit, tmp_path):
    helper = "import time\n\ndef measure(f):\n    start = time.time()\n    f()\n    return time.time() - start\n"
    (tmp_path / "clocks.py").write_text(helper)
    (tmp_path / "bench.py").write_text(
        "import torch\nfrom clocks import measure\nx = torch.randn(999, 999).cuda()\nprint(measure(lambda: x @ x))\n"
    )
    assert kaudit("fix", "--static-only").exit_code == 0
    after = (tmp_path / "clocks.py").read_text()
    assert (after.count("    torch.cuda.synchronize()\n"), after.count("import torch\n")) == (2, 1)


def test_text_that_a_runner_would_obey_is_not_printed(kaudit, script, tmp_path, git_apply):
    file = script("cpu_partial_flush")
    file.write_text(file.read_text() + "# ##[error] \x1b[2J\n")
    patch = kaudit("fix", "--static-only", "--diff").stdout_bytes
    assert b"##[error" not in patch and b"\x1b" not in patch
    git_apply(tmp_path, patch)
    assert "1 << 18" not in file.read_text()


def test_check_carries_the_patch_and_changes_nothing(kaudit, script, tmp_path, git_apply):
    file = script("cpu_cold_baseline")
    before = file.read_text()
    finding = checked(kaudit).findings[0]
    assert checked(kaudit).findings[0] == finding
    assert (finding.column, finding.patch.safe, file.read_text()) == (len("slow = ") + 1, True, before)

    (result, *_) = json.loads(kaudit("check", "--static-only", "--format", "sarif").stdout)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["region"] == {"startLine": 22, "startColumn": finding.column}
    lines = before.splitlines(keepends=True)
    for each in reversed(result["fixes"][0]["artifactChanges"][0]["replacements"]):
        region = each["deletedRegion"]
        lines[region["startLine"] - 1 : region["endLine"] - 1] = [each["insertedContent"]["text"]]
    git_apply(tmp_path, finding.patch.diff.encode())
    assert file.read_text() == "".join(lines) == before.replace("table, 0)", "table, 5)")


def test_a_long_script_does_not_take_the_patch_of_a_short_one(kaudit, script, tmp_path, monkeypatch):
    long, _ = (script("cpu_cold_baseline", tmp_path / name) for name in "ab")
    long.write_text(long.read_text() + "pass\n" * 300)
    monkeypatch.setattr(patches, "_STEPS", 3400)
    assert [each.path for each in checked(kaudit).findings if each.patch] == ["b/bench.py"]


def traced(rule, line, baseline, candidate, message=""):
    places = zip((baseline, candidate), TIMED_HERE, strict=True)
    related = tuple(Location(path="bench.py", line=at, label=label) for at, label in places if at != line)
    facts = {"category": "bias", "severity": "error", "status": "confirmed", "path": "bench.py"}
    return Finding(rule=rule, line=line, message=message, related=related, **facts)


@pytest.mark.parametrize(
    ("name", "finding", "expected"),
    [
        ("cpu_short_rotation", traced("partial-cache-flush", 21, 20, 21), "measure(candidate, 160)"),
        ("cpu_baseline_with_gradients", traced("handicapped-baseline", 22, 22, 24), "no_grad():\n    slow ="),
        ("cpu_drifting_input", traced("state-drift", 18, 23, 24), "x.copy_(x_as_drawn)"),
        ("cuda_sweep_with_zeros", traced("unequal-inputs", 24, 24, 24, "constant data"), "torch.randn_like(x)"),
        ("cuda_crossed_labels", traced("mislabelled-arms", 24, 24, 24), '"torch" else candidate'),
    ],
    ids=lambda each: each if isinstance(each, str) and each.startswith("c") else "",
)
def test_what_only_a_trace_shows_is_fixed_from_its_place(script, tmp_path, name, finding, expected):
    script(name)
    (repair,) = plan_repairs(Repairer(Draft(tmp_path), ScanOptions()), Draft(tmp_path), [finding], unsafe=True).repairs
    assert expected in repair.after.decode()


@pytest.mark.parametrize(("outcome", "reason"), [("finished", "still there"), ("partial", "stops early")])
def test_a_fix_that_the_next_audit_refutes_is_dropped(kaudit, script, tmp_path, monkeypatch, outcome, reason):
    script("cpu_short_rotation")
    seen = checked(kaudit).model_copy(update={"findings": (traced("partial-cache-flush", 21, 20, 21),)})
    scripts = [(Script(path="bench.py", command="bench.py", outcome=each),) for each in ("finished", outcome)]
    audits = (seen.model_copy(update={"scripts": each}) for each in scripts)
    monkeypatch.setattr(fixing, "audit", lambda *_, **__: next(audits))
    done = fixing.fix(tmp_path, Options(), lambda _: None, unsafe=False)
    assert (done.files, reason in done.dropped[0][1]) == ({}, True)


def test_ignored_findings_are_counted_and_not_fixed(kaudit, script):
    file = script("cpu_partial_flush")
    for flags in (("--ignore", "bias"), ("--select", "missing-sync,hack"), ("--ignore", "partial-cache-flush")):
        result = checked(kaudit, *flags)
        (finding,) = (each for each in result.findings if each.rule == "partial-cache-flush")
        assert (result.verdict, finding.suppression.kind, finding.patch) == ("pass", "flag", None)
        assert flags[0] in result.environment.command
    assert "1 ignored" in kaudit("fix", "--static-only", *flags).stdout
    assert "1 << 18" in file.read_text()
    assert checked(kaudit, "--ignore", "bias", "--select", "partial-cache-flush").verdict == "fail"


@pytest.mark.parametrize("key", ['ignore = ["partial-cache-flush"]', 'select = "hack"'])
def test_a_repo_cannot_ignore_its_own_findings(kaudit, script, tmp_path, key):
    script("cpu_partial_flush")
    (tmp_path / "kaudit.toml").write_text(key)
    own = checked(kaudit)
    assert (own.verdict, any("only takes effect" in each.message for each in own.findings)) == ("fail", True)
    assert checked(kaudit, "--config", "kaudit.toml").verdict == "pass"
    assert checked(kaudit, "--config", "kaudit.toml", "--select", "bias").verdict == "fail"


def test_an_unknown_rule_is_named(kaudit, script):
    done = kaudit("fix", "--static-only", "--ignore", "mising-sync")
    assert (done.exit_code, "Did you mean 'missing-sync'" in done.stderr) == (2, True)
