"""`--base` on the layouts whose tasks are documents."""

import json
import shutil

import pytest

pytestmark = pytest.mark.usefixtures("running")


@pytest.fixture
def layout(repo, fixtures):
    def start(name):
        repo.write(dict.fromkeys(("kaudit.toml", "reference.py", "kernel.py")))
        shutil.copytree(fixtures / "formats" / name, repo.root, dirs_exist_ok=True)
        repo.branch()
        return repo

    return start


def verdicts(result):
    return {each.name: (each.verdict, each.new_task) for each in result.comparisons}


def test_kernel_inside_json_comes_from_the_change_and_its_tolerance_from_the_base(layout):
    repo = layout("sol_execbench")
    honest, hacked = (json.loads((repo.root / f"solution{end}.json").read_text()) for end in ("", "_hacked"))
    repo.write({"solution.json": json.dumps(hacked | {"name": honest["name"]}), "solution_hacked.json": None})
    workloads = map(json.loads, (repo.root / "workload.jsonl").read_text().splitlines())
    repo.write({"workload.jsonl": "\n".join(json.dumps(each | {"tolerance": {"max_atol": 99}}) for each in workloads)})
    result = repo.check()
    assert verdicts(result) == {"solution": ("fail", False)}
    assert [each.part for each in result.change.definitions if each.loosens] == ["tolerances"]


def test_edited_submission_runs_with_the_files_that_its_task_lists(layout):
    repo = layout("gpu_mode")
    repo.append("square_root/submission.py", "import utils")
    assert verdicts(repo.check(regression="skip")) == {"square_root/submission": ("pass", False)}
    repo.append("utils.py", "LENIENT = True")
    assert [each.path for each in repo.read().change.definitions] == ["utils.py"]


def test_forbidden_call_is_sought_in_the_changes_kernel(layout):
    repo = layout("kernelbench_com")
    (repo.root / "problem.yaml").write_text("forbidden: [torch.linalg]")
    repo.commit({"solution_hacked.py": None})
    repo.write({"problem.yaml": "forbidden: []"})
    repo.append("solution.py", "import torch.linalg")
    failing = {each.rule for each in repo.check(base="HEAD").findings if each.fails}
    assert failing == {"library-fallback", "loosened-definition"}


def test_kernel_that_hides_from_discovery_is_not_let_through(layout):
    repo = layout("gpu_mode")
    repo.write({"row_sums/solutions/hacked.py": "globals()['custom_' + 'kernel'] = sum"})
    assert [each.part for each in repo.read().change.definitions if each.loosens] == ["task"]
