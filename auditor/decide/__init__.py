"""Pure functions from findings and runs to a verdict."""
