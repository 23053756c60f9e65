"""The exceptions that the command line reports without a traceback, and helpers that quote text in messages."""

from nemo_rl.redaction import redact


class UserError(Exception):
    """A mistake in the user's input. The message names the key or the file and line, the value and the fix."""


class RunError(Exception):
    """A run cannot continue although its input was valid, as after a dead worker, divergence or a full disk."""


class UnavailableError(UserError):
    """A model, tokenizer or dataset may well exist on the Hub, but this machine cannot fetch it."""


class Terminated(KeyboardInterrupt):
    """A second SIGTERM has ended the run without a save."""


def printable(text: str) -> str:
    """Hide the secrets in a text, and escape its control characters so that a terminal cannot act on them."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in redact(text))


def shortened(text: str, limit: int) -> str:
    """Replace the middle of a text that is longer than `limit` characters with an ellipsis."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-(limit // 2) :]}"


def one_line(text: str, limit: int) -> str:
    """Make a text safe to print on one line, with about `limit` characters at most."""
    return shortened(printable(text).replace("\n", "\\n"), limit)
