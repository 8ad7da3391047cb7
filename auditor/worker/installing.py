"""Makes the audited projects importable as an editable install would, and ahead of any installed copy."""

import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from kaudit.auditor.config.packages import read_project

_FRAMEWORKS = ("torch", "triton", "numpy")
_UNKNOWN_VERSION = "0+unknown"


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


class _AuditedDistribution(Distribution):
    def __init__(self, folder: Path, name: str, version: str) -> None:
        self._folder = folder
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return self._folder / str(path)


class Installation(DistributionFinder):
    """`sys.path` alone loses to the import hook of an editable install, and holds no metadata."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._added: set[Path] = set()
        self._distributions: dict[str, Distribution] = {}
        # Under `--base` a worker moves from one tree to another.
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, Installation)]
        # kaudit's own hooks come first, since they change how the same files load.
        ours = sum(1 for each in sys.meta_path if type(each).__module__.startswith("kaudit."))
        sys.meta_path.insert(ours, self)

    def add(self, folder: Path) -> None:
        """The projects that hold this folder."""
        for each in (folder, *folder.parents):
            if each.is_relative_to(self._root) and each not in self._added:
                self._added.add(each)
                self._add_project(each)

    def _add_project(self, folder: Path) -> None:
        project = read_project(folder)
        roots = [folder / root for root in project.roots]
        if project.name:
            distribution = _AuditedDistribution(folder, project.name, project.version or _UNKNOWN_VERSION)
            self._distributions.setdefault(_canonical(project.name), distribution)
            roots.insert(0, folder)
        for root in roots:
            # Kernels are often sorted into folders such as `src/triton`, which their own code does not import so.
            hides = any((spec := PathFinder.find_spec(name, [str(root)])) and spec.loader for name in _FRAMEWORKS)
            installed = (place for place, each in enumerate(sys.path) if each.endswith("-packages") and not hides)
            if str(root) not in sys.path:
                sys.path.insert(next(installed, len(sys.path)), str(root))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in _FRAMEWORKS:
            return None
        inside = [each for each in (sys.path if path is None else path) if Path(each).is_relative_to(self._root)]
        spec = PathFinder.find_spec(name, inside) if inside else None
        # Any folder can pass for a package without `__init__.py`.
        return spec if spec and (spec.loader or _canonical(top) in self._distributions) else None

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        wanted = context and context.name
        return (each for name, each in self._distributions.items() if not wanted or name == _canonical(wanted))
