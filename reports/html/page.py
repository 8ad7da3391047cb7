"""Fills the templates."""

import base64
import hashlib
import re
import shlex
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from kaudit.auditor.model import Result
from kaudit.reports import checklist, figures, phrases, ranking, scope, scripts, summary
from kaudit.reports.escaping import visible
from kaudit.reports.html import derived, diffs, filters, highlight, links, plots, roofline_plot, script_plots

_PACKAGE = "kaudit.reports.html"
_HELPERS = (
    checklist,
    derived,
    diffs,
    figures,
    filters,
    highlight,
    links,
    phrases,
    plots,
    ranking,
    roofline_plot,
    scope,
    script_plots,
    scripts,
    summary,
)


def render_html(result: Result) -> str:
    return _render("page.html", result, filters.stylesheet(result.findings))


def render_index(result: Result) -> str:
    return _render("index.html", result)


def _render(template: str, result: Result, own_styles: str = "") -> str:
    stylesheet = (files(_PACKAGE) / "report.css").read_text(encoding="utf-8") + own_styles
    # The policy admits this one stylesheet by its hash, so no template may use a `style` attribute.
    digest = base64.b64encode(hashlib.sha256(stylesheet.encode()).digest()).decode()
    page = _templates().get_template(template)
    findings = summary.worst_first(result.findings)
    return page.render(
        result=result,
        comparisons=derived.failures_first(result.comparisons),
        findings=findings,
        anchors=links.finding_anchors(findings),
        checks=checklist.checks(result),
        traced=scripts.worst_first(result.scripts),
        gaps=summary.gaps(result.not_checked),
        stylesheet=stylesheet,
        stylesheet_digest=digest,
    )


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=_made_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for module in _HELPERS:
        templates.globals[module.__name__.rpartition(".")[2]] = module
    templates.filters["code_spans"] = _code_spans
    templates.filters["quoted"] = shlex.quote
    return templates


def _code_spans(text: str) -> Markup:
    """Backticks become code. Every piece is escaped, so the text stays text."""
    pieces = enumerate(re.split(r"`([^`\n]+)`", visible(text, keep="\n\t")))
    return Markup().join(Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in pieces)


def _made_visible(value: object) -> object:
    """Runs on every expression, before escaping, which alone would let a bidi override reorder the page."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return visible(value, keep="\n\t")
    return value
