"""Takes secrets out of text. `nemo_rl.config.secrets` decides which values of a recipe are secrets."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

HIDDEN = "<hidden-secret>"
STAND_IN = re.compile(rf"{HIDDEN}|\$\{{oc\.env:\w+\}}")
MIN_LENGTH = 6
"""A shorter secret is hidden at its own key only, because elsewhere it would match by chance."""

RECOGNISABLE = re.compile(
    r"""://[^\s/:@]*:(?!\d+/)([^\s"']{1,512})@      # a password in a URL
    | https?://([\w-]{12,512})@                     # a token in place of its user
    | \bBearer\ (?![A-Za-z]+(?![\w+/=-]))([\w.~+/=-]{8,})
    | (?<![\w/-])(?=[\w-]{0,64}[A-Za-z0-9]{16})
      ((?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|nvapi-|xox[abp]-|AKIA|AIza|eyJ)[\w.-]{15,}\w)  # well-known tokens
    """,
    re.VERBOSE,
)
"""Matches the secrets that show what they are, each in the last group that took part in the match."""

_ELLIPSIS = re.compile(r"( … |…|\.\.\.)")
_known: dict[str, str] = {}


def remember(stand_ins: Mapping[str, str]) -> None:
    """Have `redact` replace each secret by its stand-in from now on, also where it has been quoted or URL-encoded."""
    for secret, stand_in in stand_ins.items():
        escaped = repr(secret)[1:-1], json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]
        encoded = quote(secret, safe="", errors="replace"), unquote(secret)
        _known.update({form: stand_in for form in (secret, secret.strip(), *escaped, *encoded)})


def substitute(text: str, stand_ins: Mapping[str, str]) -> str:
    """Replace each secret by its stand-in. One of under 12 characters may be a word, and must stand alone."""
    present = sorted((secret for secret in stand_ins if len(secret) >= MIN_LENGTH and secret in text), key=len)
    patterns = [re.escape(own) if len(own) >= 12 else rf"(?<![^\W_]){re.escape(own)}(?![^\W_])" for own in present]
    patterns = [*patterns[::-1], STAND_IN.pattern]  # a stand-in stays whole, though a secret may be one of its words
    return re.sub("|".join(patterns), lambda match: stand_ins.get(match[0], match[0]), text) if present else text


def redact(text: str) -> str:
    """Return a message without the secrets that are remembered or recognisable."""
    known = _known.copy()
    pieces = _ELLIPSIS.split(substitute(text, known))
    for at in range(1, len(pieces), 2):  # the message may have been shortened in the middle of a secret
        for secret in known:
            sizes = range(len(secret) - 1, 3, -1)
            if size := next((size for size in sizes if pieces[at - 1].endswith(secret[:size])), 0):
                pieces[at - 1] = pieces[at - 1][:-size] + HIDDEN
            if size := next((size for size in sizes if pieces[at + 1].startswith(secret[-size:])), 0):
                pieces[at + 1] = HIDDEN + pieces[at + 1][size:]
    return RECOGNISABLE.sub(_without_secret, "".join(pieces))


def _without_secret(match: re.Match[str]) -> str:
    start, end = (at - match.start() for at in match.span(match.lastindex or 0))
    return match[0] if "${" in match[0] else match[0][:start] + HIDDEN + match[0][end:]
