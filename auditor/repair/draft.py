"""The audited tree with edits that exist only in memory."""

from collections.abc import Mapping
from pathlib import Path

from kaudit.auditor.files.folders import is_visible_in
from kaudit.auditor.source.files import SourceTree, UnreadableError


class Draft(SourceTree):
    def __init__(self, root: Path, edited: Mapping[str, bytes] | None = None) -> None:
        super().__init__(root)
        self.edited = dict(edited or {})
        self._as_read: dict[str, bytes] = {}
        """A file is read once, so that an edit and the text that it was made for belong together."""

    def read_bytes(self, path: str) -> bytes:
        if path not in self._as_read:
            self._as_read[path] = super().read_bytes(path)
        return self.edited.get(path, self._as_read[path])

    def with_file(self, path: str, content: bytes) -> "Draft":
        draft = Draft(self.root, self.edited | {path: content})
        draft._as_read = self._as_read
        return draft

    def editable(self, path: str) -> bytes | None:
        """The content of a plain Python file of the tree. A trace can name any path, and a link can lead anywhere."""
        file = self.root / path
        try:
            is_own = (
                path.endswith(".py") and file.resolve() == file and is_visible_in(file, self.root) and file.is_file()
            )
            return self.read_bytes(path) if is_own else None
        except (UnreadableError, OSError, ValueError, RuntimeError):
            return None
