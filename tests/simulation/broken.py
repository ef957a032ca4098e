"""The error that every check raises."""


class Broken(Exception):
    """A promise is broken."""
