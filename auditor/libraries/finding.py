"""Decides which of a library's tests to run. Executes nothing."""

from collections.abc import Sequence
from pathlib import Path

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.options import Options
from kaudit.auditor.source.roles import matches
from kaudit.auditor.tasks.library_tests import all_tests, file_of, subject_of, triton_files
from kaudit.auditor.tasks.task import Task


def find_tests(target: Path, config: LoadedConfig, tasks: Sequence[Task], options: Options) -> list[str]:
    """Those that the configuration names, or else all, in a repo with Triton kernels and no task."""
    named = config.settings.library.tests
    # Under --base the tests would be the change's own.
    if not target.is_dir() or options.base is not None or (named is None and (tasks or options.run)):
        return []
    root, skip = target.resolve(), [options.output.resolve()] if options.output else []
    if named is None and not triton_files(root, skip):
        return []
    tests = list(all_tests(root, skip))
    for glob in named or ():
        if not any(_is_named(test, glob) for test in tests):
            raise config.error("tests", f"`library.tests`: no test matches {glob}")
    tests = [test for test in tests if named is None or any(_is_named(test, glob) for glob in named)]
    return [test for test in tests if not options.only or any(_is_named(test, glob) for glob in options.only)]


def _is_named(test: str, glob: str) -> bool:
    """A comparison's name, which starts with its file's subject, stands for that file."""
    return matches(test, glob) or matches(file_of(test), glob) or matches(subject_of(test), glob.partition(": ")[0])
