"""What a release offered must go on working. The tests of each stored format open its sample from `stored/`."""

import runpy
from pathlib import Path

import pytest

from kaudit.auditor.commands import terminal
from kaudit.auditor.fuzz.saved_case import read_case
from kaudit.auditor.gate.accepted import read_baseline
from kaudit.auditor.pipeline.journal import Line
from kaudit.auditor.pipeline.report_folder import read_report

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("release", sorted(STORED.glob("public-*.txt")), ids=lambda path: path.stem)
def test_every_name_flag_key_and_rule_is_still_there(release):
    today = set(runpy.run_path(str(Path(__file__).with_name("public_surface.py")))["surface"]())
    assert set(release.read_text().splitlines()) - today == set()


def test_exit_codes():
    assert terminal.EXIT_CODES == {"pass": 0, "fail": 1, "incomplete": 3}
    assert (terminal._BAD_USAGE_OR_FAULT, terminal._INTERRUPTED) == (2, 130)


def test_first_version_of_each_format_opens():
    assert read_report(STORED / "report-1.json").comparisons
    assert read_case(STORED / "case-1.json").case_version == 1
    assert read_baseline(STORED / "baseline-1.json").findings
    assert [Line.model_validate_json(text) for text in (STORED / "results-1.jsonl").read_text().splitlines()]
