"""Tries a rule's transforms on a finding, and keeps the first edit after which the script reads better."""

import os
import pkgutil
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from kaudit.auditor.model import Finding
from kaudit.auditor.repair.draft import Draft
from kaudit.auditor.repair.reading import Reading
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.roles import Role, python_role
from kaudit.rules.options import ScanOptions
from kaudit.rules.registry import find_rule
from kaudit.rules.repairs.code import Code
from kaudit.rules.repairs.edit import Edit
from kaudit.rules.repairs.fault import Fault

_MOST_TRIES = 8
_MOST_IMPORTERS = 4
_STEPS_A_LINE = 10
_IMPORT = re.compile(rb"^[ \t]*(?:import|from) .*", re.MULTILINE)


@dataclass(frozen=True)
class Repair:
    finding: Finding
    description: str
    safe: bool
    path: str
    before: bytes
    after: bytes
    is_proven: bool
    """Reading showed the finding, and no longer does."""


class Repairer:
    def __init__(self, draft: Draft, options: ScanOptions) -> None:
        self.draft, self._options = draft, options
        self.steps = 0
        """The work so far, in a unit that does not depend on the machine."""
        self._code = Code(self._source)
        self._readings: dict[str, Reading | None] = {}

    def steps_to_parse(self, path: str) -> int:
        return _STEPS_A_LINE * (self.draft.editable(path) or b"").count(b"\n")

    def _source(self, path: str) -> bytes | None:
        self.steps += self.steps_to_parse(path)
        return self.draft.editable(path)

    def _read(self, draft: Draft, script: str) -> Reading | None:
        try:
            reading = Reading(draft, script, self._options)
        except Exception:  # The scan has reported a file that cannot be read, and an edit that breaks one is dropped.
            return None
        self.steps += len(reading.facts.events) + len(reading.facts.source.lines)
        return reading

    def use(self, draft: Draft) -> None:
        """Goes on with other edits, and keeps all that it has read of files which they leave alone."""
        changed = {path for path, _ in self.draft.edited.items() ^ draft.edited.items()}
        for path in changed:
            self._code.forget(path)
        self._readings = {path: each for path, each in self._readings.items() if not (each and each.files & changed)}
        self.draft = draft

    @cached_property
    def _imports(self) -> dict[str, set[bytes]]:
        """For each Python file, the words in its imports. Benchmarks come first."""
        paths = sorted(self.draft.walk(), key=lambda path: "bench" not in path)
        lines = ((path, _IMPORT.findall(Draft(self.draft.root).editable(path) or b"")) for path in paths)
        return {path: set(re.findall(rb"\w+", b" ".join(found))) for path, found in lines}

    def _importers(self, path: str) -> Iterator[str]:
        stem = os.fsencode(posixpath.basename(path).removesuffix(".py"))
        yield from islice((each for each, words in self._imports.items() if stem in words), _MOST_IMPORTERS)

    def _scripts(self, finding: Finding) -> Iterator[tuple[str, Reading]]:
        """Those that the finding may come from. A fault in a helper shows only from a script that uses it."""
        for path in chain(finding.paths, self._importers(finding.path)):
            if path not in self._readings:
                self._readings[path] = self._read(self.draft, path) if self.draft.editable(path) else None
            if reading := self._readings[path]:
                yield path, reading

    def _locate(self, finding: Finding) -> tuple[str, Reading, Fault] | None:
        for script, reading in self._scripts(finding):
            fault = reading.fault(finding, self._code)
            if fault and (fault.arm or fault.traced_arms or fault.is_read):
                return script, reading, fault
        return None

    def is_read(self, finding: Finding) -> bool:
        return any(reading.matching(finding) for _, reading in self._scripts(finding))

    def propose(self, finding: Finding, *, unsafe: bool = True) -> Repair | None:
        try:
            return self._first_that_works(finding, unsafe)
        except Exception:
            # Code of a shape that a transform did not foresee gets no fix, and its finding stands.
            if os.environ.get("KAUDIT_DEBUG"):
                raise
            return None

    def _first_that_works(self, finding: Finding, unsafe: bool) -> Repair | None:
        rule = find_rule(finding.rule)
        if not (unsafe or rule.fixes_are_safe) or not (found := self._locate(finding)):
            return None
        script, reading, fault = found
        if (finding, unsafe) in reading.beyond_repair:
            return None
        transforms = (pkgutil.resolve_name(f"kaudit.rules.repairs.{name}") for name in rule.transforms)
        edits: Iterator[Edit] = (edit for transform in transforms for edit in transform(fault))
        for edit in islice((edit for edit in edits if unsafe or edit.safe), _MOST_TRIES):
            if not (applied := edit.apply(self._code)):
                continue
            path, content = applied
            before = self.draft.read_bytes(path)
            self.steps += before.count(b"\n")
            if content == before or (path != script and self._is_kernel(path)):
                continue
            after = self._read(self.draft.with_file(path, content), script)
            if after and after.is_no_worse_than(reading) and (not fault.is_read or after.has_fewer(rule.id, reading)):
                description = " ".join(edit.description.split())
                return Repair(
                    finding, description, rule.fixes_are_safe and edit.safe, path, before, content, fault.is_read
                )
        reading.beyond_repair.add((finding, unsafe))
        return None

    def _is_kernel(self, path: str) -> bool:
        return python_role(Project(self.draft).python(path)) in (Role.KERNEL, Role.REFERENCE)
