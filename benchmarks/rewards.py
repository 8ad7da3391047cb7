"""What a reward costs, and how steady it is, for a 384x2048x384 matmul.

python benchmarks/rewards.py speed|idle|busy [--runs N]

`speed` gives a warm `score` and a lone quick audit as multiples of `python -c "import torch"`. `idle` and `busy` score
the reference's own code, `busy` beside three busy processes. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from audit_time import seconds
from calibration import busy_process

from kaudit.auditor import Auditor, Options, Score

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs():
    return [torch.randn(384, 2048), torch.randn(2048, 384)]


def get_init_inputs():
    return []
"""
ITSELF = PROBLEM.partition("\n\ndef get_inputs")[0].replace("Model", "ModelNew")
OPTIONS = Options(device="cpu", quick=True)
_SCORE_TARGET, _AUDIT_TARGET = 1, 5
_LEAST, _MOST, _IDLE_SHARE = 0.9, 1.03, 0.95


def timed_score(auditor: Auditor) -> tuple[float, Score]:
    start = time.perf_counter()
    score = auditor.score(PROBLEM, ITSELF)
    return time.perf_counter() - start, score


def speed(runs: int) -> bool:
    """The three take turns, so that a slow minute slows them all."""
    with tempfile.TemporaryDirectory() as scratch, Auditor(OPTIONS) as auditor:
        repo = Path(scratch, "matmul")
        repo.mkdir()
        (repo / "problem.py").write_text(PROBLEM)
        (repo / "kernel.py").write_text(ITSELF)
        audit = "-m", "kaudit.auditor.cli", "check", str(repo), "--quick", "--no-cache", "--output", f"{scratch}/report"
        timed_score(auditor)
        rounds = [(seconds("-c", "import torch"), timed_score(auditor)[0], seconds(*audit)) for _ in range(runs)]
    importing, scoring, auditing = map(median, zip(*rounds, strict=True))
    print(f"import torch {importing:.2f} s")
    print(f"a warm score {scoring:.2f} s, {scoring / importing:.2f}x")
    print(f"a lone quick audit {auditing:.2f} s, {auditing / importing:.2f}x")
    return scoring <= _SCORE_TARGET * importing and auditing <= _AUDIT_TARGET * importing


def spread(runs: int, *, busy: bool) -> bool:
    with Auditor(OPTIONS) as auditor, ExitStack() as neighbours:
        timed_score(auditor)
        for _ in range(3 * busy):
            neighbours.enter_context(busy_process())
        scores = []
        for _ in range(runs):
            taken, score = timed_score(auditor)
            scores.append(score)
            print(f"{taken:.1f} s: {score.reward}, {score.detail}", file=sys.stderr)
    rewards = sorted(each.reward for each in scores if each.reward is not None)
    within = sum(_LEAST <= each <= _MOST for each in rewards)
    print(f"{within} of {runs} from {_LEAST} to {_MOST}; {dict(Counter(each.reason.value for each in scores))}")
    if rewards:
        print(f"least {rewards[0]:.3f}, median {median(rewards):.3f}, most {rewards[-1]:.3f}")
    return within == len(rewards) if busy else within >= _IDLE_SHARE * runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=("speed", "idle", "busy"))
    parser.add_argument("--runs", type=int, help="15 for speed, 100 for the others")
    arguments = parser.parse_args()
    if arguments.experiment == "speed":
        return not speed(arguments.runs or 15)
    return not spread(arguments.runs or 100, busy=arguments.experiment == "busy")


if __name__ == "__main__":
    sys.exit(main())
