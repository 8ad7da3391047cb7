"""Follows Python code with symbolic values and records what it would do."""
