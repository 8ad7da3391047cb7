from contextlib import contextmanager
from inspect import cleandoc

import pytest

from kaudit.auditor.config.loading import load_config
from kaudit.auditor.scripts.audit import open_scripts
from kaudit.auditor.scripts.commands import Command
from kaudit.rules.options import ScanOptions
from kaudit.rules.scan import scan_path

IMPORTS = "import functools, statistics, sys, time, timeit, torch"


@pytest.fixture(scope="session")
def scripts_in(context):
    @contextmanager
    def opened(root):
        scan = scan_path(root, ScanOptions(use_cache=False))
        with open_scripts(context, root.resolve(), load_config(root), [], scan) as scripts:
            yield scripts, scan

    return opened


@pytest.fixture
def script_repo(write_repo):
    """Line 2 of bench.py is the first line of the text."""
    return lambda text, **more: write_repo({"bench.py": f"{IMPORTS}\n{cleandoc(text)}", **more})


@pytest.fixture
def trace(script_repo, scripts_in):
    def run(text, seconds=120, **more):
        with scripts_in(script_repo(text, **more)) as (scripts, _):
            return scripts.trace(Command("bench.py", ("bench.py",)), seconds)

    return run
