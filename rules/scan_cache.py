"""Keeps the reports of a scan, as JSON, for the next scan of the same target."""

import hashlib
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from kaudit.auditor import source
from kaudit.auditor.files.cache import cache_folder
from kaudit.rules.file_report import FileReport
from kaudit.rules.options import ScanOptions

_STORED = TypeAdapter(tuple[str, dict[str, FileReport]])


@cache
def analyser_digest() -> str:
    """Any change to the rules or the facts makes old reports void."""
    digest = hashlib.sha256(sys.version.encode())
    for folder in (Path(__file__).parent, Path(source.__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


class ScanCache:
    """One file for a target and its options, so that edits do not grow it. A damaged or unwritable one is ignored."""

    def __init__(self, target: Path, options: ScanOptions) -> None:
        name = hashlib.sha256(f"{target!a}{options!a}".encode()).hexdigest()[:32]
        self._file = cache_folder() / "static" / f"{name}.json"
        self._stamp = analyser_digest()

    def load(self) -> dict[str, FileReport]:
        try:
            stamp, reports = _STORED.validate_json(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
        return reports if stamp == self._stamp else {}

    def save(self, reports: dict[str, FileReport]) -> None:
        with suppress(OSError, ValueError):
            content = _STORED.dump_json((self._stamp, reports))
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._file.parent, delete=False) as draft:
                draft.write(content)
            Path(draft.name).replace(self._file)
