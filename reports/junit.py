"""JUnit XML: a test case for the verdict, and for each kernel, finding, condition and missing check."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kaudit.auditor.model import Result, Verdict
from kaudit.reports import phrases, summary
from kaudit.reports.escaping import defuse_markup, visible


def render_junit(result: Result) -> str:
    """It has a failure or an error exactly when the exit code is not 0."""
    unfinished = "skipped" if result.incomplete_allowed and result.verdict is Verdict.INCOMPLETE else "error"
    outcomes = {Verdict.PASS: None, Verdict.FAIL: "failure", Verdict.INCOMPLETE: unfinished}
    suite = Element("testsuite", name="kaudit")

    def add(group: str, name: str, outcome: str | None, lines: list[str], **place: str) -> None:
        attributes = {key: visible(value) for key, value in place.items()}
        case = SubElement(suite, "testcase", attributes, classname=f"kaudit.{group}", name=visible(name))
        body = SubElement(case, outcome, message=visible(lines[0])) if outcome else SubElement(case, "system-out")
        # GitLab and Jenkins attach the file that `[[ATTACHMENT|path]]` names.
        body.text = visible("\n".join(lines), keep="\n").replace("[[ATTACHMENT", "[ [ATTACHMENT")

    add("verdict", result.target, outcomes[result.verdict], [summary.reason(result)])
    for each in result.comparisons:
        lines = [*phrases.qualifiers(each), f"Validated speedup: {phrases.validated(each)}"]
        outcome = "skipped" if each.excused else outcomes[each.verdict]
        add("kernels", each.name, outcome, lines, file=phrases.repo_path(result, each.candidate))
    for finding in phrases.unrefuted(result):
        path = phrases.repo_path(result, finding.path)
        owner = f" in {finding.comparison}" if finding.comparison else ""
        name = f"{finding.severity}: {phrases.label(finding)} at {path}:{finding.line}{owner}"
        outcome = "failure" if finding.fails else "skipped" if finding.suppression else None
        add("findings", name, outcome, phrases.described(finding), file=path, line=str(finding.line))
    for condition in result.conditions:
        add("conditions", phrases.demand(condition), outcomes[condition.outcome], [condition.detail])
    for gap in summary.gaps(result.not_checked):
        add("not-checked", phrases.missing(gap), unfinished if gap.required else "skipped", [gap.reason])

    counted = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in counted.items()}
    suite.attrib |= totals | {"tests": str(len(suite)), "time": f"{result.environment.seconds:.3f}"}
    suites = Element("testsuites", {key: value for key, value in suite.attrib.items() if key != "skipped"})
    suites.append(suite)
    ElementTree.indent(suites)
    document = ElementTree.tostring(suites, encoding="us-ascii").decode()
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + defuse_markup(document) + "\n"
