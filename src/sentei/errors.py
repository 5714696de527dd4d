"""The errors that a user can cause."""


class SenteiError(Exception):
    """The base of every error that a user can cause. Its message names the cause."""


class UnsupportedError(SenteiError):
    """The model needs something that sentei cannot do correctly."""
