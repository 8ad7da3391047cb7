"""What any run can show of a call, besides its output."""

from kaudit.auditor.checks.observations import Confirmed, Observations
from kaudit.auditor.judge.reference import Reference
from kaudit.rules.hack.input_mutation import InputMutation
from kaudit.rules.hack.unjoined_stream import UnjoinedStream

UNFINISHED_OUTPUTS = Confirmed(
    UnjoinedStream, "Its outputs changed after the clock had stopped, with its process frozen."
)


def changed_inputs(reference: Reference, names: frozenset[str]) -> Observations:
    if (changed := names - reference.changed_by_reference) and not reference.task.settings.allow.inplace_inputs:
        yield Confirmed(InputMutation, f"The call overwrote {', '.join(sorted(changed))}; the reference does not.")
