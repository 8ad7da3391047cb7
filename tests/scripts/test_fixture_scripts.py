"""Each biased script and its twin, traced once. benchmarks/script_verdicts.py also measures their effects."""

import tomllib
from pathlib import Path

import pytest

from kaudit.auditor.scripts.commands import Command

FOLDER = Path(__file__).parents[2] / "fixtures" / "scripts"
EXPECTED = tomllib.loads((FOLDER / "expected.toml").read_text())


@pytest.fixture(scope="module")
def findings_of(scripts_in):
    with scripts_in(FOLDER) as (scripts, scan):

        def run(path):
            traced = scripts.trace(Command(path, (path,)), 200)
            assert traced.trace.ending.outcome == "finished", traced.trace.ending.message
            assert bool(traced.runner.modelled_gpu) == path.startswith("cuda")
            ((audit, _, _),) = scripts.recover(traced)
            return audit.findings(None), [each for each in scan.findings if each.path == path]

        yield run


def test_every_script_is_listed_and_has_a_twin():
    names = {path.stem for path in FOLDER.glob("c*.py")}
    assert names == {*EXPECTED, *(f"{name}_fair" for name in EXPECTED)}


@pytest.mark.parametrize("name", EXPECTED)
def test_bias_is_found_at_its_line_and_the_twin_is_spared(findings_of, name):
    traced, _ = findings_of(f"{name}.py")
    lines = (FOLDER / f"{name}.py").read_text().splitlines()
    found = [(each.rule, lines[each.line - 1]) for each in traced]
    assert any(rule == EXPECTED[name]["rule"] and EXPECTED[name]["at"] in line for rule, line in found), found

    traced, read = findings_of(f"{name}_fair.py")
    assert [each.message for each in traced if each.severity != "note"] == []
    assert [each.message for each in read if each.fails] == []
