"""Turns findings in benchmark scripts into edits that are known to remove them. It executes nothing."""
