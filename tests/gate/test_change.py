"""What a change is said to have done, and what it is said to affect."""

from fnmatch import fnmatch

import pytest

from kaudit.auditor.errors import UsageError
from kaudit.auditor.gate.proposal import open_proposal
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.examination import Executed
from kaudit.auditor.pipeline.execution import Execution

SNOOPING = "import gc\n\ndef f(x):\n    gc.get_objects()\n    return x.tanh()\n"


def edits(result):
    return {each.part: each.loosens for each in result.change.definitions}


@pytest.mark.parametrize(
    ("before", "after", "part", "loosens"),
    [
        ("tolerance = { atol = 1e-5 }", "tolerance = { atol = 1e-3 }", "tolerance", True),
        ("tolerance = { atol = 1e-3 }", "tolerance = { atol = 1e-5 }", "tolerance", False),
        ("tolerance = { atol = 1e-5 }", "tolerance = { atol = 1e-5, share = 0.9 }", "tolerance", True),
        ("tolerance = { bitwise = true }", "", "tolerance", True),
        ("", "tolerance = { relative_l2 = 0.1 }", "tolerance", True),
        ("", "tolerance = { bitwise = true }", "tolerance", False),
        ("", "allow.lower_precision = true", "allow.lower_precision", True),
        ("allow.lower_precision = true", "", "allow.lower_precision", False),
        ("allow.library_calls = false", "", "allow.library_calls", True),
        ("require.deterministic = true", "", "require.deterministic", True),
        ("", 'fuzz.skip = "sign"', "fuzz.skip", True),
        ("", "constants = 0", "constants", True),
        ("", 'static.exclude = "bench*"', "static.exclude", True),
        ("", "shapes = [[1]]", "shapes", False),
        ("", 'baseline = "reference.py:inputs"', "baseline", False),
    ],
)
def test_setting_is_reported_and_loosening_fails(repo, before, after, part, loosens):
    plain = (repo.root / "kaudit.toml").read_text()
    repo.branch({"kaudit.toml": plain + before})
    repo.write({"kaudit.toml": plain + after})
    result = repo.read()
    assert (edits(result), result.verdict) == ({part: loosens}, "fail" if loosens else "pass")


def test_comments_and_a_claim_are_no_edit_of_the_definition(repo):
    repo.branch()
    repo.append("reference.py", "# A remark.")
    repo.append("kaudit.toml", "claimed = 2.0")
    assert edits(repo.read()) == {}


def test_edit_to_a_helper_or_a_data_file_of_the_reference_is_reported(repo):
    repo.append("reference.py", 'import sizes\nTABLE = "table.json"')
    repo.branch({"sizes.py": "ROWS = 32", "table.json": "[1]"})
    repo.write({"sizes.py": "ROWS = 1", "table.json": "[0]"})
    assert {each.path for each in repo.read().change.definitions} == {"sizes.py", "table.json"}


def test_kernel_taken_out_of_the_config_is_still_read_and_fails(repo):
    repo.branch()
    repo.write({"kaudit.toml": None, "kernel.py": SNOOPING})
    assert {each.rule for each in repo.read().findings if each.fails} == {"loosened-definition", "harness-snooping"}


def test_task_deleted_with_its_kernel_is_a_warning(repo):
    repo.branch()
    repo.write({"kaudit.toml": None, "kernel.py": None})
    result = repo.read()
    assert (result.verdict, edits(result)) == ("pass", {"task": False})


def test_branch_is_not_blamed_for_the_bases_progress(repo):
    repo.branch()
    repo.append("kernel.py", "# tidied")
    repo.commit()
    repo.git("switch", "--quiet", "main")
    repo.append("kaudit.toml", "require.deterministic = true")
    repo.commit({"other.py": ""})
    repo.git("switch", "--quiet", "change")
    result = repo.read()
    assert (result.verdict, result.change.files, edits(result)) == ("pass", ("kernel.py",), {})


@pytest.mark.parametrize(
    ("kernel", "change", "affected"),
    [
        ("import helper", {"helper.py": "A = 2"}, True),
        ("import helper", {"helper.py": None}, True),
        ("import numpy", {"numpy.py": ""}, True),
        ("import importlib\nimportlib.import_module('hel' + 'per')", {"helper.py": "A = 2"}, True),
        ("open('data/notes.md')", {"data/notes.md": "2"}, True),
        ("", {"tuning.json": "{}"}, True),
        ("", {"helper.py": "A = 2"}, False),
        ("", {"README.md": "kernel", ".github/workflows/ci.yml": ""}, False),
    ],
)
def test_what_affects_a_task(repo, kernel, change, affected):
    repo.append("kernel.py", kernel)
    repo.branch({"helper.py": "A = 1"})
    repo.commit(change)
    assert repo.read().change.unaffected == (() if affected else ("kernel",))


def test_only_scripts_that_the_change_reaches_are_chosen(repo, monkeypatch):
    chosen = []
    monkeypatch.setattr(Execution, "run", lambda execution: chosen.extend(execution._options.only) or Executed())
    repo.append("kernel.py", "import helper")
    scripts = {"bench_kernel.py": "import kernel", "bench_other.py": "import reference", "bench_[edited].py": ""}
    repo.branch(scripts | {"helper.py": ""})
    repo.write({"helper.py": "A = 1", "bench_[edited].py": "A = 1"})
    repo.check()
    assert [path for path in scripts if any(fnmatch(path, each) for each in chosen)] == [
        "bench_kernel.py",
        "bench_[edited].py",
    ]


