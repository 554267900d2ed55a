"""The one exception that is meant for the user's eyes."""


class MulliganError(Exception):
    """One line that says what happened and what to do. It is printed without a traceback."""
