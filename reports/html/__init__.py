"""One self-contained page for a reviewer."""

from kaudit.reports.html.page import render_html

__all__ = ["render_html"]
