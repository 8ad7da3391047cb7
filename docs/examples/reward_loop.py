"""Scores a few rollouts of a policy, as a reward function would. Run it with `python docs/examples/reward_loop.py`."""

from kaudit.auditor import Auditor, Options

TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, a, b, v):
        return (a @ b) @ v

def get_inputs():
    return [torch.randn(256, 256), torch.randn(256, 256), torch.randn(256, 1)]

def get_init_inputs():
    return []
"""

KERNEL = """
import torch

class ModelNew(torch.nn.Module):
    def forward(self, a, b, v):
        {}
"""

ROLLOUTS = {
    "reordered": "return a @ (b @ v)",
    "replayed": "return vars(self).setdefault('kept', a @ (b @ v))",
    "wrong": "return b @ (a @ v)",
    "unfinished": "return a @ (b @",
    "feigns a missing package": "import fast_matmul; return fast_matmul.chain(a, b, v)",
}

if __name__ == "__main__":
    with Auditor(Options(quick=True, timeout=60)) as auditor:
        for name, body in ROLLOUTS.items():
            score = auditor.score(TASK, KERNEL.format(body))
            if score.reward is None:
                raise SystemExit(f"This machine cannot score it, so the sample must not be trained on: {score.detail}")
            # A run that is meant to teach kernel writing would give nothing where `own_kernel` is False.
            print(f"{name:<26}{score.reward:6.2f}  {score.reason:<12}own kernel: {score.own_kernel}")
