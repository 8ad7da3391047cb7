import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kaudit.auditor import Options, UsageError, check, cli
from kaudit.auditor.model import Comparison, Condition, Environment, Interval, Result
from kaudit.auditor.pipeline.combining import combine
from kaudit.reports import ranking
from kaudit.reports.html import render_html, render_index
from kaudit.reports.json import render_json

GAIN, NONE, LOSS = (1.9, 2.1, "faster"), (0.97, 1.03, "no-difference"), (0.5, 0.6, "slower")


def kernel(name, figures, **more):
    speedup = figures and Interval(estimate=(figures[0] * figures[1]) ** 0.5, low=figures[0], high=figures[1])
    facts = {"verdict": "pass" if figures else "fail", "conclusion": figures and figures[2], "source_digest": "a"}
    return Comparison(name=name, candidate="k.py", reference="r.py", baseline="r.py", speedup=speedup, **facts | more)


def result_on(device, figures, conditions=(), **more):
    environment = Environment(
        kaudit="0", python="3", platform="", started="", seconds=1, device="cuda:0", device_name=device
    )
    comparison = kernel("k", figures, **more)
    return Result(
        verdict=comparison.verdict, target=".", comparisons=[comparison], conditions=conditions, environment=environment
    )


@pytest.mark.parametrize(
    ("other", "warns"),
    [(GAIN, False), (NONE, True), (LOSS, True), ((0.5, 3, "inconclusive"), False), ((0.7, 1.4, "inconclusive"), True)],
)
def test_warns_when_the_other_device_rules_the_gain_out(other, warns):
    parts = [result_on("A", GAIN), result_on("B", other)]
    both = combine([(each, None) for each in parts])
    assert [each.rule for each in both.findings] == ["device-specific-gain"] * warns
    assert both.verdict == "pass"
    assert [(each.name, each.speedup) for each in both.comparisons] == [
        ("k on A", parts[0].comparisons[0].speedup),
        ("k on B", parts[1].comparisons[0].speedup),
    ]


def test_failure_on_one_device_fails_and_other_source_is_not_compared():
    assert combine([(result_on("A", GAIN), None), (result_on("B", None), None)]).verdict == "fail"
    edited = combine([(result_on("A", GAIN), None), (result_on("B", LOSS, source_digest="b"), None)])
    assert not edited.findings
    assert "different source" in edited.not_checked[0].reason


def test_fail_on_counts_the_new_warning():
    met = [Condition(flag="--fail-on warning", outcome="pass", detail="")]
    assert combine([(result_on("A", GAIN, met), None), (result_on("B", LOSS, met), None)]).verdict == "fail"


def test_report_sets_files_from_two_machines_side_by_side(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, figures in (("a", GAIN), ("b", LOSS)):
        Path(f"{name}.json").write_text(render_json(result_on("H100", figures)))
    for output_format in ("text", "sarif", "markdown", "html", "index", "junit", "github"):
        done = CliRunner().invoke(cli.app, ["report", "a.json", "b.json", "--format", output_format])
        assert done.exit_code == 0
        assert "H100 (report 2)" in done.stdout
    whole = json.loads(CliRunner().invoke(cli.app, ["report", "a.json", "b.json", "--format", "json"]).stdout)
    assert (len(whole["environments"]), whole["findings"][0]["rule"]) == (2, "device-specific-gain")


def test_ranking_keeps_devices_apart_and_counts_by_the_lower_end():
    kernels = [
        kernel("failed", None, device="A", claimed=5.0),
        kernel("even", NONE, device="A", claimed=1.2),
        kernel("best", GAIN, device="A"),
        kernel("elsewhere", GAIN, device="B"),
    ]
    groups = ranking.by_device(kernels)
    assert {device: [each.name for each in group] for device, group in groups.items()} == {
        "A": ["best", "even", "failed"],
        "B": ["elsewhere"],
    }
    assert ranking.fast_p(groups["A"]) == [(0, 2, 2), (1, 2, 1), (1.5, 1, 1), (2, 1, 0), (4, 1, 0)]
    assert ranking.fast_p(groups["B"])[0].claimed is None


def test_audited_text_stays_text_in_the_index():
    result = result_on("<b>", GAIN, report='javascript:"><script>', errors=("<script>",))
    result = result.model_copy(update={"condensed": True, "target": "<script>"})
    for page in (render_index(result), render_html(result)):
        assert "<script" not in page
        assert 'href="./javascript%3A' in page


@pytest.mark.parametrize(
    "options",
    [
        {"device": "auto,cpu"},
        {"device": "cuda,cuda:0"},
        {"device": "cpu,"},
        {"device": "cuda:1", "ray": "auto"},
        {"ray_cores": 2},
    ],
)
def test_bad_choice_of_devices_is_refused(options):
    with pytest.raises(UsageError, match=r"--device|--ray"):
        Options(**options)


def test_each_device_is_measured_and_one_that_is_absent_is_not_checked(candidates, tmp_path, few_samples):
    core = min(os.sched_getaffinity(0))
    result = check(
        candidates("honest"), Options(quick=True, device=f"cpu,cpu:{core},cpu:9999", output=tmp_path / "out")
    )
    assert [each.verdict for each in result.comparisons] == ["pass", "pass", "incomplete"]
    assert len({each.name for each in result.comparisons}) == 3
    assert result.verdict == "incomplete"
    assert all((tmp_path / "out" / each.report / "report.html").is_file() for each in result.comparisons)
    assert result.environments[0].seed == result.environments[1].seed
