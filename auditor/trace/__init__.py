"""Runs a benchmark script inside a worker, and watches how it times. The judge reads only `records`."""
