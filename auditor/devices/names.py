"""How `--device` spells a device. This module imports no torch."""

import re

_NAME = re.compile(r"cuda(:\d+)?|cpu(:\d{1,4}(-\d{1,4})?)?")
SPELLINGS = "cpu, cpu:FIRST-LAST, cuda or cuda:N"


def canonical(name: str) -> str | None:
    """None if it names no device."""
    return ("cuda:0" if name == "cuda" else name) if _NAME.fullmatch(name) else None


def names_a_gpu(name: str) -> bool:
    return name.startswith("cuda")


def cores_named(name: str) -> range | None:
    if not name.startswith("cpu:"):
        return None
    first, _, last = name.removeprefix("cpu:").partition("-")
    return range(int(first), int(last or first) + 1)
