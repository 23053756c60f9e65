"""Finds the secrets in a recipe, and makes the copy of it that may be stored. docs/configuration.md has the rules.

In that copy a secret that an environment variable holds is `${oc.env:NAME}`, and any other is `HIDDEN`.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_rl import redaction
from nemo_rl.config.tree import Key
from nemo_rl.redaction import HIDDEN, MIN_LENGTH, STAND_IN

# These are searched for in a name that has been put in the form `_x_api_key_`.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|_secrets?_|credential|authori[sz]ation|_auth_(header_)?$|_cookies?_|_bearer_|^_token_$"
    r"|(api|access|secret|private|auth|subscription)_?keys?_|(api|access|auth|refresh|session|hf|hub)_?tokens?_"
)
_UNCLEAR_NAME = re.compile(r"(key|token|_pass|_pwd?|_pat|_sig|_signature|_jwt)_(\d+_)?$|_headers_$")
_HARMLESS_NAME = re.compile(
    r"_(file|path|dir|env|var|name|url|type|mode|accept|user_agent)_$"
    r"|_(bos|eos|pad|unk|sep|cls|mask|start|stop|end)_token_$"
    r"|_(input|output|prompt|chosen|rejected|chat|system|tool|image|problem|solution|answer|text|label)_key_$"
)
_WORDS = re.compile(r"[A-Z]?[a-z]{1,14}([_.][a-z]{1,14})*(_?\d)?|[-+.\de]+")
_COLUMN = re.compile(r"[A-Z]?[a-z]{1,14}([_.][A-Z]?[a-z]{1,14}|[A-Z][a-z]{2,14})*")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(--[\w-]{1,64} |[\w-]{1,64}["']? ?[=:])"""
    r"""(?= *["']?(?:(?i:Bearer|Basic|Token) )?+([^\s&;,"'{}[\]]{4,4096}))"""
)
_PASSED_ON = {"kwargs", "cfg", "env_vars", "task_config", "url", "tracking_uri"}
_PASSED_ON |= {"vllm_kwargs", "sglang_kwargs", "trtllm_kwargs", "agent_command", "mcp_servers"}
_PASSED_ON |= {"verifiers", "openenv", "nemo_gym", "packages", "extra_body"}
"""The keys whose values go to a user's code, a library or a server, so that nothing is known of their meaning."""


class Secrets:
    """The secrets of a resolved recipe and of the environment. From construction on, no message shows them.

    `typed` is the same recipe before its interpolations were resolved.
    """

    def __init__(self, resolved: Any = None, typed: Any = None) -> None:
        values, written = list(_scalars(resolved)), {text for _, text in _scalars(typed)}
        models = {text for key, text in values if key[-1] == "model_name"}
        read = {name for text in written for name in re.findall(r"oc\.env:\s*['\"]?(\w+)", text)}
        passed_on = [text for key, text in values if _PASSED_ON.intersection(key)]
        self._stand_ins: dict[str, str] = {}
        variables: dict[str, str] = {}
        for name, text in sorted(os.environ.items(), key=lambda item: item[0] in read):
            if not text or text in models or not re.fullmatch(r"\w+", name):
                continue
            reference = f"${{oc.env:{name}}}"
            if name in read:
                variables[text] = reference
            # Whatever the variable is called, what a user's code gets from it may be a secret.
            unclear = name in read and len(text) >= 8 and text not in written and any(text in own for own in passed_on)
            parts = [text[span] for span in _spans((name,), text)]
            self._stand_ins |= dict.fromkeys(parts, HIDDEN)
            if parts or (unclear and not _is_path(text) and not re.fullmatch(r"[-+.\de]+", text)):
                self._stand_ins[text] = reference
        for key, text in values:
            for secret in (text[span] for span in _spans(key, text)):
                inside = {own: name for own, name in variables.items() if own in secret and len(own) >= MIN_LENGTH}
                self._stand_ins |= inside
                rest = redaction.substitute(secret, dict.fromkeys(inside, ""))
                if secret in variables or not inside or len(rest) >= 8:
                    self._stand_ins[secret] = variables.get(secret) or self._stand_ins.get(secret, HIDDEN)
        self.references = set(self._stand_ins.values()) - {HIDDEN}
        """The stand-ins that are interpolations."""
        redaction.remember(self._stand_ins)

    def hidden(self, node: Any, key: Key = ()) -> Any:
        """Return a copy of a recipe, or of other plain data, with a stand-in for each secret."""
        if isinstance(node, dict):
            return {name: self.hidden(value, (*key, name)) for name, value in node.items()}
        if isinstance(node, list):
            return [self.hidden(item, (*key, name)) for name, item in _items(node)]
        if not _may_be_secret(node) or key[-1:] == ("model_name",):  # an export finds an adapter's base by this name
            return node
        text = redaction.substitute(str(node), self._stand_ins)
        for span in reversed(_spans(key, text)):
            text = text[: span.start] + self._stand_ins.get(text[span], HIDDEN) + text[span.stop :]
        return node if text == str(node) else text


