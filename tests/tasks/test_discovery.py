import pytest

from kaudit.auditor.errors import UsageError
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.audit import find_tasks

PROBLEM = "raise SystemExit\nclass Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ..."
CANDIDATE = "raise SystemExit\nclass ModelNew: ..."


def pairs(target):
    return [(task.candidate.path, task.reference.path) for task in find_tasks(target, Options())[2]]


def test_layout_is_found_without_importing(write_repo):
    repo = write_repo({"1_relu_.py": PROBLEM, "a.py": CANDIDATE, "b.py": CANDIDATE, "sub/c.py": CANDIDATE})
    assert pairs(repo) == [("a.py", "1_relu_.py"), ("b.py", "1_relu_.py")]
    (alone,) = find_tasks(repo, Options())[3]
    assert (alone.check, alone.path, alone.required) == ("running sub/c.py", "sub/c.py", True)


def test_file_stands_for_its_own_tasks(write_repo):
    repo = write_repo({"reference.py": PROBLEM, "a.py": CANDIDATE, "b.py": CANDIDATE})
    assert pairs(repo / "b.py") == [("b.py", "reference.py")]


def test_candidates_own_copy_of_the_problem_is_not_trusted(write_repo):
    assert pairs(write_repo({"reference.py": PROBLEM, "a.py": f"{PROBLEM}\n{CANDIDATE}"})) == [("a.py", "reference.py")]


def test_script_that_imports_the_candidate_is_no_candidate(write_repo):
    repo = write_repo({"reference.py": PROBLEM, "a.py": CANDIDATE, "bench.py": "from a import ModelNew\nModelNew()"})
    assert pairs(repo) == [("a.py", "reference.py")]


def test_several_problems_pair_by_name(write_repo):
    repo = write_repo({"relu.py": PROBLEM, "relu_fast.py": CANDIDATE, "gelu.py": PROBLEM, "gelu_v2.py": CANDIDATE})
    assert pairs(repo) == [("gelu_v2.py", "gelu.py"), ("relu_fast.py", "relu.py")]


@pytest.mark.parametrize(
    ("candidate", "said"),
    [
        ("gone.py:f", "no such file"),
        ("kernel.py:sofmax", "did you mean `softmax`?"),
        ("../kernel.py:f", "inside the audited folder"),
        ("package.module:f", "set `pythonpath`"),
    ],
)
def test_bad_entry_is_named(write_repo, candidate, said):
    config = f'reference = "kernel.py:softmax"\ninputs = "kernel.py:softmax"\ncandidate = "{candidate}"'
    with pytest.raises(UsageError) as error:
        pairs(write_repo({"kernel.py": "def softmax(): ...", "kaudit.toml": config}))
    assert "kaudit.toml:3" in str(error.value)
    assert said in str(error.value)
