"""Starts, confines, freezes and ends worker processes."""
