"""Inside a worker: runs a benchmark script, records how it times, and extracts the calls that it times (its arms).

The judge imports nothing from here. It reads and writes the records of `ipc/traces.py` and `ipc/recovery_plans.py`.
"""
