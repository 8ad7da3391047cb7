"""Faults in the results of a kernel."""
