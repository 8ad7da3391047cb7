"""The rules, one a file, and the scan that applies the static ones."""
