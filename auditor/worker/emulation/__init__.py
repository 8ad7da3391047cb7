"""Runs code that was written for `cuda` on the CPU, inside a worker. It shows results and ordering, never speed."""
