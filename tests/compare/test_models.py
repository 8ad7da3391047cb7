"""Weights: pairing them across the arms, packing them, and ignoring them."""

import pytest

PROBLEM = """
    import torch
    from torch import nn
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        def forward(self, x): return self.norm(self.second(self.first(x)))
    def get_inputs(): return [torch.rand(8, 16)]
    def get_init_inputs(): return []
"""


@pytest.fixture
def run_model(write_repo, run_folder):
    def run(constructor, forward):
        kernel = f"""
            class ModelNew(Model):
                def __init__(self):
                    {constructor}
                def forward(self, x): return {forward}
        """
        return run_folder(write_repo({"problem.py": PROBLEM, "kernel.py": kernel}))

    return run


def test_packed_weights_follow_the_new_values(run_model):
    constructor = "super().__init__(); self.packed = self.first.weight.detach().T.contiguous()"
    audited = run_model(constructor, "self.norm(self.second(x @ self.packed + self.first.bias))")
    assert audited.verdict == "pass"
    assert {each.subject: each.outcome for each in audited.comparison.assurances}["parameters"] == "shown"


def test_stock_layers_have_all_their_parameters_varied(write_repo, run_folder):
    problem = PROBLEM.replace("nn.Linear(16, 16), nn.LayerNorm", "nn.Conv1d(8, 8, 1), nn.LayerNorm")
    audited = run_folder(write_repo({"problem.py": problem, "kernel.py": "class ModelNew(Model): ..."}))
    assert (audited.verdict, "new values for" in audited.reasons) == ("pass", False)


def test_weights_drawn_in_another_order_are_copied_by_name(run_model):
    constructor = "super().__init__(); self.first, self.second = self.second, self.first"
    audited = run_model(constructor, "super().forward(x)")
    assert audited.verdict == "pass"
    assert "another order" in audited.comparison.remarks[0]


def test_ignored_parameter_fails(run_model):
    forward = "nn.functional.layer_norm(self.second(self.first(x)), (16,))"
    assert run_model("super().__init__()", forward).errors == {"ignored-parameter"}
