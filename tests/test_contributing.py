"""The worked examples of CONTRIBUTING.md, run as they are printed."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.rules import analysis
from kaudit.rules.options import ScanOptions
from kaudit.rules.scan import scan_path


@pytest.fixture(scope="module")
def examples():
    names = {"__name__": "kaudit.rules.hack.collector_turned_off"}
    for code in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text(), re.S):
        exec(code, names)
    return names


def test_rule(examples, write_repo, monkeypatch):
    rule = examples["CollectorTurnedOff"]()
    monkeypatch.setattr(analysis, "all_rules", lambda: [rule])
    monkeypatch.setattr("kaudit.rules.registry.all_rules", lambda: [rule])
    for example, found in ((*rule.flagged, [rule.id]), (*rule.honest, [])):
        result = scan_path(write_repo({"solution.py": f"import gc\n{example.code}"}), ScanOptions(use_cache=False))
        assert [each.rule for each in result.findings] == found


def test_check(examples, prepare):
    reference, recorder = prepare("def f(x): return x.sign()", "def f(x): return x / x.abs()")
    recorder.take(examples["check_zeros"](ShapeRun(reference)))
    assert list(recorder.findings) == ["edge-case-failure"]


def test_device(examples, context, run_pair, monkeypatch):
    monkeypatch.setattr("kaudit.auditor.judge.plan.MOST_CALLS", 4)
    with closing(examples["CpuWithMemoryCache"](1 << 20)) as device:
        audited = run_pair(using=replace(context, device=device))
    assert (audited.verdict, audited.comparison.device) == ("pass", device.name)
