"""Which of a model's parameters get new values. They are paired by size and initial values, so names do not matter."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass

from kaudit.auditor.ipc.messages import HeldTensor
from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.reference import Reference, outputs_of

_WEIGHTS = ("parameter", "statistic")


@dataclass(frozen=True)
class Pairing:
    varied: set[str]
    """The fingerprints of those that the kernel must follow."""
    doubled: set[str]
    """It has more of these than the reference, so one may serve another purpose."""
    dropped: list[str]
    """The names of the varied ones that it has in no form."""
    unpaired: list[str]
    """The names of those that it may hold in a form that cannot be told."""


def pair_parameters(reference: Reference, candidate: Arm) -> Pairing:
    theirs = [each for each in reference.arm.held if each.role in _WEIGHTS]
    ours = Counter(each.fingerprint for each in candidate.held if each.role in _WEIGHTS)
    wanted, known = Counter(each.fingerprint for each in theirs), {each.fingerprint for each in candidate.held}
    doubled = {mark for mark, count in wanted.items() if ours[mark] > count}
    paired, missing = wanted.keys() & known, [each for each in theirs if each.fingerprint not in known]
    names = [each.name for each in missing]
    if missing and _may_hold(reference, candidate, paired, missing):
        return Pairing(paired - doubled, doubled, [], names)
    return Pairing(wanted.keys() - doubled, doubled, names, [])


def _may_hold(reference: Reference, candidate: Arm, paired: set[str], missing: list[HeldTensor]) -> bool:
    """Whether the candidate has tensors of its own that could stand for the missing ones, and uses them."""
    shared = {each.fingerprint for each in reference.arm.held}
    fewest = min(each.elements for each in missing)
    own = {each.fingerprint for each in candidate.held if each.role != "read" and each.elements >= fewest} - shared
    if own and paired:  # What follows the paired ones was packed from them.
        with reference.rebuilt(varied=paired) as changed, closing(changed.start_candidate()) as arm:
            own &= {each.fingerprint for each in arm.held}
    if not own:
        return False
    with reference.rebuilt(varied=own) as changed, closing(changed.start_candidate()) as arm:
        return reference.margin.default().check(outputs_of(arm, reference.declared), reference.expected) is not None
