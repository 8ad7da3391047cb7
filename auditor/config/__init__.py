"""kaudit's configuration, read from `kaudit.toml` or from `[tool.kaudit]` in `pyproject.toml`."""
