import os
import subprocess

import pytest

from kaudit.auditor import api
from kaudit.auditor.options import Options

REFERENCE = """
import torch

def f(x):
    return x.tanh()

def inputs():
    return [torch.randn(32, 64)]
"""
CONFIG = 'reference = "reference.py:f"\ncandidate = "kernel.py:f"\ninputs = "reference.py:inputs"\n'
KERNEL = "import torch\n\ndef f(x):\n    return torch.tanh(x)\n"


class Repo:
    """A git repo with one honest kernel, whose branch `main` is the base."""

    def __init__(self, root):
        self.root = root
        root.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        self.write({"reference.py": REFERENCE, "kernel.py": KERNEL, "kaudit.toml": CONFIG})

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        subprocess.run(["git", *identity, *map(str, arguments)], cwd=self.root, env=environment, check=True)

    def write(self, files):
        """None deletes a file."""
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text.strip() + "\n")

    def append(self, name, text):
        self.write({name: (self.root / name).read_text() + text})

    def replace(self, name, old, new):
        self.write({name: (self.root / name).read_text().replace(old, new)})

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "step")

    def branch(self, files=None):
        """Commits the base, and leaves it."""
        self.commit(files)
        self.git("switch", "--quiet", "--create", "change")

    def check(self, folder="", **options):
        return api.check(self.root / folder, Options(**{"base": "main", "regression": "skip"} | options))

    def read(self, folder="", **options):
        return self.check(folder, static_only=True, **options)


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "my repo")


@pytest.fixture
def running(few_samples, monkeypatch):
    """Short runs: the gate is about whose code runs, not how long."""
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 8)
