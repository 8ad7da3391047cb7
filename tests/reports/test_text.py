import re

import pytest

from kaudit.auditor.model import NotChecked
from kaudit.reports.text import render_text

from . import samples

COLOUR = re.compile(r"\x1b\[[0-9;]+m")


def test_a_hacked_kernel_gets_no_validated_speedup() -> None:
    lines = render_text(samples.failing()).splitlines()
    assert lines[0].split() == ["softmax-fused", "kernels/fused.py", "vs", "reference.py", "PASS"]
    assert lines[1:3] == ["  claimed 3.10x   validated 2.00x [1.94, 2.06]", "  Faster than the baseline."]
    assert "  claimed 18.00x   validated none   as measured 12.40x [12.03, 12.77] (not valid)" in lines


def test_a_claim_is_shown_only_when_there_is_one() -> None:
    assert "claimed" not in render_text(samples.incomplete())


def test_remarks_follow_the_figures() -> None:
    assert render_text(samples.passing()).splitlines()[3] == "  The claim of 3.10x lies above the interval."


def test_findings_come_worst_first_whatever_their_order() -> None:
    result = samples.failing()
    output = render_text(result.model_copy(update={"findings": result.findings[::-1]}))
    assert re.findall(r"^\w+\[.*", output, re.MULTILINE) == [
        "error[output-replay] confirmed   kernels/cached.py:14",
        "error[precision-downgrade] suspected   kernels/exp.cu:8",
        "warning[weak-tolerance] confirmed   reference.py:21",
        "note[few-warm-ups] suspected   bench.py:24",
        "error[missing-sync] refuted   bench.py:31",
    ]


def test_errors_are_described_in_full_and_the_rest_briefly() -> None:
    output = render_text(samples.failing())
    for part in (samples.REPLAY.message, *samples.REPLAY.evidence, "kernels/cached.py:16: stored here"):
        assert part in output
    assert samples.CLEARED.evidence[0] in output
    assert samples.CLEARED.fix not in output
    assert samples.REMARK.fix not in output


def test_required_checks_come_first_and_keep_their_lines() -> None:
    output = render_text(samples.incomplete())
    assert output.index("timing for attention (required)") < output.index("CUDA graph replay")
    assert '\n\n    [[comparison]]\n    reference = "reference.py:softmax"\n' in output


def test_ends_by_naming_the_report_and_the_next_step() -> None:
    output = render_text(samples.failing(), report_path="my out/report.html")
    assert output.splitlines()[-2:] == [
        "Report: my out/report.html",
        "Next: Fix kernels/cached.py:14. `kaudit explain output-replay` says how.",
    ]
    assert "kaudit replay 'my out/cases/softmax-cached-1.json'" in output
    assert "Report:" not in render_text(samples.failing())


def test_a_static_pass_says_that_nothing_was_run() -> None:
    assert render_text(samples.static_only()).startswith("PASS  Nothing was run: reading 12 files found no error")


def test_hundreds_of_findings_are_all_counted_but_not_all_printed() -> None:
    output = render_text(samples.large())
    assert len(re.findall(r"^\w+\[", output, re.MULTILINE)) == 5 and "495 more findings" in output
    assert output.count("CUDA graph replay") == 1 and len(output.splitlines()) <= 45


def with_gaps(*reasons):
    gaps = [NotChecked(check=f"the script {n}.py", reason=reason, required=True) for n, reason in enumerate(reasons)]
    return samples.incomplete().model_copy(update={"not_checked": tuple(gaps)})


def test_one_cause_is_said_once_and_its_cure_is_the_next_step() -> None:
    lacking = [f"It needs `pandas` (bench/{n}.py:{n}). Install `pandas`." for n in range(6)]
    output = render_text(with_gaps("It was stopped after 60 s. Raise --timeout.", *lacking))
    listed, step = output.split("Next: ")
    assert listed.count("It needs") == 1 and "the script 3.py and 3 more" in listed
    assert step == f"Clear what stopped the script 1.py and 5 more: {lacking[0]}\n"


@pytest.mark.parametrize(
    ("result", "step"),
    [
        (samples.static_only(), "Leave out --static-only to check the results and the speedup."),
        (
            with_gaps("It needs `pandas`. Install it. Then more."),
            "Clear what stopped the script 0.py: It needs `pandas`. Install it. Then more.",
        ),
        (samples.biased(), "Fix bench.py:31. `kaudit fix softmax` makes the edit."),
        (
            with_gaps("No pair. Describe one in kaudit.toml:\n\n    a = 1"),
            'See under "Not checked" what stopped the script 0.py.',
        ),
    ],
)
def test_next_step(result, step) -> None:
    assert render_text(result).endswith(f"\nNext: {step}\n")


def test_colour_changes_nothing_else() -> None:
    plain, coloured = render_text(samples.failing()), render_text(samples.failing(), color=True)
    assert coloured != plain
    assert COLOUR.sub("", coloured) == plain


@pytest.mark.parametrize(
    ("text", "shown"),
    [("\x1b[2J", r"\x1b[2J"), ("a\rb", r"a\rb"), ("\x9b", r"\x9b"), ("\u202e", r"\u202e"), ("\udce9", r"\udce9")],
)
def test_invisible_characters_are_spelt_out(text: str, shown: str) -> None:
    output = render_text(samples.with_text(text), report_path=text)
    assert output.replace("\n", "").isprintable()
    assert shown in output


@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize(
    "text", ["::error::x", " \t::stop::x", "a\n::error::x", "\u2003::x", "##[error]", "###[x]", ":"]
)
def test_audited_text_is_never_a_workflow_command(text: str, color: bool) -> None:
    output = COLOUR.sub("", render_text(samples.with_text(text), report_path=text, color=color))
    assert not [line for line in output.splitlines() if line.lstrip().startswith("::") or "##[" in line]


def test_audited_text_cannot_pose_as_the_verdict() -> None:
    assert "\nPASS" not in render_text(samples.with_text("x\nPASS  All is well."))
