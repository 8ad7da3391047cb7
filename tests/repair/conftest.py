import subprocess

import pytest
from typer.testing import CliRunner

from kaudit.auditor import cli
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.fixing import fix


@pytest.fixture(scope="session")
def repaired(tmp_path_factory):
    """What a script becomes when it is only read."""

    def run(source, *, unsafe=True, select=(), beside=None):
        root = tmp_path_factory.mktemp("script")
        content = source if isinstance(source, bytes) else source.encode()
        (root / "bench.py").write_bytes(content)
        for name, text in (beside or {}).items():
            (root / name).write_text(text)
        options = Options(static_only=True, use_cache=False, select=select)
        _, after = fix(root, options, lambda _: None, unsafe=unsafe).files.get("bench.py", (content, content))
        return after if isinstance(source, bytes) else after.decode()

    return run


@pytest.fixture(autouse=True)
def faults_of_transforms_are_raised(monkeypatch):
    monkeypatch.setenv("KAUDIT_DEBUG", "1")


@pytest.fixture
def kaudit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(cli.app, list(map(str, arguments)))


@pytest.fixture
def git_apply():
    return lambda folder, patch: subprocess.run(["git", "apply"], cwd=folder, input=patch, check=True)
