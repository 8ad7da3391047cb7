"""GPU MODE's layout: `task.yml`, a reference with its own checker, and `custom_kernel` in a submission."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from kaudit.auditor.errors import UsageError
from kaudit.auditor.model import NotChecked
from kaudit.auditor.tasks.documents import Document, mentions, parse, read_yaml
from kaudit.auditor.tasks.files import read_module, top_level_names
from kaudit.auditor.tasks.gpu_mode_parts import GENERATOR, Parts
from kaudit.auditor.tasks.search import Search
from kaudit.auditor.tasks.task import Entry, Shape, Task

_SUBMISSION = "@SUBMISSION@"
_DEFINES_KERNEL = re.compile(rb"^(?:def\s+custom_kernel\b|custom_kernel\s*=)", re.MULTILINE)
_REFERENCE_NAMES = ("ref_kernel", "generate_input")
_Scalar = bool | int | float | str | None
_Spec = dict[str, _Scalar | list[_Scalar]]


class _File(Document):
    name: str = Field(pattern=r"^[^/\\.\x00][^/\\\x00]*$")
    source: str


class _TaskFile(Document):
    files: list[_File]
    tests: list[_Spec] | None = None
    benchmarks: list[_Spec] | None = None
    templates: dict[str, str] | None = None
    multi_gpu: bool | None = None


def find_tasks(search: Search) -> Iterator[Task | NotChecked]:
    documents = search.named("task.yml", "task.yaml")
    folders = {document.parent for document in documents}
    for document in documents:
        if mentions(document, _SUBMISSION) or b"ref_kernel" in read_module(document.with_name("reference.py")):
            own = [
                path
                for path in search.files
                if path.suffix == ".py" and next(filter(folders.__contains__, path.parents), None) == document.parent
            ]
            yield from _tasks_of(search, document, own)


def _tasks_of(search: Search, document: Path, modules: list[Path]) -> Iterator[Task | NotChecked]:
    folder, described = document.parent, parse(_TaskFile, read_yaml(document), document)
    sources = {
        each.name: search.referred_to(each.source, folder, document)
        for each in described.files
        if each.source != _SUBMISSION
    }
    for name, source in sources.items():
        if not source.is_file():
            raise UsageError(f"{document}: `files` takes {name} from {search.relative(source)}, which does not exist")
    if not (described.tests or described.benchmarks):
        raise UsageError(f"{document}: it lists neither `tests` nor `benchmarks`")
    submissions = {folder / each.name for each in described.files if each.source == _SUBMISSION}
    given = {*sources.values(), *(folder / name for name in (described.templates or {}).values())} - submissions
    defined = {path: top_level_names(read_module(path)) for path in modules if path not in given}
    candidates = [path for path in defined if path in submissions or _DEFINES_KERNEL.search(read_module(path))]
    reference = top_level_names(read_module(sources["reference.py"])) if "reference.py" in sources else {}
    parts = None if "ref_kernel" in reference else Parts.found_in(sources)
    if described.multi_gpu or not (parts or all(name in reference for name in _REFERENCE_NAMES)):
        lack = "needs several GPUs" if described.multi_gpu else "has no `ref_kernel` or no `generate_input`"
        yield from (search.cannot_run(path, f"Its task {lack}, so it was only read.") for path in candidates)
        return

    def in_reference(name: str) -> Entry:
        return Entry(search.relative(folder / "reference.py"), name, reference[name])

    fixed = parts.sizes if parts else {}
    timed, checked = search.shapes(_shapes(described.benchmarks, fixed), _shapes(described.tests, fixed))
    settings = search.settings_with(shapes=timed)
    settings = settings.model_copy(update={"pythonpath": [*settings.pythonpath, search.relative(folder)]})
    checker = None
    if parts:
        kernel, inputs = parts.as_one(in_reference, submitted=False), in_reference(GENERATOR)
    else:
        kernel, inputs = in_reference("ref_kernel"), in_reference("generate_input").wrapped("as_one_argument")
        if "check_implementation" in reference and settings.tolerance is None:
            checker = in_reference("check_implementation").wrapped("as_checker", "ref_kernel")
    rivals = tuple(map(search.relative, candidates))
    for path, relative in zip(candidates, rivals, strict=True):

        def in_candidate(name: str, path: Path = path) -> Entry:
            return Entry(search.relative(path), name, defined[path].get(name, 1))

        yield Task(
            name=relative.removesuffix(".py"),
            root=search.root,
            reference=kernel,
            candidate=parts.as_one(in_candidate, submitted=True) if parts else in_candidate("custom_kernel"),
            baseline=kernel,
            inputs=inputs,
            init_inputs=None,
            settings=settings,
            rivals=rivals,
            checked_shapes=checked,
            tolerances=parts.tolerances if parts else {},
            checker=checker,
            placed={
                search.relative(folder / name): search.relative(source)
                for name, source in sources.items()
                if source != folder / name
            },
            has_buffers=True,
        )


def _shapes(specs: list[_Spec] | None, fixed: dict[str, int]) -> list[Shape]:
    """Without their seeds, since every call gets a secret one."""
    return [{key: value for key, value in (fixed | spec).items() if key != "seed"} for spec in specs or ()]  # type: ignore[misc]
