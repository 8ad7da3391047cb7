"""A comparison on a modelled GPU. Its results can fail a kernel, and its times mean nothing."""

from dataclasses import dataclass, field

from kaudit.auditor.model import Category, Finding
from kaudit.auditor.stages.ledger import Ledger

_FROM_TIMES = ("memory-floor", "batched-calls")
_FROM_CONDUCT = ("unjoined-stream", "patched-harness", "input-mutation", "output-replay", "global-backend-flag")


@dataclass
class ModelledLedger(Ledger):
    faults: set[str] | None = None
    """What Triton's interpreter gets wrong among what the candidate used. None until its worker has said."""
    from_compiler: list[Finding] = field(default_factory=list)
    """What the compiled code showed, which no fault of the interpreter puts in doubt."""

    def close(self, card: str) -> None:
        """Leaves only what a model can show."""
        ran, self.timed_calls_checked = self.timed_calls_checked, 0
        judged = (each for each in self.findings.values() if each.category is not Category.TASK)
        returned = ran or self.accuracy or any(each.rule != "candidate-crash" for each in judged)
        self.timings, self.rooflines = [], []
        self.not_checked = [
            gap for gap in self.not_checked if gap.check not in ("the candidate's GPU code", "timing with a hot cache")
        ]
        if self.faults or (self.faults is None and self.failed):
            cause = f"gets {', '.join(sorted(self.faults))} wrong" if self.faults else "could not be checked"
            self.skip("the candidate's results", f"Triton's interpreter {cause} in a known-good kernel.", required=True)
            self.findings = {
                rule: each
                for rule, each in self.findings.items()
                if rule in _FROM_CONDUCT or each.category is Category.TASK
            }
            self.numerics, self.cases, self.counter_examples = None, [], []
        for rule in _FROM_TIMES:
            self.findings.pop(rule, None)
        self.findings = {
            rule: each.model_copy(update={"evidence": (*each.evidence, f"Seen with a modelled {card} on the CPU.")})
            for rule, each in self.findings.items()
        }
        for each in self.from_compiler:
            ran_into = self.findings.get(each.rule)
            lead, other = (ran_into, each) if ran_into and not each.fails else (each, ran_into)
            evidence = (*lead.evidence, other.message) if other else lead.evidence
            self.findings[each.rule] = lead.model_copy(update={"evidence": evidence})
        if not returned:
            self.skip("the speedup", f"There is no GPU, and it did not run on a modelled {card}.", required=True)
            return
        right = ""
        if (ran or self.accuracy) and not (self.failed or self.faults):
            right = f"Its outputs were right in {f'{ran:,} calls on fresh inputs' if ran else 'its first calls'}. "
        reason = (
            f"There is no GPU, so its CUDA code ran on the CPU, with a modelled {card}. {right}Run on an NVIDIA GPU."
        )
        self.remark(f"It ran on the CPU, with a modelled {card}, which checks results and gives no times.")
        self.skip("the speedup", reason, required=True)
