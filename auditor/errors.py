"""The one error that callers are meant to catch."""


class UsageError(Exception):
    """Bad input. The message names the file and the cause, and is fit to show as it is."""
