"""Untrusted: all that runs in one process with audited code. The judge imports none of it."""
