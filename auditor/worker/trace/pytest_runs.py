"""Runs pytest inside a worker. The tests that use pytest-benchmark's fixture can be traced as a script."""

import importlib
import os
from pathlib import Path
from typing import Any

from kaudit.auditor.worker.trace.stop import Stop

# kaudit rewrites the tests in place of pytest.
PYTEST_OPTIONS = (
    "-q -s --tb=no --assert=plain -o addopts= -o filterwarnings= -o required_plugins= "
    "-p no:cacheprovider -p no:faulthandler"
)
# The tracer takes the samples in place of the plugin.
_PLUGIN = "-p pytest_benchmark.plugin --benchmark-disable"
_OVERRIDDEN = ("--benchmark-only", "--benchmark-enable", "--benchmark-autosave")


class _Plugin:
    error: BaseException | None = None

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if "benchmark" in getattr(item, "fixturenames", ())]

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        error = call.excinfo.value
        if isinstance(error, Stop):
            self.error, node.session.shouldstop = error, "stopped"
        elif self.error is None:
            self.error = (call.when == "collect" and error.__cause__) or error


def run_pytest(root: Path, arguments: list[str], plugin: object) -> int:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Every worker would import them all.
    words = [*arguments, *PYTEST_OPTIONS.split(), f"--confcutdir={root}"]
    return int(importlib.import_module("pytest").main(words, plugins=[plugin]))


def run_benchmark_tests(root: Path, arguments: list[str]) -> None:
    """Raises what the first failing test raised."""
    for needed in ("pytest", "pytest_benchmark"):
        importlib.import_module(needed)
    own, plugin = [word for word in arguments if word not in _OVERRIDDEN], _Plugin()
    status = run_pytest(root, [*own, *_PLUGIN.split()], plugin)
    raise plugin.error or SystemExit(status)
