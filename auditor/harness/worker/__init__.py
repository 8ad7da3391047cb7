"""Runs inside the sandbox, beside audited code. The judge believes nothing that it says unchecked."""
