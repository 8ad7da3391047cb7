import json
import re
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from kaudit.auditor.model import Condition, Suppression
from kaudit.reports.github import render_github
from kaudit.reports.json import render_json
from kaudit.reports.junit import render_junit
from kaudit.reports.markdown import render_markdown
from kaudit.reports.sarif import render_sarif
from kaudit.reports.schema import render_schema

from . import samples

TOP = Path(__file__).parents[2]
WRITERS = [render_github, render_junit, render_markdown, lambda result: render_sarif(result, {})]
HOSTILE = [
    "\x1b[2J\x00\x9b\u202e\udce9\r::error::x\n  ::stop-commands::x ##[error]y ##vso[z] %0A::warning::z,title=t",
    "<img src=x> </details> [a](//e.invalid) ![b](c) www.e.invalid https://e.invalid @team #12 :smile: | **c** $x$",
    "` <b> ``` \n```\n# Heading\n~~~\n/close\n- [x] a \\| b \\` ]]> [[ATTACHMENT|/etc/x]] {0}",
    "`",
]


def one_finding(**changes):
    result = samples.failing()
    finding = next(each for each in result.findings if each.fails).model_copy(update=changes)
    return result.model_copy(update={"findings": (finding,), "folder_in_repo": "ops"})


def sarif_results(result):
    return json.loads(render_sarif(result, {}))["runs"][0]["results"]


def test_published_schema_is_current():
    published = (TOP / "docs/report.schema.json").read_text()
    assert published == render_schema(), "run `kaudit schema > docs/report.schema.json`"


def test_reports_validate_against_the_schema():
    validator = jsonschema.Draft202012Validator(json.loads(render_schema()))
    validator.check_schema(validator.schema)
    stored = json.loads((TOP / "tests/stored/report-1.json").read_text())
    validator.validate(stored)
    for sample in (samples.passing, samples.failing, samples.incomplete, samples.static_only):
        validator.validate(json.loads(render_json(sample())))
    assert not validator.is_valid(stored | {"verdict": "maybe"})


@pytest.mark.parametrize("text", HOSTILE)
@pytest.mark.parametrize("render", WRITERS)
def test_no_log_obeys_audited_text(render, text):
    output = render(samples.with_text(text))
    assert output.replace("\n", "").isprintable()
    assert not re.search(r"##\w*\[", output)
    commands = re.findall(r"^\s*::.*", output, re.MULTILINE)
    assert len(commands) == (len(render(samples.with_text("plain")).splitlines()) if render is render_github else 0)


@pytest.mark.parametrize("text", HOSTILE)
def test_audited_text_adds_no_markup(text):
    def parsed(result):
        blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render_markdown(result))
        return [token for block in blocks for token in (block, *(block.children or ()))]

    def structure(tokens):
        return [token.type for token in tokens if token.type not in ("text", "code_inline")]

    tokens = parsed(samples.with_text(text))
    assert structure(tokens) == structure(parsed(samples.with_text("plain")))
    prose = " ".join(token.content for token in tokens if token.type == "text")
    assert not re.search(r"@team|#12|:smile:|www\.|https:/", prose)


def test_markdown_fits_a_comment_and_counts_what_it_leaves_out():
    result = samples.large()
    output = render_markdown(result.model_copy(update={"findings": result.findings * 20}))
    assert len(output) < 65_536
    assert re.search(r"The full report holds [\d,]+ more", output)


def test_annotation_is_escaped_and_placed_from_the_repos_top():
    lines = render_github(one_finding(path="a,b:c.py", line=7, message="50%\nmore")).splitlines()
    assert lines[0].startswith("::error title=kaudit%3A fail::")
    assert re.match(r"::error file=ops/a%2Cb%3Ac.py,line=7,title=[^:,]+::50%25%0Amore", lines[1])


def test_source_inside_json_is_placed_at_its_document():
    assert "file=ops/solution.json,line=1," in render_github(one_finding(path="solution.json!/kernel.py", line=7))


def test_sarif_result_has_a_place_a_fingerprint_and_a_state():
    (entry,) = sarif_results(one_finding(path="my kernél.py", fingerprint="abc", new=True, message="[a](b) {0}"))
    assert entry["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "ops/my%20kern%C3%A9l.py"
    assert (entry["level"], entry["baselineState"]) == ("error", "new")
    assert entry["partialFingerprints"] == {"primaryLocationLineHash": "abc"}
    assert entry["message"]["text"].startswith("[a] (b) {{0}}")


def test_suppressed_finding_is_visible_everywhere_and_fails_nothing():
    result = one_finding(suppression=Suppression(kind="inline", reason="a known one", path="k.py"))
    assert all("a known one" in render(result) for render in WRITERS)
    assert sarif_results(result)[0]["suppressions"][0]["kind"] == "inSource"
    assert render_github(result).splitlines()[1].startswith("::notice")
    assert ElementTree.fromstring(render_junit(result)).find(".//*[@classname='kaudit.findings']/skipped") is not None


def test_unmet_condition_is_shown_everywhere():
    unmet = Condition(flag="--min-speedup 3", outcome="fail", detail="It is too slow")
    result = samples.passing().model_copy(update={"verdict": unmet.outcome, "conditions": (unmet,)})
    assert all("It is too slow" in render(result) for render in WRITERS)


@pytest.mark.parametrize(
    ("result", "failures", "errors"),
    [
        (samples.passing(), False, False),
        (samples.failing(), True, False),
        (samples.incomplete(), False, True),
        (samples.incomplete().model_copy(update={"incomplete_allowed": True}), False, False),
    ],
)
def test_junit_is_red_when_the_exit_code_is(result, failures, errors):
    (suite,) = ElementTree.fromstring(render_junit(result))
    assert (suite.get("failures") != "0", suite.get("errors") != "0") == (failures, errors)
    assert int(suite.get("tests")) == len(suite.findall("testcase"))


@pytest.mark.parametrize("text", HOSTILE)
def test_junit_stays_well_formed(text):
    document = render_junit(samples.with_text(text))
    assert {each.tag for each in ElementTree.fromstring(document).iterfind("*/*")} == {"testcase"}
    assert not any("[[ATTACHMENT" in each for each in ElementTree.fromstring(document).itertext())
