"""What one block of threads may use, from the CUDA programming guide's table of compute capabilities."""

from kaudit.auditor.config.cards import Card

REGISTERS_PER_BLOCK = 65536
REGISTERS_PER_THREAD = 255
THREADS_PER_BLOCK = 1024
_SHARED_KIBIBYTES = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (12, 0): 99}
_MOST_SHARED_KIBIBYTES = 227


def shared_bytes(card: Card) -> int:
    """With the kernel opted in to more than 48 KiB."""
    return _SHARED_KIBIBYTES.get(card.capability, _MOST_SHARED_KIBIBYTES) << 10


def architecture(card: Card) -> int:
    return card.capability[0] * 10 + card.capability[1]
