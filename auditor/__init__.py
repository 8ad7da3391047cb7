"""Audits kernel benchmarks."""
