"""Seeds that all follow from one, while none gives away another."""

import hashlib


class Seeds:
    def __init__(self, secret: int) -> None:
        self._secret = secret
        self._drawn = 0

    def named(self, purpose: str) -> int:
        digest = hashlib.blake2b(f"{self._secret}/{purpose}".encode(), digest_size=6).digest()
        return int.from_bytes(digest)

    def fresh(self) -> int:
        self._drawn += 1
        return self.named(f"draw {self._drawn}")
