"""Faults in a benchmark script."""
