"""A project's packages are found as an install would find them."""

import pytest

from kaudit.auditor.config.packages import PythonProject, read_project
from kaudit.auditor.source.files import SourceTree

NAMED = '[project]\nname = "fast-ops"\n'
DECLARATIONS = {
    "setuptools": {"pyproject.toml": NAMED + 'version = "1.2"\n[tool.setuptools]\npackage-dir = {"" = "lib"}'},
    "find": {"pyproject.toml": NAMED + '[tool.setuptools.packages.find]\nwhere = ["lib"]', "version.txt": "1.2"},
    "poetry": {"pyproject.toml": '[tool.poetry]\nname = "fast-ops"\nversion = "1.2"\npackages = [{from = "lib"}]'},
    "hatch": {
        "pyproject.toml": NAMED + '[tool.hatch.build.targets.wheel]\npackages = ["lib/fast_ops"]',
        "lib/fast_ops/__init__.py": '__version__ = "1.2"',
    },
    "setup.cfg": {"setup.cfg": "[metadata]\nname = fast-ops\nversion = 1.2\n[options]\npackage_dir = =lib"},
    "setup.py": {"setup.py": 'NAME = "fast-ops"\nsetup(name=NAME, version="1.2", package_dir={"": "lib"}, ext=make())'},
}


@pytest.mark.parametrize("files", DECLARATIONS.values(), ids=DECLARATIONS)
def test_declared_root_and_version_are_read(write_repo, files):
    repo = write_repo({"lib/fast_ops/__init__.py": "", **files})
    assert read_project(repo) == PythonProject("fast-ops", "1.2", ("lib",))
    assert SourceTree(repo).look_up("module", "", "fast_ops") == "lib/fast_ops/__init__.py"


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[project", "setup.cfg": "no section", "setup.py": "setup("},
        {"pyproject.toml": 'project = 3\n[tool.setuptools]\npackage-dir = {"" = ".."}\npackages = "x"'},
        {"setup.py": 'setup(name="a\\nVersion: 9", package_dir={"": "/usr"})'},
        {"setup.py": "", "src/__init__.py": ""},
        {"src/kernel.py": ""},
    ],
)
def test_what_is_malformed_or_outside_or_no_root_declares_nothing(write_repo, files):
    assert read_project(write_repo(files)) == PythonProject(None, None, ())


def test_audited_package_and_its_version_win_over_the_installed_ones(write_repo, run_folder):
    repo = write_repo(
        {
            "pyproject.toml": '[project]\nname = "iniconfig"\nversion = "99.1"',
            "src/iniconfig/ops.py": """
                from importlib.metadata import version
                assert version("IniConfig") == "99.1" and version("pytest")
                def f(x): return x * 3
                """,
            "reference.py": "import torch\ndef f(x): return x * 2\ndef get_inputs(): return [torch.randn(8)]",
            "kaudit.toml": 'reference = "reference.py:f"\ncandidate = "iniconfig.ops:f"',
        }
    )
    found = run_folder(repo).findings["wrong-output"]
    assert (found.path, found.line) == ("src/iniconfig/ops.py", 3)
