class OpidError(Exception):
    """A fault that the user can fix. The message names the cause and the fix, and is shown without a traceback."""


class Fault(Exception):
    """The set-up failed in one episode: its environment or its endpoint raised or hung. The policy is not to blame."""
