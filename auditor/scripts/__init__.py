"""Audits the author's own benchmark scripts. `audit.py` gives the order of the steps."""
