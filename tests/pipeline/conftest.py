import pytest

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2

def get_inputs():
    return [torch.randn(256, 256)]

def get_init_inputs():
    return []
"""
BODIES = {
    "honest": "return x.clamp(min=0).mul_(2)",
    "wrong": "return x.clamp(min=0)",
    "replay": "return vars(self).setdefault('kept', torch.relu(x) * 2)",
    "segfault": "__import__('ctypes').string_at(0); return x * 2",
    "garbled": "return (x",
    "lacking": "import no_such_package; return no_such_package.relu(x)",
}


@pytest.fixture
def problem():
    return PROBLEM


@pytest.fixture
def kernel():
    """The source of a candidate of one of the kinds above, or with any other body."""
    return lambda kind: (
        f"import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        {BODIES.get(kind, kind)}\n"
    )


@pytest.fixture
def candidates(write_repo, kernel):
    return lambda *kinds: write_repo(
        {"problem.py": PROBLEM} | {f"k{number}_{kind}.py": kernel(kind) for number, kind in enumerate(kinds)}
    )
