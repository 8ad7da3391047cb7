import base64
import hashlib
from collections.abc import Callable

import pytest

from kaudit.auditor.model import Comparison, Interval, Result, Sample, Telemetry
from kaudit.reports.html import render_html
from kaudit.reports.html.page import _code_spans

from . import samples
from .dom import Element, parse


def page_of(result: Result) -> Element:
    return parse(render_html(result))


def page_with(comparison: Comparison, **changes: object) -> Element:
    return page_of(samples.passing().model_copy(update={"comparisons": (comparison.model_copy(update=changes),)}))


@pytest.fixture(scope="module")
def failing() -> Element:
    return page_of(samples.failing())


@pytest.mark.parametrize("sample", samples.ALL)
def test_the_page_is_self_contained(sample: Callable[[], Result]) -> None:
    elements = list(page_of(sample()).descendants())
    assert not {element.tag for element in elements} & {"script", "link", "img", "iframe", "object"}
    assert not {name for element in elements for name in element.attributes} & {"src", "style"}
    anchors = [f"#{element.attributes['id']}" for element in elements if "id" in element.attributes]
    assert len(anchors) == len(set(anchors))
    assert {element.attributes["href"] for element in elements if "href" in element.attributes} <= set(anchors)


def test_the_policy_admits_the_stylesheet_and_nothing_else(failing: Element) -> None:
    (policy,) = [meta for meta in failing.all("meta") if meta.attributes.get("http-equiv") == "Content-Security-Policy"]
    digest = base64.b64encode(hashlib.sha256(failing.one("style").raw_text.encode()).digest()).decode()
    assert policy.attributes["content"].startswith(f"default-src 'none'; style-src 'sha256-{digest}';")


def test_the_verdict_comes_first_with_its_causes(failing: Element) -> None:
    sections = [section.attributes["id"] for section in failing.all("section")]
    assert sections[:3] == ["verdict", "speedups", "findings"]
    assert failing.one("h1").text == "FAIL Do not merge as it is"
    assert samples.REPLAY.message in failing.one("#verdict").text
    assert samples.CLEARED.message not in failing.one("#verdict").text


def test_one_kernel_has_its_three_figures_in_the_verdict() -> None:
    page = page_of(samples.biased())
    assert [each.text for each in page.one("#verdict").one(".figures").all("div")] == [
        "Claimed 3.10x results.json",
        "Validated 1.04x 95% interval [1.01, 1.07]",
        "Best possible 3.20x roofline",
    ]
    assert [section.attributes["id"] for section in page.all("section")][1:-1] == [
        "findings",
        "scripts",
        "checks",
        "measurements",
        "rules",
        "environment",
    ]


def test_a_hacked_kernel_is_listed_first_and_never_called_faster(failing: Element) -> None:
    hacked, honest = failing.all(".speedup")
    assert hacked.one(".validated").text == "Validated none"
    assert hacked.one(".as-measured").text == "As measured 12.40x [12.03, 12.77] not valid"
    assert "faster" not in (hacked.text + failing.one("#comparison-1").text).lower()
    assert honest.one(".validated").text == "Validated 2.00x 95% interval [1.94, 2.06]"
    assert not honest.all(".as-measured")


@pytest.mark.parametrize("gain", [0.8, 2.0])
def test_the_interval_is_drawn_on_the_right_side_of_parity(gain: float) -> None:
    plot = page_with(samples.honest(gain=gain)).one(".overview")
    span = plot.one(".whisker").all("line")[0]
    assert span.percent("x1") < plot.one("circle").percent("cx") < span.percent("x2")
    assert (span.percent("x1") > plot.one(".parity").percent("x1")) == (gain > 1)


def test_the_best_possible_speedup_needs_a_roofline_for_every_shape() -> None:
    rooflines = (samples.roofline(samples.SMALL, 1024, 2), samples.roofline(samples.LARGE, 4096, 8))
    assert "4.00x" in page_with(samples.honest(), rooflines=rooflines).one(".figures").one(".best").text
    assert "unknown" in page_with(samples.honest(), rooflines=rooflines[:1]).one(".figures").one(".best").text


def test_a_finding_shows_its_line_evidence_and_fix(failing: Element) -> None:
    finding = failing.one("#finding-1")
    marked = finding.one("mark")
    assert (marked.attributes["data-line"], marked.raw_text) == ("14", "            return self.seen[key]")
    assert marked.one(".keyword").text == "return"
    for part in (*samples.REPLAY.evidence, samples.REPLAY.fix, "kernels/cached.py:16 stored here"):
        assert part in finding.text


def test_only_errors_and_warnings_start_open(failing: Element) -> None:
    assert ["open" in finding.attributes for finding in failing.all(".finding")] == [True, True, True, False, False]


def test_a_large_result_loses_nothing() -> None:
    page = page_of(samples.large())
    assert (len(page.all(".finding")), len(page.all(".speedup"))) == (500, 20)
    assert page.all("fieldset")[0].text == "Severity error 200 warning 100 note 100 refuted 100"
    opened = [finding.one(".rule").text for finding in page.all(".finding") if "open" in finding.attributes]
    assert opened == ["output-replay", "precision-downgrade", "weak-tolerance"]
    causes = [link.text for link in page.one(".causes").all("a")]
    assert causes == ["output-replay", "precision-downgrade", "198 more errors"]


