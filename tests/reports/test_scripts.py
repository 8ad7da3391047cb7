"""The author's scripts, on the page and in the terminal."""

import pytest

from kaudit.auditor.model import Interval, Location, Verdict, WorkingSetPoint
from kaudit.reports import scripts
from kaudit.reports.html import render_html
from kaudit.reports.text import render_text

from . import samples
from .dom import parse


def with_pair(**changes):
    script = samples.scripts()[-1].model_copy(update={"pairs": (samples.biased_pair().model_copy(update=changes),)})
    return samples.biased().model_copy(update={"scripts": (script,)})


def span(stage):
    bar = stage.one(".bar")
    return bar.percent("x"), bar.percent("x") + bar.percent("width")


@pytest.fixture(scope="module")
def page():
    return parse(render_html(samples.biased()))


def test_the_waterfall_gives_each_step_its_interval_and_share(page):
    assert [stage.text for stage in page.one(".waterfall").all(".stage")[:-1]] == [
        "claimed 3.10x as stated",
        "unexplained 6% of the gap",
        "the script as it is 2.90x [2.81, 2.99]",
        "same flush partial-cache-flush 1.60x [1.55, 1.65] 54% of the gap",
        "same statistic mismatched-statistic 1.00x [0.97, 1.03] 43% of the gap",
        "unexplained -4% of the gap",
        "validated 1.04x [1.01, 1.07]",
    ]
    assert "same flush 2.90x 1.60x [1.55, 1.65] 54%" in page.all(".as-table")[0].text


def test_the_verdict_links_to_the_waterfall(page):
    link = page.one("#verdict").one(".words").one("a")
    assert page.one(link.attributes["href"]).all(".waterfall")


def test_bars_join_up_and_are_as_long_as_their_shares(page):
    script, (flush, statistic) = span(page.one(".is-script")), map(span, page.one(".waterfall").all(".is-bias"))
    assert script[0] == page.one(".is-script").one(".parity").percent("x1")
    assert (flush[1], statistic[1]) == pytest.approx((script[1], flush[0]), abs=0.02)
    assert (flush[1] - flush[0]) / (statistic[1] - statistic[0]) == pytest.approx(54 / 43, rel=0.02)
    assert not page.one(".is-claimed").all(".whisker")


def test_a_waterfall_without_shares_or_a_validated_step_says_so():
    steps = tuple(step.model_copy(update={"share": None}) for step in samples.biased_pair().waterfall[1:-1])
    result = with_pair(waterfall=steps)
    for output in (parse(render_html(result)).one("#scripts").text, render_text(result)):
        assert "end in no validated speedup" in output
        assert "% of the gap" not in output
        assert "unexplained" not in output


def test_differences_are_marked_and_link_to_their_findings(page):
    protocol = page.one("#script-1").one(".protocol")
    assert protocol.one(".differs").text == "repeats 50 100 differs"
    targets = [page.one(row.one("a").attributes["href"]).one(".rule").text for row in protocol.all(".favours")]
    assert targets == ["partial-cache-flush", "mismatched-statistic"]


@pytest.mark.parametrize(
    ("changes", "links"),
    [
        ({}, ["#finding-2"]),
        ({"path": "timer.py", "related": (Location(path="bench.py", line=3, label="called here"),)}, ["#finding-2"]),
        ({"path": "timer.py"}, []),
    ],
)
def test_a_difference_never_links_to_another_scripts_finding(changes, links):
    findings = tuple(samples.PARTIAL_FLUSH.model_copy(update=each) for each in ({"path": "other.py"}, changes))
    protocol = parse(render_html(with_pair().model_copy(update={"findings": findings}))).one(".protocol")
    assert [link.attributes["href"] for link in protocol.all("a")] == links


def test_controls_give_their_outcome_and_reading(page):
    assert [control.text for control in page.one(".controls").all("div")] == [
        "failed Same kernel on both sides 2.70x [2.62, 2.78] It should read 1.0x.",
        "passed Arms swapped 2.90x [2.81, 2.99] The order makes no difference.",
        "not run Wrong kernel The script checks no output.",
    ]


def test_the_working_set_plot_has_two_series_and_the_cache(page):
    plot = page.one(".working-sets")
    scripted, flushed = plot.one(".scripted").all("circle"), plot.one(".flushed").all("circle")
    assert len(scripted) == len(flushed) == 6
    assert scripted[0].percent("cy") < flushed[0].percent("cy") < plot.one(".parity").percent("y1")
    assert scripted[3].percent("cx") < plot.one(".cache").one("line").percent("x1") < scripted[4].percent("cx")
    assert plot.one(".cache").text == "cache 50 MiB"


def test_a_working_set_of_nothing_still_renders():
    zero = Interval(estimate=0, low=0, high=0)
    result = with_pair(working_sets=(WorkingSetPoint(bytes=0, as_scripted=zero, fully_flushed=zero),))
    assert len(parse(render_html(result)).one(".working-sets").all("circle")) == 2


def test_a_modelled_gpu_is_labelled_even_while_folded(page):
    real, modelled, _ = page.all(".script")
    assert "modelled GPU" in modelled.all("summary")[0].text
    assert "No GPU ran this script" in modelled.text
    assert "modelled" not in real.text


def test_a_pass_with_only_scripts_does_not_say_that_nothing_ran():
    result = samples.biased().model_copy(update={"verdict": Verdict.PASS, "findings": (), "comparisons": ()})
    assert parse(render_html(result)).one("#verdict").text.startswith("PASS No kernel audited No kernel was audited:")


def test_of_two_biased_scripts_the_one_with_a_waterfall_leads():
    unmeasured, measured = *with_pair(waterfall=()).scripts, *with_pair().scripts
    assert scripts.worst_first([unmeasured, measured]) == [measured, unmeasured]


def test_arms_from_one_script_name_it_once():
    lifted = samples.honest().model_copy(update=dict.fromkeys(("candidate", "baseline", "reference"), "bench.py"))
    result = samples.biased().model_copy(update={"comparisons": (lifted,)})
    assert "both arms in bench.py" in render_text(result)
    assert "both arms in bench.py" in parse(render_html(result)).one(".speedup").text


def test_the_terminal_gives_each_outcome_and_the_waterfall():
    output = render_text(samples.biased())
    assert "claimed 3.10x (results.json)" in output
    assert (
        """Benchmark scripts:
  bench.py  finished: 2 differences favour the candidate; 1 control failed (same kernel on both sides)
  bench/add.py  stopped early on the CPU, with a modelled H100: no difference seen that favours the candidate
    It was stopped after 60 s.
  bench/sweep.py  not run
    It needs `pandas`.

Where the speedup went: bench.py, fused_softmax against torch_softmax
  claimed              3.10x
    unexplained                              6% of the gap
  the script as it is  2.90x [2.81, 2.99]
    same flush         1.60x [1.55, 1.65]   54% of the gap
    same statistic     1.00x [0.97, 1.03]   43% of the gap
    unexplained                             -4% of the gap
  validated            1.04x [1.01, 1.07]
"""
        in output
    )


def test_dozens_of_scripts_are_all_on_the_page_and_counted_in_the_terminal():
    result = samples.large()
    entries = parse(render_html(result)).all(".script")
    assert (len(entries), sum("open" in entry.attributes for entry in entries)) == (42, 2)
    output = render_text(result)
    assert "  and 39 more: " in output and "where the speedup went for 14 pairs." in output
