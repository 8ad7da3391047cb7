from pathlib import Path

import pytest

from kaudit.auditor.model import NotChecked
from kaudit.auditor.pipeline.report_folder import read_report
from kaudit.reports import checklist, scope
from kaudit.reports.html import render_html
from kaudit.reports.markdown import render_markdown
from kaudit.reports.text import render_text

from . import samples


def states(result, **changes):
    return {check.name: check.state for check in checklist.checks(result.model_copy(update=changes))}


def changed(name="other", **changes):
    return samples.honest(name, samples=2).model_copy(update=changes)


@pytest.mark.parametrize("sample", [samples.static_only, samples.incomplete])
def test_with_nothing_run_only_the_reading_is_done(sample):
    assert [name for name, state in states(sample()).items() if state == "done"] == ["Reading the source"]


def test_a_check_that_one_kernel_lacks_is_partly_done_and_names_it():
    result = samples.passing().model_copy(update={"comparisons": (samples.honest(), changed(rooflines=()))})
    (check,) = (each for each in checklist.checks(result) if each.name == "The roofline")
    assert (check.state, check.details[-1][1]) == ("partly done", ("other",))


def test_a_failed_kernel_leaves_one_gap_and_no_claim():
    listed = {check.name: check for check in checklist.checks(samples.failing())}
    assert listed["Timing with a hot cache"].details == (("Done for 1 of 2 kernels.", ()),)
    assert listed["The later checks of a kernel that failed"].details[0][1] == ("softmax-cached",)
    assert states(samples.failing(), comparisons=(samples.hacked(),))["Timing with a hot cache"] == "skipped"


def test_a_reported_gap_is_listed_once():
    gap = NotChecked(check="the roofline", reason="It hung.", comparison="other")
    listed = states(samples.passing(), comparisons=(changed(rooflines=()),), not_checked=(gap,))
    assert [(name, state) for name, state in listed.items() if "roofline" in name] == [("the roofline", "skipped")]


@pytest.mark.parametrize(("sought", "state"), [(True, "not applicable"), (False, "skipped"), (None, "not recorded")])
def test_no_script_means_none_only_if_the_audit_looked(sought, state):
    assert states(samples.passing(), scripts_sought=sought)["Benchmark scripts"] == state


def test_a_report_of_an_earlier_release_claims_nothing_that_it_did_not_record():
    old = changed(assurances=(), coverage=None, inputs=())
    listed = states(samples.passing(), comparisons=(old,))
    assert listed["Use of every argument"] == listed["Every line of the kernel"] == "not recorded"
    assert scope.shapes([old]) == [f"{samples.SMALL} (float32 output)", samples.LARGE]
    stored = read_report(Path(__file__).parents[1] / "stored/report-1.json")
    assert all("not recorded" in render(stored) for render in (render_html, render_text, render_markdown))


@pytest.mark.parametrize("render", [render_text, render_markdown])
def test_the_short_formats_say_what_was_covered(render):
    output = render(samples.passing()).replace("\\", "").replace("&#8288;", "")
    for part in ("13 done, 6 not applicable", "float32[1024, 4096]", "fused.py:21-24", "No further case took", "95%"):
        assert part in output


@pytest.mark.parametrize("render", [render_text, render_markdown])
def test_a_routine_note_takes_one_line_unless_it_decides_the_verdict(render):
    result = samples.passing().model_copy(update={"findings": (samples.ROUTINE,)})
    assert "1 routine note: library-fallback" in render(result) and samples.ROUTINE.message not in render(result)
    strict = samples.Condition(flag="--fail-on note", outcome="fail", detail="1 finding.")
    assert samples.ROUTINE.message in render(result.model_copy(update={"conditions": (strict,)}))