def test_a_static_pass_says_that_nothing_was_run() -> None:
    page = page_of(samples.static_only())
    assert page.one("h1").text == "PASS Static checks only"
    assert page.one(".reason").text.startswith("Nothing was run")
    assert "No kernel was audited" in page.one("#not-checked").text
    assert page.one(".command").text == "kaudit check . --static-only"


def test_what_was_not_checked_is_said_and_keeps_its_layout() -> None:
    page = page_of(samples.incomplete())
    gaps = page.one("#not-checked")
    assert [gap.text for gap in gaps.all("dt")][:3] == [
        "skipped timing required",
        "skipped kernels in extras/ required",
        "skipped CUDA graph replay",
    ]
    assert gaps.one("pre").raw_text.startswith("[[comparison]]\nreference")
    assert page.one("#comparison-1").text == "Timing Not timed. Error against fp64 Not checked. Fuzzing Not checked."


def test_the_roofline_puts_the_faster_arm_higher_and_needs_counted_arithmetic() -> None:
    plot = page_with(samples.honest()).one(".roofline")
    assert plot.all(".candidate")[0].percent("cy") < plot.all(".baseline")[0].percent("cy")
    uncounted = samples.roofline(samples.SMALL, 1024, 2).model_copy(update={"flops": 0})
    assert not page_with(samples.honest(), rooflines=(uncounted,)).all(".roofline")


def test_each_timing_names_its_conditions(failing: Element) -> None:
    conditions = [each.text for each in failing.one("#comparison-2").all(".conditions")]
    assert conditions == ["cold", "hot", "cold", "cold, vs compiled, graph launch"]


def test_samples_show_both_arms_worker_pairs_exclusions_and_telemetry(failing: Element) -> None:
    figure = failing.one("#comparison-1").one("figure")
    assert len(figure.one(".baseline").all("circle")) == len(figure.one(".candidate").all("circle")) == 60
    assert [pair.text for pair in figure.all(".pair")] == [f"pair {number}" for number in range(1, 6)]
    assert len(figure.all(".left-out")) == 2
    for reading in ("Clock 1,410 to 1,980 MHz", "Throttled in 1 sample: power cap", "1 sample excluded"):
        assert reading in figure.text
    assert "Power" not in figure.text


def test_samples_are_drawn_for_one_call_in_run_order() -> None:
    runs = tuple(
        Sample(
            worker_pair=0,
            calls=calls,
            baseline_first=True,
            baseline_seconds=calls * 2e-3,
            candidate_seconds=calls * 1e-3,
        )
        for calls in (1, 40)
    )
    timing = samples.honest().timings[0].model_copy(update={"samples": runs})
    plot = page_with(samples.honest(), timings=(timing,)).one(".samples")
    first, second = plot.one(".candidate").all("circle")
    assert first.percent("cx") < second.percent("cx")
    assert first.percent("cy") == second.percent("cy") > plot.one(".baseline").all("circle")[0].percent("cy")


def test_roofline_numerics_and_counter_example(failing: Element) -> None:
    details = failing.one("#comparison-1")
    assert "3.20x 388% memory 11.6 µs" in details.text
    assert "candidate 4.1e-01 not finite 1.3" in details.text
    assert "no fp64 oracle" in details.text
    assert details.one(".command").text == "kaudit replay cases/softmax-cached-1.json"


def test_the_environment_gives_the_seed_and_the_sandbox(failing: Element) -> None:
    environment = failing.one("#environment")
    assert environment.one(".command").text == "kaudit check softmax --device cuda --seed 271828"
    assert "Landlock active" in environment.text
    assert "cgroup freezer off" in environment.text


def test_zeros_everywhere_still_render() -> None:
    zero = Interval(estimate=0, low=0, high=0)
    run = Sample(
        worker_pair=0,
        calls=0,
        baseline_first=True,
        baseline_seconds=0,
        candidate_seconds=0,
        telemetry=Telemetry(power_w=0),
    )
    timing = samples.honest().timings[0].model_copy(update={"speedup": zero, "candidate_seconds": 0, "samples": (run,)})
    roofline = samples.roofline(samples.SMALL, 0, 0).model_copy(update={"peak_bytes_per_second": 0})
    page = page_with(samples.honest(), speedup=zero, claimed=0, timings=(timing,), rooflines=(roofline,))
    assert page.one(".validated").text == "Validated 0x 95% interval [0, 0]"


def test_audited_text_adds_no_markup() -> None:
    def structure(page: Element) -> list[tuple[str, list[str]]]:
        return [(element.tag, list(element.attributes)) for element in page.descendants()]

    text = "\"'></title></style><b title=x>{{ 6 * 7 }}&amp;"
    page = page_of(samples.with_text(text))
    assert structure(page) == structure(page_of(samples.with_text("harmless")))
    assert page.one("#finding-1").one(".message").raw_text == text


def test_invisible_characters_are_spelt_out() -> None:
    page = render_html(samples.with_text("a\u202e\x00\x1b\udce9b"))
    assert page.replace("\n", "").isprintable()
    assert r"a\u202e\x00\x1b\udce9b" in page


def test_backticks_become_code_and_what_they_hold_stays_text():
    assert _code_spans("<b> `<i>\u202e` `") == "&lt;b&gt; <code>&lt;i&gt;\\u202e</code> `"
