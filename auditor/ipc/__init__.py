"""The plain data that the judge and its workers exchange."""
