"""The difference between two contents of a file, in the forms that git and SARIF take."""

import base64
import difflib
import hashlib
import io
import re
import tokenize
import zlib
from collections.abc import Iterator

from kaudit.auditor.model import Replacement

_BINARY_LINE = 52
_LENGTHS = b"-ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def _name(prefix: str, path: str) -> bytes:
    name = f"{prefix}/{path}".encode(errors="surrogateescape")
    escaped = re.sub(rb"[^\w./+-]", lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name else b'"%s"' % escaped


def unified(path: str, before: bytes, after: bytes) -> bytes:
    """In the file's own encoding and line endings, since git compares bytes."""
    old, new = _name("a", path), _name("b", path)
    removed, added = (io.BytesIO(content).readlines() for content in (before, after))
    lines = difflib.diff_bytes(difflib.unified_diff, removed, added, old, new)
    ended = (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
    return b"diff --git %s %s\n" % (old, new) + b"".join(ended)


def binary(path: str, before: bytes, after: bytes) -> bytes:
    """The same change in git's encoding for binary files, in which none of the file's text shows."""
    blobs = (hashlib.sha1(b"blob %d\0" % len(each) + each, usedforsecurity=False) for each in (before, after))
    packed = zlib.compress(after)
    chunks = (packed[start : start + _BINARY_LINE] for start in range(0, len(packed), _BINARY_LINE))
    lines = [
        b"diff --git %s %s" % (_name("a", path), _name("b", path)),
        b"index " + "..".join(blob.hexdigest() for blob in blobs).encode(),
        b"GIT binary patch\nliteral %d" % len(after),
        *(_LENGTHS[len(chunk) : len(chunk) + 1] + base64.b85encode(chunk, pad=True) for chunk in chunks),
    ]
    return b"\n".join(lines) + b"\n\n"


def _changes(old: list[bytes], new: list[bytes]) -> list[tuple[str, int, int, int, int]]:
    return list(difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes())


def replacements(path: str, before: bytes, after: bytes) -> Iterator[Replacement]:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(after).readline)
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for kind, start, stop, first, last in _changes(old, new):
        if kind != "equal":
            text = b"".join(new[first:last]).decode(encoding)
            yield Replacement(path=path, line=start + 1, deleted_lines=stop - start, text=text)


def line_after(before: bytes, after: bytes, line: int) -> int:
    """Where a line is after an edit, which may have changed, indented or moved it."""
    old, new = ([each.strip() for each in content.splitlines()] for content in (before, after))
    changes = _changes(old, new)
    added = [index for kind, _, _, first, last in changes if kind != "equal" for index in range(first, last)]
    for kind, start, stop, first, _ in changes:
        if start < line <= stop:
            if kind == "equal":
                return first + line - start
            close = difflib.get_close_matches(old[line - 1], [new[index] for index in added], n=1, cutoff=0.5)
            same = [index for index in added if new[index] in close]
            return 1 + min(same, key=lambda index: abs(index - first - (line - 1 - start)), default=first)
    return line
