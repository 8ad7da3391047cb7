"""Inside a worker: runs one of a library's own tests, and finds what it compares. The judge imports `records.py`."""
