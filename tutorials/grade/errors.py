"""The one error that the command shows without a traceback."""


class InputError(Exception):
    """Raised for an unusable option or file from the teacher. The message says how to fix it."""
