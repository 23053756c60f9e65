"""Reads a sampled reply: as text for an environment, or as a message with its reasoning and tool calls."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import ResponseTemplate

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.delimiters import end_token_ids
from nemo_rl.data.chat.marks import REASONING_FIELDS
from nemo_rl.data.chat.response_templates import CALLS, THINK, Spec, response_template
from nemo_rl.data.chat.templates import MARK, QUESTION, Template, Tools, probe_call, probe_result, probe_tool
from nemo_rl.data.chat.tokenizer import Tokenizer, load_response, special_tokens
from nemo_rl.data.formats.messages import Message, as_structure, as_text
from nemo_rl.data.readers.rows import BadRow

logger = logging.getLogger(__name__)

_PROMPT_END = 200
"""Enough of a prompt's last characters to hold the generation prompt."""


class ReplyParser:
    """Reads replies with the recipe's response template, or the tokenizer's, or one that suits the chat template.

    Attributes:
        ends: the ids that end a turn.
    """

    def __init__(self, tokenizer: Tokenizer, policy: PolicyConfig) -> None:
        settings, self._key = policy.tokenizer, policy.key("tokenizer")
        self._tokenizer, self._template = tokenizer, Template(tokenizer, settings.chat_template_kwargs)
        self.ends = set(end_token_ids(tokenizer, settings.chat_template_kwargs))
        added = self._template.added_tokens
        special = {
            token: added[token] for token in {*special_tokens(tokenizer), *tokenizer.all_special_tokens} & {*added}
        }

        written = (self._template.native_calls or list)([QUESTION, probe_call(MARK), probe_result(".")])
        answered, called, plain = (
            self._template.attempt(messages, [probe_tool()]) or ""
            for messages in (written, written[:2], [QUESTION, {"role": "assistant", "content": MARK}])
        )
        form = next((name for name, (marker, _) in CALLS.items() if re.search(marker, answered)), None)
        chosen = settings.response_template or getattr(tokenizer, "response_template", None) or form
        self._guessed, self._given = not chosen, isinstance(chosen, dict)
        markers = THINK[1] if settings.think_tags else str(tokenizer.chat_template)
        self._spec: Spec = chosen if isinstance(chosen, dict) else response_template(chosen or "hermes", markers)

        def named_in(spec: object) -> set[int]:
            text = str(spec).replace("\\", "")
            return {index for token, index in special.items() if token in text}

        fields = self._spec.get("fields", {})
        own = {index for token, index in special.items() if called.count(token) > plain.count(token)}
        self._of_calls = (own | named_in(fields.get("tool_calls"))) - (named_in(plain) - own)
        self._hidden = ({*special.values()} - named_in(fields) - own) | self.ends
        hidden = sorted((token for token, index in added.items() if index in self._hidden), key=len, reverse=True)
        self._hidden_text = re.compile("|".join(map(re.escape, hidden)) or "(?!)")

    def text(self, ids: Sequence[int]) -> str:
        """Return a reply's text without special tokens, except that a reply with a tool call keeps its delimiters."""
        if not self._of_calls or self._of_calls.isdisjoint(ids):
            return str(self._tokenizer.decode(np.array(ids, int), skip_special_tokens=True))
        return self.marked_text(ids)

    def marked_text(self, ids: Sequence[int]) -> str:
        """Return a reply's text with those special tokens that mark its parts, which is what `parse` reads."""
        return self.decode([token for token in ids if token not in self._hidden])

    def as_marked(self, text: str) -> str:
        """Remove from a reply that a chat template has written the special tokens that `marked_text` leaves out."""
        return self._hidden_text.sub("", text)

    def decode(self, ids: Sequence[int]) -> str:
        # An array, because in a list transformers checks the type of each id, which takes longer than decoding it.
        return str(self._tokenizer.decode(np.array(ids, int), clean_up_tokenization_spaces=False))

    def parse(self, text: str, prompt: str, tools: Tools) -> Message:
        """Return the message in a reply's `marked_text`. `prompt` is the text before it, which may open its reasoning.

        The message has `content`, and may have `reasoning_content` and `tool_calls`. Each call is a `name`, `arguments`
        as JSON text, and an `id` if the model wrote one. Calls stay in the content if they are malformed or there are
        no `tools`.
        """
        prefix = prompt if self._given else prompt[-_PROMPT_END:]
        templates = [self._with_calls] if tools else []
        if (
            not tools or self._without_calls.implicit
        ):  # With no field for leftover text, it would drop a malformed call.
            templates.append(self._without_calls)
        for template in templates:
            with suppress(Exception):  # A reply may hold anything, and the parsers raise errors of many kinds.
                return _message(parse_response(text, template, prefix=prefix, tools=list(tools or ())), text, tools)
        return {"content": text}

    @property
    def reads_think_tags(self) -> bool:
        return THINK[1] in str(self._spec["fields"])

    @cached_property
    def _with_calls(self) -> ResponseTemplate:
        if self._guessed:
            logger.warning(
                "The chat template writes tool calls in no form that is known, so replies are read in the Hermes form, "
                '<tool_call>{"name": ..., "arguments": ...}</tool_call>; %s.response_template can name another',
                self._key,
            )
        return self._compiled(self._spec["fields"])

    @cached_property
    def _without_calls(self) -> ResponseTemplate:
        fields = {name: field for name, field in self._spec["fields"].items() if name != "tool_calls"}
        return self._compiled(fields or {"content": {}})

    def _compiled(self, fields: dict[str, Spec]) -> ResponseTemplate:
        return load_response(self._spec | {"defaults": {}, "fields": fields}, "the tokenizer's response_template")


def _message(parsed: dict[str, Any], text: str, tools: Tools) -> Message:
    content = str(parsed.get("content", "")).strip()
    message: Message = {"content": text if content == text.strip() else content}
    if reasoning := str(next(filter(None, map(parsed.get, REASONING_FIELDS)), "")).strip():
        message["reasoning_content"] = reasoning
    if "tool_calls" in parsed:
        functions = _flat([call.get("function", call) for call in _flat(parsed["tool_calls"])])
        if not functions:
            raise ValueError("an empty list of calls")
        message["tool_calls"] = [_call(function, tools) for function in functions]
    return message


def _flat(value: Any) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list) else [value]


def _call(function: dict[str, Any], tools: Tools) -> dict[str, Any]:
    name, arguments = function["name"], function.get("arguments", function.get("parameters"))
    arguments = json.loads(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and a mapping of arguments")
    text = json.dumps(_with_structures(arguments, name, tools), ensure_ascii=False, allow_nan=False)
    # The call must be one that a request can bring back: not nested too deeply, and with no half of a character.
    as_structure(as_text(text, ""), "")
    return {"name": as_text(name, ""), "arguments": text, "id": function.get("id")}


def _with_structures(arguments: dict[str, Any], name: str, tools: Tools) -> dict[str, Any]:
    """Parse the objects and arrays that transformers leaves as text: under a `$ref`, or written as Python literals."""
    parsed = dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, str) and value.startswith(("{", "[")):
            with suppress(BadRow, LookupError, AttributeError, TypeError):  # The schema may be missing, or anything.
                functions = {own["name"]: own for tool in tools or () for own in [tool.get("function", tool)]}
                schema = functions[name]["parameters"]["properties"][key]
                kinds = str([own.get("type", own.get("$ref") and "object") for own in schema.get("anyOf", [schema])])
                if "string" not in kinds and ("object" in kinds or "array" in kinds):
                    parsed[key] = as_structure(value, key)
    return parsed
