"""Runs the tests that use pytest-benchmark's fixture, under pytest itself."""

import importlib
import os
from pathlib import Path
from typing import Any

from kaudit.auditor.worker.trace.stop import Stop

# The tracer rewrites the tests in place of pytest, and takes the samples in place of the plugin.
_OPTIONS = (
    "-q -s --tb=no --assert=plain -o addopts= -o filterwarnings= -o required_plugins= "
    "-p no:cacheprovider -p no:faulthandler"
)
_PLUGIN = "-p pytest_benchmark.plugin --benchmark-disable"
_OVERRIDDEN = ("--benchmark-only", "--benchmark-enable", "--benchmark-autosave")


class _Plugin:
    def __init__(self) -> None:
        self.error: BaseException | None = None

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if "benchmark" in getattr(item, "fixturenames", ())]

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        error = call.excinfo.value
        if isinstance(error, Stop):
            self.error, node.session.shouldstop = error, "stopped"
        elif self.error is None:
            self.error = (call.when == "collect" and error.__cause__) or error


def run_pytest(root: Path, arguments: list[str]) -> None:
    """Raises what the first failing test raised."""
    pytest, plugin = importlib.import_module("pytest"), _Plugin()
    importlib.import_module("pytest_benchmark")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Every worker would import them all.
    own = [word for word in arguments if word not in _OVERRIDDEN]
    status = pytest.main([*own, *_OPTIONS.split(), *_PLUGIN.split(), f"--confcutdir={root}"], plugins=[plugin])
    raise plugin.error or SystemExit(int(status))
