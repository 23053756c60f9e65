"""Failures that the command line reports in a few lines, with no traceback."""


class UserError(Exception):
    """A mistake in the user's input. The message names the key or the file and line, the value and the fix."""


class RunError(Exception):
    """A run that cannot go on although its input was sound: a dead worker, a diverged model, a full disk."""


class UnavailableError(UserError):
    """A model, tokenizer or dataset on the Hub that may well exist, but that this machine cannot fetch."""
