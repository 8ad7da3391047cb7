"""`kaudit.toml` and `[tool.kaudit]`."""
