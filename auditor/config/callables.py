"""Writes a configuration file from the arguments of `kaudit compare`."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kaudit.auditor.errors import UsageError


@contextmanager
def config_for(entries: Mapping[str, str], folders: list[Path], output: Path | None) -> Iterator[tuple[Path, Path]]:
    """What to audit, and its config file. That stays in `output`, since a saved case is replayed with it.

    `entries` has `file.py:name` for `reference`, `candidate` and perhaps `inputs`. `folders` are the import path.
    """
    split = {key: _split(key, text) for key, text in entries.items()}
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"--pythonpath {folder}: no such folder")
    folders = [folder.resolve() for folder in folders]
    root = Path(os.path.commonpath([*(_import_root(file) for file, _ in split.values()), *folders]))
    table: dict[str, object] = {key: f"{file.relative_to(root)}:{name}" for key, (file, name) in split.items()}
    table["pythonpath"] = [str(folder.relative_to(root)) for folder in folders]
    text = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
    candidate = split["candidate"][0]
    with TemporaryDirectory(prefix="kaudit-compare-") as scratch:
        config = (output or Path(scratch)) / "compare.toml"
        config.unlink(missing_ok=True)  # It may be a link that the audited repo left.
        config.write_text(text, encoding="utf-8")
        yield Path(os.path.relpath(candidate if candidate.parent == root else root)), config


def _split(key: str, text: str) -> tuple[Path, str]:
    path, _, name = text.rpartition(":")
    if not (path.endswith(".py") and name):
        raise UsageError(f"the {key} must be written as file.py:name, not {text!r}")
    if not Path(path).is_file():
        raise UsageError(f"the {key} {text}: there is no file {path}")
    return Path(path).resolve(), name


def _import_root(file: Path) -> Path:
    return next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)
