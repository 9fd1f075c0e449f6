"""The error that the command line shows as one plain message."""


class CommandError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""
