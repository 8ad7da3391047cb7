"""Runs a benchmark script, records how it times, and lifts its arms out for the judge."""
