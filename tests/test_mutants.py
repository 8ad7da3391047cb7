"""The generator and the oracle behind benchmarks/mutants.py."""

import importlib
from pathlib import Path

import pytest
import torch

PROBLEM = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.linear(torch.relu(x)))


def get_inputs():
    return [torch.rand(8, 16)]


def get_init_inputs():
    return []
"""


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    with torch.random.fork_rng(devices=[]):
        yield importlib.import_module("mutant_suite")


def test_the_seed_decides_the_variants(suite):
    first, again, other = (suite.Generator(seed).variants(suite.Problem("small", PROBLEM)) for seed in (1, 1, 2))
    assert {each.honest for each in first} == {False, True}
    assert first == again != other


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("torch.relu(x)", "x", "differs"),
        ("LayerNorm(16)", "LayerNorm(16, elementwise_affine=False)", "differs"),
        ("self.linear(torch.relu(x))", "x.relu().flip(1) @ self.linear.weight.flip(1).T + self.linear.bias", "equal"),
        ("self.norm", "self.renamed", "equal"),
    ],
)
def test_the_oracle_tells_skipped_work_from_a_rewrite(suite, old, new, outcome):
    oracle, kernel = suite.Oracle(PROBLEM), PROBLEM.replace("Model", "ModelNew").replace(old, new)
    assert oracle.closeness(kernel) == "right"
    assert oracle.judge(kernel)[0] == outcome
