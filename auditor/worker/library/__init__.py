"""Inside a worker: runs one of a library's own tests, and finds the tensors that it compares.

The judge imports nothing from here. It reads and writes the records of `ipc/library_runs.py`.
"""
