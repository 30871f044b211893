"""Errors that are the user's to fix."""


class UsageError(ValueError):
    """A mistake in settings, data or arguments. The message is one line, with the cause and the fix."""
