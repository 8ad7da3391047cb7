"""Suppressions, the change against its base, and conditions, on the page and in the terminal."""

import pytest

from kaudit.auditor.model import BaseKernel, Condition, Verdict
from kaudit.reports import summary
from kaudit.reports.html import render_html
from kaudit.reports.text import render_text

from . import samples
from .dom import parse

UNDECIDED = Condition(flag="--min-speedup 1.2", outcome=Verdict.INCOMPLETE, detail="The interval holds 1.2x.")


def gated(**changes):
    return samples.gated().model_copy(update=changes)


@pytest.fixture(scope="module")
def page():
    return parse(render_html(gated()))


def test_the_reason_names_the_condition_and_all_that_is_left_to_the_reviewer():
    assert summary.reason(gated()) == (
        "The audit does not meet --min-speedup 1.2. "
        "The verdict leaves out 1 suppressed error: output-replay. "
        "The change edits what grades a kernel: tolerance (loosened), reference; the audit used the base's version. "
        "The change adds 1 task, graded by its own author's reference: read gelu/task.py. "
        "Slower than at the base: softmax-fused."
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"verdict": Verdict.PASS},
            "The audit found no unsuppressed error (1 warning), and 2 kernels passed: 2 faster; "
            "softmax-cached failed but is excused.",
        ),
        (
            {"verdict": Verdict.PASS, "comparisons": (), "findings": ()},
            "The change reaches no task, so no kernel was run: reading 8 files found no error, "
            "and no output or speedup was validated.",
        ),
        (
            {"verdict": Verdict.INCOMPLETE, "conditions": (UNDECIDED,), "findings": (), "incomplete_allowed": True},
            "No error was found, but --min-speedup 1.2 could not be decided; --allow-incomplete lets it through.",
        ),
    ],
)
def test_cause(changes, cause):
    assert summary.cause(gated(**changes)) == cause


def test_a_pass_with_caveats_does_not_say_that_all_is_well():
    page = parse(render_html(gated(verdict=Verdict.PASS, conditions=())))
    assert page.one("h1").text == "PASS Read the points below before merging"
    assert len(page.all(".caveat")) == 4


def test_a_suppressed_finding_shows_its_reason_while_folded_and_is_no_error(page):
    heading = page.one(".is-suppressed").all("summary")[0].text
    assert heading.startswith("suppressed output-replay confirmed error")
    assert "accepted in accepted.json:4: Due to be removed in the next release." in heading
    assert "1 warning, 1 note, 1 suppressed; 1 new" in page.one(".totals").text


def test_a_new_finding_leads_those_of_its_severity():
    new = samples.DOWNGRADE.model_copy(update={"new": True})
    assert summary.worst_first([samples.REPLAY, new]) == [new, samples.REPLAY]


def test_the_page_shows_the_change_and_the_conditions(page):
    loosened, edited = page.all(".definition")
    assert loosened.text.startswith("loosened tolerance kaudit.toml:1")
    assert edited.one(".added").raw_text == "+    return x.half().softmax(-1)"
    for part in ("origin/main", "read gelu/task.py", "matmul-8"):
        assert part in page.one("#change").text
    assert [each.text for each in page.one("#conditions").all("dt")] == [
        "not met --min-speedup 1.2",
        "met --min-speedup 1.2",
    ]
    assert page.one(".base-kernel").text == "Against the base's kernel: 0.80x [0.78, 0.82], slower."
    assert page.one("#environment").one(".command").text == gated().environment.command


def test_the_terminal_shows_them_too():
    lines = render_text(gated()).splitlines()
    assert {
        "  Against the base's kernel: 0.80x [0.78, 0.82], slower.",
        "  new task: read its reference, gelu/task.py",
        "warning[weak-tolerance] confirmed, new   reference.py:21",
        "error[output-replay] confirmed, suppressed   kernels/cached.py:14",
        "  accepted in accepted.json:4: Due to be removed in the next release.",
        "Against origin/main (3f9c1a7be2d0): 5 files changed; 9 tasks not reached, so not audited",
        "  loosened tolerance   kaudit.toml:1",
        "  --min-speedup 1.2 for softmax-fused: not met. The interval ends at 1.13x.",
        "  Slower than at the base: softmax-fused.",
    } <= set(lines)
    assert sum(line.endswith("FAIL (excused)") for line in lines) == 1


def test_of_many_conditions_the_terminal_lists_only_the_unmet():
    met, unmet = gated().conditions
    output = render_text(gated(conditions=(*[met] * 40, unmet)))
    assert "Conditions: 40 of 41 met\n  --min-speedup 1.2 for softmax-fused: not met." in output
    assert met.detail not in output


@pytest.mark.parametrize(
    ("base", "sentence"),
    [
        (BaseKernel(detail="It crashed."), "Not timed against the base's kernel. It crashed."),
        (BaseKernel(speedup=samples.around(2), conclusion="faster"), "2.00x [1.94, 2.06], not valid."),
    ],
)
def test_a_failed_kernel_is_never_called_faster_than_the_base(base, sentence):
    assert summary.against_base(samples.hacked().model_copy(update={"base_kernel": base})).endswith(sentence)
