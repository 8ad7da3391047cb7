import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("writer", "unwanted"),
    [("json", {"jinja2", "pygments", "torch"}), ("text", {"jinja2", "pygments", "torch"}), ("html", {"torch"})],
)
def test_a_writer_imports_only_what_it_needs(writer: str, unwanted: set[str]) -> None:
    program = f"import sys, kaudit.reports.{writer}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True, check=True)
    assert not unwanted & set(loaded.stdout.split())