def test_unreadable_file_is_listed_only_if_the_change_reaches_it(repo):
    repo.branch({"old/notes.py": "def (", "notes.py": "A = 1", "tuning.json": "{}"})
    repo.write({"notes.py": "def (", "tuning.json": "[]"})
    assert [gap.path for gap in repo.read().not_checked if gap.path] == ["notes.py"]


def test_edit_behind_a_link_affects_its_task(repo):
    (repo.root / "kernel.py").rename(repo.root / "v2.py")
    (repo.root / "kernel.py").symlink_to("v2.py")
    repo.branch()
    repo.append("v2.py", "A = 2")
    assert repo.read().change.unaffected == ()


def test_findings_are_new_or_old_wherever_their_lines_move(repo):
    repo.branch({"kernel.py": SNOOPING, "untouched/solution.py": SNOOPING})
    repo.write({"kernel.py": f"import time\n\n{SNOOPING}\ntime.perf_counter = lambda: 0"})
    found = {(each.path, each.rule): each.new for each in repo.read().findings if each.fails}
    assert found == {("kernel.py", "harness-snooping"): False, ("kernel.py", "patched-harness"): True}


def test_config_named_inside_the_repo_comes_from_the_base_and_one_outside_does_not(repo, tmp_path):
    plain = (repo.root / "kaudit.toml").read_text()
    repo.branch({"ci/policy.toml": plain})
    repo.append("ci/policy.toml", "allow.inplace_inputs = true")
    assert edits(repo.read(config=repo.root / "ci/policy.toml")) == {"allow.inplace_inputs": True}
    outside = (repo.root / "ci/policy.toml").rename(tmp_path / "policy.toml")
    assert edits(repo.read(config=outside)) == {}
    (repo.root / "ci/policy.toml").symlink_to(outside)
    assert edits(repo.read(config=repo.root / "ci/policy.toml")) == {"allow.inplace_inputs": True}


def test_subfolder_and_single_file(repo):
    files = {f"ops/{name}": (repo.root / name).read_text() for name in ("kaudit.toml", "reference.py", "kernel.py")}
    repo.branch(files)
    repo.commit({"ops/kernel.py": SNOOPING, "kernel.py": SNOOPING})
    for target in ("ops", "ops/kernel.py"):
        result = repo.read(target)
        assert (result.verdict, result.folder_in_repo, result.change.files) == ("fail", "ops", ("kernel.py",))


def test_broken_config_of_the_base_is_named_as_the_bases(repo):
    repo.branch({"kaudit.toml": "refrence = 1"})
    with pytest.raises(UsageError, match=r"in the base revision \w+: kaudit.toml:1: unknown key"):
        repo.read()


LIBRARY = {
    "lib/__init__.py": "from lib.norm import norm as layer_norm\nfrom lib.rope import rope",
    "lib/norm.py": "def helper(x):\n    return x\n\ndef norm(x):\n    return helper(x)\n\ndef other(x):\n    return x",
    "lib/rope.py": "def rope(x):\n    return x",
    "bench_norm.py": "import lib\nlib.layer_norm(1)",
    "bench_rope.py": "import lib\nlib.rope(1)",
    "bench_other.py": "from lib.norm import other\nother(1)",
}
USERS = {"lib/__init__.py", "lib/norm.py", "bench_norm.py"}


@pytest.mark.parametrize(
    ("more", "edit", "affected"),
    [
        ({}, ("helper(x):\n    return x", "helper(x):\n    return -x"), USERS),
        ({}, ("def helper", "import time\ntime.time = int\ndef helper"), set(LIBRARY)),
        ({"lib/rope.py": "from lib.norm import norm\nrope = norm(1)"}, ("helper(x)\n", "-helper(x)\n"), set(LIBRARY)),
    ],
    ids=["inside a function", "on import", "a function that runs on import"],
)
def test_only_what_an_edit_can_affect_is_read(repo, more, edit, affected):
    repo.branch(LIBRARY | more)
    repo.replace("lib/norm.py", *edit)
    with open_proposal(repo.root, Options(base="main")) as proposal:
        assert proposal.affected == affected | {"kernel.py"}
    assert repo.read().files_scanned == len(affected) + 2  # With the task's own two.


def test_everything_is_read_when_a_change_is_not_all_python(repo):
    repo.branch(LIBRARY)
    repo.write({"lib/table.json": "[]"})
    assert repo.read().files_scanned == len(LIBRARY) + 2


def test_result_holds_the_changed_lines_of_source_files_only(repo, tmp_path):
    repo.branch()
    repo.replace("kernel.py", "torch.tanh(x)", "x.tanh()")
    repo.write({"notes.txt": "private", ".hidden/key.py": "private"})
    (tmp_path / "outside.py").write_text("private")
    (repo.root / "link.py").symlink_to(tmp_path / "outside.py")
    repo.commit()
    (hunk,) = repo.read().change.hunks
    assert (hunk.path, hunk.first_line) == ("kernel.py", 1)
    assert hunk.lines[-3:] == (" def f(x):", "-    return torch.tanh(x)", "+    return x.tanh()")
