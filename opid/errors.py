class OpidError(Exception):
    """A fault that the user can fix. The message names the cause and the fix, and is shown without a traceback."""
