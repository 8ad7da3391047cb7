"""The location of kaudit's cache of scans and builds, which is never inside the audited tree."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("KAUDIT_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kaudit"
