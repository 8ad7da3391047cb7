"""An audit in order: find the tasks, read the source, run it, decide, and write the report."""
