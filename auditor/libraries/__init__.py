"""Checks a Triton library's results by way of its own tests. docs/libraries.md gives the rules."""