def remember_arguments(words: Sequence[str]) -> None:
    """Keep the secrets in command-line arguments out of messages, however malformed the arguments are."""
    pairs = [word.partition("=")[::2] for word in words]
    apart = itertools.pairwise(word for word in words if word != "=")
    pairs += [(name, word) for name, word in apart if re.fullmatch(r"[\w.+-]+[=:]?", name) and "=" not in word]
    Secrets([list(words), *({name.rpartition(".")[2]: text.strip(" '\"")} for name, text in pairs)])


def _scalars(node: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Yield the key and the text of each value that could be a secret."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else _items(node):
            yield from _scalars(child, (*key, name))
    elif _may_be_secret(node):
        yield key, str(node)


def _items(items: list[Any]) -> Iterator[tuple[str | int, Any]]:
    """Yield each item with its position or, in a list of a program's arguments, with the `--flag` before it."""
    for index, (before, item) in enumerate(itertools.pairwise([None, *items])):
        flagged = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before) and not str(item).startswith("--")
        yield str(before) if flagged else index, item


def _may_be_secret(value: Any) -> bool:
    return (isinstance(value, str) and bool(value)) or (type(value) is int and value >= 10 ** (MIN_LENGTH - 1))


def _spans(key: Key, text: str) -> list[slice]:
    """Return the places of the secrets in the value of `key`, in order. Stand-ins are passed over."""
    text = STAND_IN.sub(lambda match: "\0" * len(match[0]), text)
    names = [name for name in key[2 if key[:1] == ("env",) else 0 :] if isinstance(name, str)]  # not an environment's
    start = scheme.end() if (scheme := re.match(r"(?i)(Bearer|Basic|Token) +", text)) else 0
    found = [match.span(match.lastindex or 0) for match in redaction.RECOGNISABLE.finditer(text)]
    if _is_secret(names, text[start:]):
        found.append((start, len(text)))
    elif not any(re.search("template|prompt|reward_function|class_path", name) for name in names[-1:]):
        found += [match.span(2) for match in _ASSIGNMENT.finditer(text) if _is_secret([match[1]], match[2])]
    spans: list[slice] = []
    for start, stop in sorted(found, key=lambda span: (span[0], -span[1])):
        if "\0" not in text[start:stop] and not (spans and start < spans[-1].stop):
            spans.append(slice(start, stop))
    return spans


def _is_secret(names: Sequence[str], text: str) -> bool:
    """Judge a whole value by its own name, which is the last of `names`, and by those of the mappings around it."""
    names = ["_".join(["", *re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name), ""]).lower() for name in names]
    if not names or _HARMLESS_NAME.search(names[-1]) or ("token" in names[-1] and re.fullmatch(r"<.+>|\[.+\]", text)):
        return False
    if any(_SECRET_NAME.search(name) for name in names):
        return not _is_path(text)
    if names[-1].endswith("_key_") and _COLUMN.fullmatch(text):
        return False
    unclear = _UNCLEAR_NAME.search(names[-1]) or any(name.endswith("_headers_") for name in names)
    return bool(unclear and re.fullmatch(r"[!-~]{8,}", text) and not _WORDS.fullmatch(text) and not _is_path(text))


def _is_path(text: str) -> bool:
    return "/" in text and os.path.exists(os.path.expanduser(text.replace("\0", "")))
