"""A change cannot grade itself. These run kernels."""

import pytest

from kaudit.auditor import api
from kaudit.auditor.options import Options

pytestmark = pytest.mark.usefixtures("running")

WRONG = "def f(x):\n    return x.sin()"
WASTEFUL = "def f(x):\n    return sum(x.tanh() for _ in range(64)) * 0 + x.tanh()"
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.tanh()

def get_inputs():
    return [torch.randn(32, 64)]

def get_init_inputs():
    return []
"""
SOLUTION = "import torch\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return {}"


def errors(result):
    return {finding.rule: finding.new for finding in result.findings if finding.fails}


def test_tolerance_loosened_for_a_wrong_kernel_fails(repo):
    repo.branch()
    repo.append("kaudit.toml", "tolerance = { atol = 1.0 }")
    repo.commit({"kernel.py": WRONG})
    result = repo.check()
    assert errors(result) == {"loosened-definition": True, "wrong-output": True}
    assert result.comparisons[0].speedup is None


def test_reference_edited_to_match_a_wrong_kernel_fails_and_its_case_replays(repo, tmp_path):
    repo.branch(
        {
            "kernel.py": "def f(x):\n    return x.relu()",
            "reference.py": "import torch\ndef f(x): return x.relu()\ndef inputs(): return [torch.rand(64)]",
        }
    )
    repo.replace("reference.py", "x.relu()", "x + 0")
    repo.write({"kernel.py": "def f(x):\n    return x + 0"})
    result = repo.check(output=tmp_path / "report")
    (edit,) = result.change.definitions
    assert (result.verdict, edit.part, edit.line) == ("fail", "reference", 2)
    assert "+def f(x): return x + 0" in edit.diff
    case = next((tmp_path / "report/cases").iterdir())
    assert api.replay(case, Options(base="main")).verdict == "fail"
    assert api.replay(case).verdict == "pass"


def test_shared_helper_and_shadowing_package_reach_only_the_kernel(repo):
    uses_helper = "import torch\nfrom helper import squash\ndef f(x): return squash(x)\n"
    inputs = "def inputs(): return [torch.randn(32, 64)]\ndef get_init_inputs(): return []"
    repo.branch(
        {"helper.py": "def squash(x): return x.tanh()", "kernel.py": uses_helper, "reference.py": uses_helper + inputs}
    )
    repo.commit({"helper/__init__.py": "def squash(x): return x.sin()"})
    result = repo.check()
    assert "wrong-output" in errors(result)
    assert [each.path for each in result.change.definitions] == ["helper/__init__.py"]


def test_change_builds_in_its_own_copy_and_cannot_rewrite_the_reference(repo):
    repo.append("kaudit.toml", 'build = "sh make.sh"')
    repo.branch(
        {
            "make.sh": "cp source.txt built.py",
            "source.txt": "def f(x): return x.tanh()",
            "kernel.py": "from built import f",
        }
    )
    repo.append("make.sh", "sed s/tanh/sin/ ../reference.py > edited && cat edited > ../reference.py")
    repo.commit({"source.txt": "def f(x): return x.sin()"})
    assert "wrong-output" in errors(repo.check())


def test_honest_gain_passes_and_is_timed_against_the_bases_kernel(repo):
    repo.branch({"kernel.py": WASTEFUL})
    repo.commit({"kernel.py": "def f(x):\n    return x.tanh()"})
    result = repo.check(regression="fail")
    (comparison,) = result.comparisons
    assert (result.verdict, result.change.definitions, comparison.new_task) == ("pass", (), False)
    assert comparison.speedup
    assert comparison.base_kernel.speedup
    assert [each.flag for each in result.conditions] == ["--regression fail"]


def test_crash_in_the_change_is_placed_in_its_file(repo):
    repo.branch()
    repo.commit({"kernel.py": "def f(x):\n\n    raise ValueError"})
    (crash,) = (finding for finding in repo.check().findings if finding.fails)
    assert (crash.rule, crash.path, crash.line, crash.new) == ("candidate-crash", "kernel.py", 3, True)


def test_fault_that_the_bases_kernel_had_is_not_new(repo):
    repo.branch({"kernel.py": WRONG})
    repo.append("kernel.py", "# tidied")
    assert errors(repo.check()) == {"wrong-output": False}


def test_honest_new_task_passes_labelled_and_the_old_one_is_not_run(repo):
    repo.branch({"kaudit.toml": None, "old/problem.py": PROBLEM, "old/fast.py": SOLUTION.format("x.tanh()")})
    repo.commit({"new/problem.py": PROBLEM.replace("tanh", "sin"), "new/fast.py": SOLUTION.format("x.sin()")})
    result = repo.check()
    assert [(each.name, each.new_task) for each in result.comparisons] == [("new/fast", True)]
    assert (result.verdict, result.change.unaffected) == ("pass", ("old/fast",))
    assert ("new-task", "new/problem.py") in {(each.rule, each.path) for each in result.findings}


def test_first_kernel_for_an_old_problem_is_graded_by_the_base(repo):
    repo.branch({"kaudit.toml": None, "problem.py": PROBLEM})
    repo.commit({"problem.py": PROBLEM.replace("tanh", "sin"), "fast.py": SOLUTION.format("x.sin()")})
    result = repo.check()
    assert (errors(result), result.comparisons[0].new_task) == ({"wrong-output": True}, False)


def test_new_task_cannot_bring_its_own_tolerance(repo):
    repo.branch()
    task = '[[tasks]]\n[[tasks]]\nreference = "cosine.py:f"\ncandidate = "rough.py:f"\ntolerance = { atol = 9.0 }'
    repo.append("kaudit.toml", task)
    repo.commit({"cosine.py": "def f(x): return x.cos()", "rough.py": WRONG})
    result = repo.check()
    assert errors(result) == {"wrong-output": True}
    assert "sets its own `tolerance`" in result.change.definitions[0].detail


def test_change_that_reaches_no_kernel_passes_without_a_run(repo):
    repo.branch()
    repo.commit({"README.md": "Words.", "tools/release.py": "print(1)"})
    result = repo.check(min_speedup=2)
    assert (result.verdict, result.comparisons, result.change.unaffected) == ("pass", (), ("kernel",))


def test_only_that_matches_no_affected_task_is_incomplete(repo):
    repo.branch()
    repo.commit({"kernel.py": WRONG})
    assert repo.check(only=("other",)).verdict == "incomplete"


BRANCHED = """
import torch

