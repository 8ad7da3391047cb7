import ast
from inspect import cleandoc

import pytest

from kaudit.auditor.source.outline import Outline

KERNEL = cleandoc("""
    LIMIT = 1 << 12
    def on_gpu(x): return x  # another device
    def large(x): return x  # code
    def unrelated(x): return x
    def f(x):
        if x.is_cuda:  # ran
            return on_gpu(x)  # another device
        if x.dim() != 2:  # ran
            said = "two axes"  # error path
            raise ValueError(said)  # error path
        if len(x) >= LIMIT:  # ran
            return large(x)  # code
        return x  # ran
""")
MARKS = {number: line.partition("# ")[2] for number, line in enumerate(KERNEL.splitlines(), 1) if "#" in line}


def outline(source):
    return Outline({"k.py": ast.parse(source)}, "f")


def test_code_that_never_ran_has_its_kind():
    unrun = outline(KERNEL).unrun({"k.py": [line for line in MARKS if MARKS[line] == "ran"]}, sees_device_code=True)
    kinds = {line: each.kind for each in unrun for line in range(each.first, each.last + 1)}
    assert kinds == {line: mark for line, mark in MARKS.items() if mark != "ran"}


def test_thresholds_are_worked_out():
    assert outline(KERNEL).thresholds() == [4096]


@pytest.mark.parametrize(
    ("body", "keeps"),
    [
        ("return x.relu()", False),
        ("y = x.clone(); y[0] = 1; return y", False),
        ("KEPT[0] = x", True),
        ("KEPT.append(x)", True),
    ],
)
def test_state_is_seen(body, keeps):
    assert outline(f"def f(x): {body}").keeps_state == keeps
