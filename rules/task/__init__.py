"""Faults in the definition of a problem."""
