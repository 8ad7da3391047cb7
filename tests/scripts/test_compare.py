"""`kaudit compare` and `--pythonpath`."""

import pytest
from typer.testing import CliRunner

from kaudit.auditor import cli
from kaudit.auditor.config.loading import load_config, with_pythonpath
from kaudit.auditor.errors import UsageError

FILES = {
    "ref.py": "import torch\ndef f(x): return x.relu()\ndef make(): return [torch.rand(64)]",
    "new/kernel.py": "from helper import same\ndef g(x): return same(x)",
    "lib/helper.py": "def same(x): return x.clone()",
}


@pytest.fixture
def kaudit(write_repo, monkeypatch):
    monkeypatch.chdir(write_repo(FILES))
    return lambda line: CliRunner().invoke(cli.app, line.split())


def test_two_callables_are_audited_and_a_case_replays(kaudit, few_samples, tmp_path):
    flags = f"--inputs ref.py:make --pythonpath lib --quick --device cpu --output {tmp_path}/out"
    done = kaudit(f"compare ref.py:f new/kernel.py:g {flags}")
    assert done.exit_code == 1 and "wrong-output" in done.stdout
    (case,) = (tmp_path / "out" / "cases").iterdir()
    assert kaudit(f"replay {case} --device cpu").exit_code == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ref.py new/kernel.py:g", "file.py:name"),
        ("ref.py:f gone.py:g", "no file gone.py"),
        ("ref.py:f new/kernel.py:h --inputs ref.py:make", "`h`"),
        ("ref.py:f new/kernel.py:g --pythonpath gone", "no such folder"),
    ],
)
def test_bad_usage_names_its_cause(kaudit, line, cause):
    done = kaudit(f"compare {line} --no-report")
    assert done.exit_code == 2 and cause in done.stderr


def test_pythonpath_comes_before_that_of_each_task(write_repo):
    root = write_repo(FILES | {"kaudit.toml": '[[tasks]]\npythonpath = "new"\n[[tasks]]\nname = "other"'})
    config = with_pythonpath(load_config(root), root, [root / "lib"])
    assert [each.pythonpath for each in config.settings.task_settings()] == [["lib", "new"], ["lib"]]
    with pytest.raises(UsageError, match="no such folder inside"):
        with_pythonpath(config, root, [root.parent])
