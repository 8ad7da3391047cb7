"""Tasks that the configuration spells out."""

import difflib
import glob
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.config.packages import read_project
from kaudit.auditor.config.schema import TaskSettings
from kaudit.auditor.tasks.files import link_to_outside, read_module, top_level_names
from kaudit.auditor.tasks.task import Entry, Task


class ConfiguredTasks:
    def __init__(self, root: Path, config: LoadedConfig, settings: TaskSettings) -> None:
        self._root = root
        self._config = config
        self._settings = settings
        self._globbed: set[str] = set()
        """One of these that lacks its entry point is a bad candidate, and no error in the configuration."""

    def tasks(self) -> list[Task]:
        settings = self._settings
        if settings.reference is None or not settings.candidate:
            given, missing = ("reference", "candidate") if settings.reference else ("candidate", "reference")
            raise self._config.error(given, f'`{missing}` is missing; add {missing} = "file.py:function"')
        reference = self.entry("reference", settings.reference, "Model")
        beside = top_level_names(read_module(self._root / reference.path))
        if settings.inputs is None and "get_inputs" not in beside:
            raise self._config.error("reference", '`inputs` is missing; add inputs = "file.py:function"')
        inputs = self.entry("inputs", settings.inputs or reference.path, "get_inputs")
        init_inputs = None
        if settings.init_inputs or "get_init_inputs" in beside:
            init_inputs = self.entry("init_inputs", settings.init_inputs or reference.path, "get_init_inputs")
        baseline = self.entry("baseline", settings.baseline, "Model") if settings.baseline else reference
        candidates = [self.entry("candidate", text, "ModelNew") for text in self._candidates(reference)]
        paths = tuple(dict.fromkeys(candidate.path for candidate in candidates))
        rivals = paths if len(paths) > 1 else ()
        labels = Counter(candidate.label for candidate in candidates)
        return [
            Task(
                name=self._name(candidate, labels),
                root=self._root,
                reference=reference,
                candidate=replace(candidate, globals_from=reference.path)
                if (reference.name, candidate.name) == ("Model", "ModelNew") and candidate.path != reference.path
                else candidate,
                baseline=baseline,
                inputs=inputs,
                init_inputs=init_inputs,
                settings=settings,
                rivals=rivals,
            )
            for candidate in candidates
        ]

    def _candidates(self, reference: Entry) -> Iterator[str]:
        """With each glob replaced by the files that it matches."""
        for text in self._settings.candidate:
            place, colon, name = text.replace("\\", "/").partition(":")
            if "*" not in place:
                yield text
                continue
            found = glob.glob(self.inside("candidate", place), root_dir=self._root, recursive=True)  # noqa: PTH207
            if not (paths := sorted(path for path in found if path.endswith(".py") and path != reference.path)):
                raise self._config.error("candidate", f"`candidate`: no Python file in {self._root} matches {place}")
            self._globbed.update(paths)
            yield from (path + colon + name for path in paths)

    def _name(self, candidate: Entry, labels: Counter[str]) -> str:
        own = candidate.name if labels[candidate.label] > 1 else candidate.label.removesuffix(".py")
        if self._settings.name is None:
            return own
        return self._settings.name if labels.total() == 1 else f"{self._settings.name}/{own}"

    def entry(self, key: str, text: str, usual_name: str) -> Entry:
        """Resolve `path/to/file.py:name` or `package.module:name`."""
        place, _, name = text.replace("::", ":").replace("\\", "/").partition(":")
        module = None if place.endswith(".py") else place
        if module is None:
            path = self.inside(key, place)
            if not (self._root / path).is_file():
                raise self._config.error(key, f"`{key}` names {place}, and there is no such file in {self._root}")
        elif not name or not all(part.isidentifier() for part in module.split(".")):
            raise self._config.error(key, f'`{key}` must be "file.py:name" or "package.module:name", not {text!r}')
        elif (found := self._module_file(module)) is not None:
            path = found
        elif self._settings.build or module.partition(".")[0] == "torch":
            config_name = self._config.path.name if self._config.path else ""
            return Entry(config_name, name, self._config.line_of(key), module)
        else:
            cure = "set `pythonpath` to the folder that holds it, or `build` if it has to be built"
            raise self._config.error(key, f"`{key}` names the module {module}, which is not in the repo; {cure}")
        name = name or usual_name
        names = top_level_names(read_module(self._root / path))
        head = name.partition(".")[0]
        if head not in names and "*" not in names and path not in self._globbed:
            close = difflib.get_close_matches(head, names, n=1)
            hint = f"did you mean `{close[0]}`?" if close else f'write "{place}:name"'
            raise self._config.error(key, f"`{key}`: {path} does not define `{head}`; {hint}")
        return Entry(path, name, names.get(head, 1), module)

    def inside(self, key: str, relative: str) -> str:
        if Path(relative).is_absolute() or not Path(os.path.realpath(self._root / relative)).is_relative_to(self._root):
            is_link = not (Path(relative).is_absolute() or os.path.normpath(relative).startswith(".."))
            cause = f"`{key}` must be a relative path inside the audited folder, not {relative}"
            raise self._config.error(key, f"`{key}`: {link_to_outside(self._root, relative)}" if is_link else cause)
        return os.path.normpath(relative)

    def _module_file(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        for folder in (*self._settings.pythonpath, ".", *read_project(self._root).roots):
            for ending in (".py", "/__init__.py"):
                if (self._root / folder / (stem + ending)).is_file():
                    return os.path.normpath(f"{folder}/{stem}{ending}")
        return None
