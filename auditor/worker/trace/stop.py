"""How a script is ended before its last line."""


class Stop(BaseException):
    """Ends a script from outside. No `except Exception` holds it up."""
