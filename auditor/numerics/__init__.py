"""Pure functions that compare tensors."""
