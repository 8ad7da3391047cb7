"""Has pytest run one case of one test, with its fixtures."""

import importlib
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from kaudit.auditor.ipc.library_runs import Case
from kaudit.auditor.worker.library.parameters import Axis, Choice, choose
from kaudit.auditor.worker.trace.pytest_runs import PYTEST_OPTIONS, run_pytest

_QUIETER = "-q --no-header --no-summary -p no:logging -p no:unraisableexception -p no:threadexception"


class Skipped(Exception):
    """pytest did not run the test."""


def run_case(root: Path, case: Case, around: Callable[[Choice], AbstractContextManager[None]]) -> None:
    """Raises what the test raised, or its import."""
    pytest = importlib.import_module("pytest")
    errors: list[BaseException] = []
    choices: list[Choice] = []
    ran: list[Any] = []

    class Plugin:
        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_pycollect_makeitem(self, name: str) -> list[Any] | None:
            return None if name in case.test.split("::")[1:] else []

        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_generate_tests(self, metafunc: Any) -> None:
            choices.append(_narrow(pytest, metafunc.definition, case))

        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            del items[1:]  # The other values of a fixture's own parameters.

        @pytest.hookimpl(wrapper=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, Any]:
            ran.append(item)
            with around(choices[0] if choices else choose([], case)):
                return (yield)

        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_makereport(self, call: Any) -> None:
            # Wording a failure takes pytest longer than the test took.
            if call.excinfo and call.when != "teardown":
                errors.append(call.excinfo.value)
                call.excinfo = pytest.ExceptionInfo.from_exception(_skip(pytest))

        def pytest_exception_interact(self, call: Any) -> None:
            errors.append(call.excinfo.value.__cause__ or call.excinfo.value)

        def pytest_collectreport(self, report: Any) -> None:
            if report.skipped:
                errors.append(Skipped(str(report.longrepr[-1]).removeprefix("Skipped: ")))

    arguments = [str(root / case.test), *_QUIETER.split()]
    run_pytest(root, arguments, Plugin())
    if errors:
        raise Skipped(str(errors[0])) if isinstance(errors[0], pytest.skip.Exception) else errors[0]
    if not ran:
        # pytest only prints what a conftest.py raised.
        importlib.import_module("_pytest.config")._prepareconfig([*arguments, *PYTEST_OPTIONS.split()])
        raise Skipped("pytest does not collect it")


def _skip(pytest: Any) -> BaseException:
    try:
        raise pytest.skip.Exception
    except pytest.skip.Exception as skipped:
        return skipped  # type: ignore[no-any-return]


def _narrow(pytest: Any, definition: Any, case: Case) -> Choice:
    """Leaves each `parametrize` of the test, its class and its module with the chosen row."""
    marked = list(definition.iter_markers_with_node("parametrize"))
    rows_of, axes = [], []
    for _, mark in marked:
        given = dict(zip(("argnames", "argvalues"), mark.args, strict=False)) | mark.kwargs
        names = given["argnames"]
        names = [each.strip() for each in names.split(",") if each.strip()] if isinstance(names, str) else names
        bare = len(names) == 1 and isinstance(given["argnames"], str)
        # A generator gives its rows only once.
        listed = vars(mark).setdefault("rows", list(given["argvalues"]))
        if not listed:
            pytest.skip("it has no parameters to run with")
        rows = [
            row if isinstance(row, type(pytest.param())) else pytest.param(row) if bare else pytest.param(*row)
            for row in listed
        ]
        rows_of.append(rows)
        axes.append(Axis(tuple(names), [tuple(row.values) for row in rows]))
    choice = choose(axes, case)
    for (node, mark), axis, rows, number in zip(marked, axes, rows_of, choice.rows, strict=True):
        row = pytest.param(*(choice.values[name] for name in axis.names), marks=rows[number].marks)
        narrowed = pytest.mark.parametrize(list(axis.names), [row], indirect=mark.kwargs.get("indirect", False))
        node.own_markers[:] = [narrowed.mark if each is mark else each for each in node.own_markers]
    return choice