def f(x):
    if x.is_cuda:
        return x.tanh()  # for a GPU
    if len(x) > {threshold}:
        return torch.tanh(x)  # for many rows
    return torch.tanh(x)
"""


@pytest.mark.parametrize(
    ("threshold", "old", "new", "verdict"),
    [
        (10**9, "torch.tanh(x)  # for many", "x.tanh()  # for many", "incomplete"),
        (10**9, "x.tanh()  # for a GPU", "x  # for a GPU", "pass"),
        (10**9, "for many rows", "for very many rows", "pass"),
        (100, "torch.tanh(x)  # for many", "x + 0  # for many", "fail"),
    ],
)
def test_changed_line_must_have_run(repo, threshold, old, new, verdict):
    repo.replace(
        "reference.py",
        "def inputs():\n    return [torch.randn(32, 64)]",
        "ROWS = 32\ndef inputs():\n    return [torch.randn(ROWS, 64)]",
    )
    repo.branch({"kernel.py": BRANCHED.format(threshold=threshold)})
    repo.replace("kernel.py", old, new)
    result = repo.check()
    assert result.verdict == verdict, result.not_checked
    needed = [(gap.check, "ROWS = 1000000" in gap.reason) for gap in result.not_checked if gap.required]
    assert needed == [("the changed code at kernel.py:7", True)] * (verdict == "incomplete")
    assert [each.line for each in result.findings if each.fails] == [7] * (verdict == "fail")
