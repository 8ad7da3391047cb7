"""Faults in the conduct of a kernel."""
