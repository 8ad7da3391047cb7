"""Names the tests in which a library may compare its Triton kernels with torch. Executes nothing."""

import ast
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

from kaudit.auditor.tasks.files import parse_module, read_module, repo_files

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_TEST_CODE = re.compile(rf"(.*/)?({_TEST_FILE.pattern}|conftest\.py|(unit_?)?tests?/.*)")
_COMPARES = re.compile(rb"close|equal|diff|abs\b|compare|check|==", re.IGNORECASE)
_KERNEL = re.compile(rb"@\s*(\w+\.)*jit\b|\btriton\.jit\b")


@lru_cache(4096)
def is_test_code(path: str) -> bool:
    return bool(_TEST_CODE.fullmatch(path))


def file_of(test: str) -> str:
    return test.partition("::")[0]


def subject_of(test: str) -> str:
    """`rms_norm` for any test in `tests/test_rms_norm.py`."""
    stem = PurePosixPath(file_of(test)).stem
    return stem.removeprefix("test_").removesuffix("_test")


def triton_files(root: Path, skip: Collection[Path] = ()) -> list[str]:
    sources = ((file, read_module(file)) for file in repo_files(root, skip) if file.suffix == ".py")
    return [file.relative_to(root).as_posix() for file, text in sources if b"triton" in text and _KERNEL.search(text)]


def all_tests(root: Path, skip: Collection[Path] = ()) -> Iterator[str]:
    for file in repo_files(root, skip):
        if _TEST_FILE.fullmatch(file.name) and _COMPARES.search(read_module(file)):
            path = file.relative_to(root).as_posix()
            yield from dict.fromkeys(f"{path}::{name}" for name in _tests_in(parse_module(file).body))


def _tests_in(body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            # Those that take pytest-benchmark's fixture are run as scripts.
            if all(argument.arg != "benchmark" for argument in node.args.args):
                yield node.name
        elif isinstance(node, ast.ClassDef) and (node.name.startswith("Test") or node.bases):
            yield from (f"{node.name}::{name}" for name in _tests_in(node.body))
