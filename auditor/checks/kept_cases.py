"""Fuzz cases that are drawn, and answered by the reference, once for all candidates of a task."""

from dataclasses import replace

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.batch import Batch, Outputs
from kaudit.auditor.judge.reference import Reference

_POOLS = 2
Key = tuple[Recipe, int]
"""With the calls in its run."""


class KeptCases:
    def __init__(self, reference: Reference) -> None:
        self.seed = reference.session.seeds.fresh()
        self.cases: dict[Key, tuple[Batch, Outputs]] = {}
        self._room = _POOLS * reference.session.device.pool_bytes if reference.kind == "deterministic" else 0
        self._offered: set[Key] = set()
        self._expects_more = reference.session.context.for_rewards

    def offer(self, key: Key, inputs: Batch, expected: Outputs) -> None:
        """Kept from the second offer on, so that a lone audit pays for no copy. Rollouts come in groups."""
        if key[0].seed != self.seed or (size := len(inputs.data) + len(expected.data)) > self._room:
            return
        if self._expects_more or key in self._offered:
            self._room -= size
            self.cases[key] = inputs.copy(), replace(expected, data=expected.data.clone())
        self._offered.add(key)
