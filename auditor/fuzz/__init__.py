"""Recipes for inputs, and the search for one that breaks a kernel."""
