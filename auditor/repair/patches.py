"""Gives the findings of an audit their patches, within a limit on the work."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from kaudit.auditor.files.cache import cache_folder
from kaudit.auditor.files.writing import replace_atomically
from kaudit.auditor.model import Category, Finding, Patch, Result, Severity
from kaudit.auditor.repair import diffs
from kaudit.auditor.repair.draft import Draft
from kaudit.auditor.sandbox.contents import content_key, source_key
from kaudit.rules.options import ScanOptions
from kaudit.rules.registry import find_rule
from kaudit.rules.scan_cache import analyser_digest

_STEPS, _STEPS_A_FILE = 20_000, 20
_STORED = TypeAdapter(tuple[str, list[Patch | None]])


def fixable(findings: Iterable[Finding], selected: Collection[str]) -> list[Finding]:
    """Never a kernel's own fault. A note accuses of nothing, so it is fixed only where its rule is selected by id."""
    found = []
    for each in (each for each in findings if each.stands and each.category is Category.BIAS):
        rule = find_rule(each.rule)
        is_wanted = Severity.NOTE not in (each.severity, rule.severity) or each.rule in selected
        found += [each] * bool(is_wanted and rule.transforms and each.path.endswith(".py"))
    return found


def path_in_repo(result: Result, path: str) -> str:
    """`git apply` reads a path from the top of the repo."""
    return f"{result.folder_in_repo}/{path}" if result.folder_in_repo else path


def with_patches(result: Result, root: Path, options: ScanOptions, selected: Collection[str]) -> Result:
    """Each patch is against the files as they are. The worst findings get theirs first."""
    if not (wanted := fixable(result.findings, selected)):
        return result
    paths = set(filter(Draft(root).editable, {path for each in wanted for path in each.paths}))
    key = source_key(root, paths, analyser_digest(), result.folder_in_repo, options, wanted)
    file = cache_folder() / "patches" / f"{content_key(root, (), root, result.target)}.json"
    patches = _stored(file, key) if options.use_cache else None
    if patches is None:
        patches = _make(wanted, root, options, result)
        # The key does not cover an edit of another file, such as the script that calls a faulty helper.
        if options.use_cache and all(part.path in paths for each in patches if each for part in each.replacements):
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                replace_atomically(file, _STORED.dump_json((key, patches)))
    found = dict(zip(wanted, patches, strict=False))
    findings = (each.model_copy(update={"patch": found[each]}) if each in found else each for each in result.findings)
    return result.model_copy(update={"findings": tuple(findings)})


def _stored(file: Path, key: str) -> list[Patch | None] | None:
    with suppress(OSError, ValueError):
        stamp, patches = _STORED.validate_json(file.read_bytes())
        return patches if stamp == key else None
    return None


def _make(findings: Sequence[Finding], root: Path, options: ScanOptions, result: Result) -> list[Patch | None]:
    from kaudit.auditor.repair.repairer import Repairer  # It imports libcst, which is slow to load.

    repairer, patches = Repairer(Draft(root), options), dict[Finding, Patch]()

    def turn(finding: Finding) -> tuple[int, int]:
        """Short files come early, so that a few failed tries in long ones do not use up the limit."""
        return list(Severity).index(finding.severity), repairer.steps_to_parse(finding.path)

    for finding in sorted(findings, key=turn):
        left = _STEPS + _STEPS_A_FILE * result.files_scanned - repairer.steps
        if repairer.steps_to_parse(finding.path) < left and (repair := repairer.propose(finding)):
            with suppress(UnicodeError):  # JSON cannot hold the bytes of another encoding.
                patches[finding] = Patch(
                    diff=diffs.unified(path_in_repo(result, repair.path), repair.before, repair.after).decode(),
                    safe=repair.safe,
                    replacements=tuple(diffs.replacements(repair.path, repair.before, repair.after)),
                )
    return [patches.get(finding) for finding in findings]
