"""One comparison of a candidate with its reference, from start to end."""
