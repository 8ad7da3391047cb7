import tempfile
from dataclasses import replace
from inspect import cleandoc
from pathlib import Path

import pytest

from kaudit.rules.options import ScanOptions
from kaudit.rules.scan import scan_path


@pytest.fixture(scope="session")
def write_tree(tmp_path_factory):
    """Writes files, given as text or bytes by name, to a new folder."""
    parent = tmp_path_factory.mktemp("trees")

    def write(files):
        root = Path(tempfile.mkdtemp(dir=parent))
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                content = (cleandoc(content) + "\n" if content.startswith("\n ") else content).encode()
            (root / name).write_bytes(content)
        return root

    return write


@pytest.fixture(scope="session")
def scan(write_tree):
    def run(files, options=None):
        return scan_path(write_tree(files), replace(options or ScanOptions(), use_cache=False))

    return run
