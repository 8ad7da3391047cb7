"""Repairs many findings, one after the other, each in the text that the earlier ones left."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kaudit.auditor.model import Finding, Location
from kaudit.auditor.repair.diffs import line_after
from kaudit.auditor.repair.draft import Draft
from kaudit.auditor.repair.repairer import Repair, Repairer

Placed = TypeVar("Placed", Finding, Location)


@dataclass
class Plan:
    draft: Draft
    repairs: list[Repair] = field(default_factory=list)
    also_cured: list[Finding] = field(default_factory=list)
    """By the repair of another finding."""

    def as_edited(self, finding: Finding) -> Finding:
        """With the lines that it has after the repairs."""
        return self._moved(finding).model_copy(update={"related": tuple(map(self._moved, finding.related))})

    def _moved(self, place: Placed) -> Placed:
        line = place.line
        for repair in (each for each in self.repairs if each.path == place.path):
            line = line_after(repair.before, repair.after, line)
        return place.model_copy(update={"line": line})


def plan_repairs(repairer: Repairer, draft: Draft, findings: Sequence[Finding], *, unsafe: bool) -> Plan:
    """Of what only a trace shows, one finding is taken for a file. The next trace tells whether the rest remain."""
    plan = Plan(draft)
    repairer.use(draft)
    was_read = {finding: repairer.is_read(finding) for finding in findings}
    pending = sorted(findings, key=lambda finding: not was_read[finding])
    while True:  # One repair can make another possible.
        left, made = [], len(plan.repairs)
        for finding in pending:
            current = plan.as_edited(finding)
            is_touched = any(each.path in finding.paths for each in plan.repairs)
            if was_read[finding] and not repairer.is_read(current):
                plan.also_cured.append(finding)
            elif (was_read[finding] or not is_touched) and (repair := repairer.propose(current, unsafe=unsafe)):
                plan.repairs.append(replace(repair, finding=finding))
                plan.draft = plan.draft.with_file(repair.path, repair.after)
                repairer.use(plan.draft)
            else:
                left.append(finding)
        if len(plan.repairs) == made:
            return plan
        pending = left
