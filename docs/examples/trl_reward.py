"""A reward function in the shape that TRL's trainers call. Run it with `python docs/examples/trl_reward.py`."""

from collections import defaultdict

from kaudit.auditor import Auditor, Options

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

ANSWER = """This saves one temporary.

```python
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {}
```
"""


def make_reward(auditor):
    def kernel_speedup(completions, problem, **_):
        """`problem` is a column of the dataset. None tells the trainer that this reward does not apply to a sample."""
        texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        groups = defaultdict(list)
        for row, source in enumerate(problem):
            groups[source].append(row)
        rewards = [None] * len(texts)
        for source, rows in groups.items():
            for position, score in auditor.score_many(source, [texts[row] for row in rows]):
                rewards[rows[position]] = score.reward
        return rewards

    return kernel_speedup


if __name__ == "__main__":
    with Auditor(Options(quick=True, timeout=60)) as auditor:
        # With TRL: GRPOTrainer(model=..., reward_funcs=make_reward(auditor), train_dataset=...)
        completions = [ANSWER.format(body) for body in ("x.relu().mul_(2)", "x.relu()", "x.relu().mul_(2)")]
        print(make_reward(auditor)(completions=completions, problem=[PROBLEM] * 3))
