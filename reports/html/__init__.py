"""One self-contained page for a reviewer."""

from kaudit.reports.html.page import render_html, render_index

__all__ = ["render_html", "render_index"]
