"""Failures that the command line reports in a few lines, with no traceback, and how messages quote text."""


class UserError(Exception):
    """A mistake in the user's input. The message names the key or the file and line, the value and the fix."""


class RunError(Exception):
    """A run that cannot go on although its input was sound: a dead worker, a diverged model, a full disk."""


class UnavailableError(UserError):
    """A model, tokenizer or dataset on the Hub that may well exist, but that this machine cannot fetch."""


def printable(text: str) -> str:
    """Text from a model or a data file, with nothing left that a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def shortened(text: str, limit: int) -> str:
    """Both ends of a text that is longer than `limit`."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-(limit // 2) :]}"


def one_line(text: str, limit: int) -> str:
    return shortened(printable(text).replace("\n", "\\n"), limit)
