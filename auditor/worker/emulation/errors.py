"""What the model of a GPU cannot do."""

from typing import ClassVar


class NotModelled(Exception):
    """The code needs a real GPU. It is not at fault."""

    first: ClassVar["NotModelled | None"] = None
    """The first in this process. Audited code may have caught it, and gone on with a fallback."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        NotModelled.first = NotModelled.first or self
