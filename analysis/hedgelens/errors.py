"""The package's exception types."""


class HedgelensError(Exception):
    """An error that the user can fix. The command line prints it without a traceback."""


class InputError(HedgelensError, ValueError):
    """An invalid file, setting or argument."""
