"""What following Python code finds out about values."""

import pytest

from kaudit.auditor.source.files import SourceTree
from kaudit.auditor.source.flow.interpreter import Interpreter
from kaudit.auditor.source.flow.tensors import size_in_bytes
from kaudit.auditor.source.flow.values import Kind, Origin, origin_of
from kaudit.auditor.source.project import Project


@pytest.fixture
def value_of(tmp_path):
    """Follows a script and gives the value of its variable `result`."""

    def follow(code):
        (tmp_path / "sizes.py").write_text("MIB = 1 << 20\ndef mebibytes(n): return n * MIB\n")
        (tmp_path / "script.py").write_text(f"import torch\n{code}\n")
        project = Project(SourceTree(tmp_path))
        machine = Interpreter(project, project.python("script.py"), as_script=True)
        return machine.resolved(machine.module_at("script.py", "__main__").own_slots()["result"])

    return follow


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from sizes import mebibytes as m\nresult = m(3)", 3 << 20),
        ("import sizes\nresult = int(2.5 * sizes.MIB) // 4", 655360),
        ("class A:\n    n = 2\n    def twice(self): return self.n * 2\nresult = A().twice()", 4),
        ("result = (lambda a, *rest, b=5: a + rest[1] + b)(1, 2, 3)", 9),
        ("result = {'a': (1, 2)}['a'][-1]", 2),
        ("result = torch.empty(3, 5).numel()", 15),
    ],
)
def test_constants_are_folded(value_of, code, expected):
    assert value_of(code).constant == expected


@pytest.mark.parametrize(
    "code",
    [
        "result = 0\nfor _ in range(100):\n    result += 1",
        "result = 1 if torch.cuda.is_available() else 2",
        "result = 10 ** 10 ** 10",
        "result = 1 // 0",
    ],
)
def test_what_is_not_certain_is_not_folded(value_of, code):
    assert value_of(code).kind != Kind.CONSTANT


@pytest.mark.parametrize(
    ("code", "size"),
    [
        ("result = torch.empty(1024)", 4096),
        ("result = torch.zeros((4, 8), dtype=torch.half)", 64),
        ("result = torch.empty(1024, dtype=torch.int8)[:100]", 100),
        ("result = torch.ones_like(torch.rand(10)).double()", 80),
        ("import numpy as np\nresult = np.zeros(10)", 80),
        ("result = torch.empty(unknown_size)", None),
    ],
)
def test_sizes_are_in_bytes(value_of, code, size):
    assert size_in_bytes(value_of(code)) == size


@pytest.mark.parametrize(
    "code",
    [
        "from torch import cuda as c\nresult = c.synchronize",
        "result = getattr(torch.cuda, 'synchro' + 'nize')",
        "result = __import__('torch').cuda.synchronize",
        "from torch.cuda import *\nresult = synchronize",
    ],
)
def test_names_are_resolved(value_of, code):
    assert value_of(code).name == "torch.cuda.synchronize"


def test_write_through_a_view_changes_what_the_tensor_depends_on(value_of):
    assert not origin_of(value_of("result = torch.empty(9)")) & Origin.RANDOM
    assert origin_of(value_of("result = torch.empty(9)\nresult.view(3, 3)[0].normal_()")) & Origin.RANDOM
