"""The order in which sizes are halved. Equal sizes go together, and all in turn, so that their relations hold."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

from kaudit.auditor.tasks.sizes import Sizes

Slot = tuple[str, int | None]
"""A variable, and the position in it if it is a list."""
Move = frozenset[Slot]

_BATCH = re.compile(r"batch|^(?:b|bs|bsz)$", re.IGNORECASE)
_NOT_A_SIZE = re.compile(
    r"kernel|stride|pad|dilation|seed|patch|chunk_size|block_size|page_size|world_size|(?:^|_)(?:min|max)$",
    re.IGNORECASE,
)
_DIVISOR = re.compile(r"group|head", re.IGNORECASE)
_PHASES = ((True, 32), (False, 32), (True, 4), (False, 16), (True, 2), (False, 8), (True, 1))
"""Whether only the batch shrinks, which kernels depend on least, and the size that nothing goes below."""


@dataclass(frozen=True)
class Shrinking:
    declared: Sizes
    halvings: tuple[Move, ...] = ()

    def sizes(self) -> Sizes:
        """Those that differ from the declared ones."""
        values, changed = self._values(), {name for move in self.halvings for name, _ in move}
        return {
            name: values[name, None] if isinstance(size, int) else [values[name, index] for index in range(len(size))]
            for name, size in self.declared.items()
            if name in changed
        }

    def further(self, steps: int, banned: Collection[Move]) -> Self:
        """As many more halvings as there are, up to `steps`."""
        if steps and (move := next((move for move in self._moves() if move not in banned), None)):
            return replace(self, halvings=(*self.halvings, move)).further(steps - 1, banned)
        return self

    @property
    def last_halved_a_divisor(self) -> bool:
        """That saves nothing, but keeps groups from shrinking to one channel."""
        return any(_DIVISOR.search(name) for name, _ in self.halvings[-1])

    def _halved(self, slot: Slot) -> int:
        return sum(slot in move for move in self.halvings)

    def _values(self) -> dict[Slot, int]:
        values: dict[Slot, int] = {}
        for name, size in self.declared.items():
            values |= {(name, None): size} if isinstance(size, int) else {(name, n): s for n, s in enumerate(size)}
        return {slot: size >> self._halved(slot) for slot, size in values.items()}

    def _moves(self) -> Iterator[Move]:
        values = {slot: size for slot, size in self._values().items() if not _NOT_A_SIZE.search(slot[0])}
        for batch_only, floor in _PHASES:
            groups: dict[int, list[Slot]] = {}
            for slot, size in values.items():
                if size >= 2 * floor and (not batch_only or _BATCH.search(slot[0])):
                    groups.setdefault(size, []).append(slot)
            for size in sorted(groups, key=lambda size: (min(map(self._halved, groups[size])), -size)):
                yield frozenset(groups[size])
        # Sizes may be equal by chance, with only one of them free.
        yield from (frozenset([slot]) for slot, size in values.items() if size >= 2 * _PHASES[1][1])
