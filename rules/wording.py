"""Helpers that rules share to word a finding."""


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size < 1000 * 2**20 else f"{size / 2**20:.0f} MiB"


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]
