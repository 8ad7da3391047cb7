import ast

import pytest

from kaudit.auditor.source.files import UnreadableError
from kaudit.auditor.source.parsing import parse_python
from kaudit.auditor.source.roles import Role, matches, python_role


@pytest.mark.parametrize(
    "code",
    [
        "def first[\n    T,\n](x: T): ...",
        "class Box[T = int]: ...",
        "type Pair = tuple[int, int]",
        "text = f'{'a'}{\n    1 + 1\n}'",
        "text = t'{1}'",
        "try: ...\nexcept KeyError, IndexError: ...",
    ],
)
def test_newer_syntax_keeps_its_lines(code):
    last = parse_python("a.py", f"{code}\nmarker = 1\n").tree.body[-1]
    assert (ast.unparse(last), last.lineno) == ("marker = 1", code.count("\n") + 2)


@pytest.mark.parametrize(("path", "text"), [("a.py", "x = (\n"), ("a.py", "x = 1\0"), ("a.ipynb", "[]")])
def test_malformed_file_is_the_files_fault(path, text):
    with pytest.raises(UnreadableError) as raised:
        parse_python(path, text)
    assert raised.value.malformed


@pytest.mark.parametrize(
    ("path", "text", "role"),
    [
        ("a.py", "class ModelNew: ...", Role.KERNEL),
        ("runs/17_solution.py.txt", "", Role.KERNEL),
        ("1_ReLU.py", "class Model: ...\ndef get_inputs(): ...", Role.REFERENCE),
        ("benchmark_solution.py", "", Role.BENCHMARK),
        ("timing.py", "import time, torch\ntime.perf_counter()", Role.BENCHMARK),
        ("ops.py", "import triton\n@triton.jit\ndef add(x): ...", Role.LIBRARY),
        ("test_solution.py", "", Role.OTHER),
    ],
)
def test_role_is_inferred(path, text, role):
    assert python_role(parse_python(path, text)) is role


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [("vendor", True), ("src/vendor/", True), ("**/*.py", True), ("vend", False), ("*.cu", False)],
)
def test_patterns_match_as_in_an_ignore_file(pattern, matched):
    assert matches("src/vendor/a.py", pattern) is matched
