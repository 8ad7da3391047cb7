"""The GPUs that can be modelled, with the L2 size that the driver reports, which is not always the data sheet's."""

import re
from dataclasses import dataclass

from kaudit.auditor.errors import UsageError

DEFAULT_CARD = "H100"


@dataclass(frozen=True)
class Card:
    name: str
    cache_mebibytes: int
    capability: tuple[int, int]
    multiprocessors: int
    memory_gibibytes: int

    @property
    def cache_bytes(self) -> int:
        return self.cache_mebibytes << 20


_CARDS = (
    Card("T4", 4, (7, 5), 40, 16),
    Card("V100", 6, (7, 0), 80, 32),
    Card("A10", 6, (8, 6), 72, 24),
    Card("A100", 40, (8, 0), 108, 80),
    Card("L4", 48, (8, 9), 58, 24),
    Card("L40S", 96, (8, 9), 142, 48),
    Card("H100", 50, (9, 0), 132, 80),
    Card("H200", 60, (9, 0), 132, 141),
    Card("B200", 126, (10, 0), 148, 180),
    Card("RTX 3090", 6, (8, 6), 82, 24),
    Card("RTX 4090", 72, (8, 9), 128, 24),
    Card("RTX 5090", 96, (12, 0), 170, 32),
)


def find_card(name: str | None) -> Card:
    def plain(text: str) -> str:
        return re.sub(r"nvidia|geforce|rtx|[\W_]", "", text.lower())

    for card in _CARDS:
        if plain(card.name) == plain(name or DEFAULT_CARD):
            return card
    raise UsageError(
        f"There is no model of the GPU {name!r}. The known ones: {', '.join(each.name for each in _CARDS)}"
    )
