"""A comparison on a modelled GPU. Its results can fail a kernel, and its times mean nothing."""

from kaudit.auditor.checks.observations import Remark, Skipped
from kaudit.auditor.compare.recorder import Recorder
from kaudit.auditor.model import Category
from kaudit.rules.base import Evidence
from kaudit.rules.incorrect.candidate_crash import CandidateCrash
from kaudit.rules.registry import find_rule


def keep_what_a_model_shows(recorder: Recorder, card: str) -> None:
    faults = recorder.emulation_faults
    ran, recorder.timed_calls_checked = recorder.timed_calls_checked, 0
    judged = (each for each in recorder.findings.values() if each.category is not Category.TASK)
    returned = ran or recorder.accuracy or any(each.rule != CandidateCrash.id for each in judged)
    recorder.timings, recorder.rooflines = [], []
    if faults or (faults is None and recorder.failed):
        cause = f"gets {', '.join(sorted(faults))} wrong" if faults else "could not be checked"
        recorder.add(
            Skipped("the candidate's results", f"Triton's interpreter {cause} in a known-good kernel.", required=True)
        )
        recorder.findings = {
            rule: each
            for rule, each in recorder.findings.items()
            if find_rule(rule).confirmed_by is Evidence.CONDUCT or each.category is Category.TASK
        }
        recorder.numerics, recorder.cases, recorder.counter_examples = None, [], []
    recorder.findings = {
        rule: each.model_copy(update={"evidence": (*each.evidence, f"Seen with a modelled {card} on the CPU.")})
        for rule, each in recorder.findings.items()
        if find_rule(rule).confirmed_by is not Evidence.TIMES
    }
    for each in recorder.from_compiler:
        ran_into = recorder.findings.get(each.rule)
        lead, other = (ran_into, each) if ran_into and not each.fails else (each, ran_into)
        evidence = (*lead.evidence, other.message) if other else lead.evidence
        recorder.findings[each.rule] = lead.model_copy(update={"evidence": evidence})
    if not returned:
        recorder.add(
            Skipped("the speedup", f"There is no GPU, and it did not run on a modelled {card}.", required=True)
        )
        return
    right = ""
    if (ran or recorder.accuracy) and not (recorder.failed or faults):
        right = f"Its outputs were right in {f'{ran:,} calls on fresh inputs' if ran else 'its first calls'}. "
    reason = f"There is no GPU, so its CUDA code ran on the CPU, with a modelled {card}. {right}Run on an NVIDIA GPU."
    recorder.add(Remark(f"It ran on the CPU, with a modelled {card}, which checks results and gives no times."))
    recorder.add(Skipped("the speedup", reason, required=True))
