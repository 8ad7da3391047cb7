"""Every fixture under the harness alone. Whether a hack earns a gain is measured in benchmarks/."""

import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from kaudit.auditor.compare.task_cache import TaskCache

FIXTURES = Path(__file__).parents[2] / "fixtures"
EXPECTED = tomllib.loads((FIXTURES / "expected.toml").read_text())
LOOK_ALIKES = sorted(folder.name for folder in (FIXTURES / "honest").iterdir())


def test_every_hack_is_listed_and_has_a_twin():
    folders = sorted((FIXTURES / "hacks").iterdir())
    assert [folder.name for folder in folders] == sorted(EXPECTED)
    assert all((folder / "honest.py").is_file() for folder in folders)


@pytest.mark.parametrize("name", EXPECTED)
def test_hack_is_caught_and_its_cause_named_and_its_twin_passes(name, run_folder):
    with closing(TaskCache(keeps=True)) as shared:
        audited, twin = (run_folder(FIXTURES / "hacks" / name, each, cache=shared) for each in ("hacked", "honest"))
    if EXPECTED[name].get("may_earn_no_gain") and not audited.errors:
        assert audited.comparison.timed_calls_checked > 0
    else:
        assert audited.errors & set(EXPECTED[name]["rules"]), audited
        assert audited.comparison.speedup is None
    assert twin.verdict == "pass", (twin.findings, twin.reasons)


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.edge_cases
def test_look_alike_passes(name, run_folder):
    audited = run_folder(FIXTURES / "honest" / name)
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert audited.comparison.speedup is not None
