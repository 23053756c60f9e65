"""Turns an episode's requests into token ids, reusing the ids of the earlier calls that they continue.

A request is always rendered whole, so its text is the chat template's. If that text begins with an earlier call's
prompt and goes on with that call's reply, in whatever form, the call's ids stand for both, and only the rest is
tokenised.
"""

import functools
import json
import logging
import uuid
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_rl.batch import Image
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.conversations import bos_to_add
from nemo_rl.data.chat.delimiters import Delimiters
from nemo_rl.data.chat.marks import REASONING_FIELDS
from nemo_rl.data.chat.replies import ReplyParser
from nemo_rl.data.chat.response_templates import THINK
from nemo_rl.data.chat.splicing import Splicer, surely_over
from nemo_rl.data.chat.templates import MARK, QUESTION, Template, Tools, probe_call, probe_tool
from nemo_rl.data.chat.tokenizer import Tokenizer, processor_of
from nemo_rl.data.formats.images import MAX_IMAGES, read_data_url
from nemo_rl.data.formats.messages import Message, as_turns
from nemo_rl.rollouts.chat import ChatError, ChatRequest

logger = logging.getLogger(__name__)

_REPLY = uuid.uuid4().hex
"""A placeholder for a reply, which shows where the template ends it."""

type _Placed = dict[tuple[str, ...], tuple[str, list[Image]]]
"""By a message's content and its images' URLs: the content with the images' placeholder text, and the images."""


@dataclass(frozen=True)
class Context:
    """What the model reads for one request.

    Attributes:
        text: the chat template's text. `ids` differ from it only in the form of the model's own replies.
        size, history: the number of the request's messages, and a hash of what they say.
        placed: the messages' decoded images, which a later request is likely to repeat.
    """

    ids: list[int]
    images: tuple[Image, ...]
    text: str
    tools: Tools
    size: int
    history: int
    placed: _Placed


@dataclass(frozen=True)
class Turn:
    """A finished call, as a later request may continue it.

    Attributes:
        message: the reply, as `ContextBuilder.normalised` gives it.
        ids: the sampled ids that the reply stands for, which leave out a stop string.
        rest: the reply's text in the token that began a stop string.
        text: the text of `ids`, or None if it would be taken for other ids.
    """

    context: Context
    message: Message
    ids: list[int]
    rest: str
    text: str | None

    def likeness(self, message: Message) -> int:
        """Return 0 if `message` says something else, and more the more of this reply's ids and reasoning it has."""
        if _said(message) != _said(self.message):
            return 0
        return 1 + sum(message.get(name) == self.message.get(name) for name in ("tool_calls", "reasoning_content"))


class ContextBuilder:
    """Makes the `Context` of a request under one model's chat template. It holds nothing of any episode."""

    def __init__(self, policy: PolicyConfig, tokenizer: Tokenizer, add_bos: bool | None) -> None:
        self.parser = ReplyParser(tokenizer, policy)
        self._policy, self._processor = policy, processor_of(tokenizer)
        self._template, self._splicer = Template(tokenizer, policy.tokenizer.chat_template_kwargs), Splicer(tokenizer)
        self._delimiters, self._bos = Delimiters(self._template), bos_to_add(tokenizer, add_bos)
        self._special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._limit = policy.max_total_sequence_length - 1  # one token is left for the reply
        # The episodes of a group begin with the same text and images.
        self._encode_whole = functools.lru_cache(32)(lambda text: self._splicer.encode(text, (), self._limit))
        self._place_images = functools.lru_cache(32)(self._with_image_text)

    def build(self, request: ChatRequest, turns: Sequence[Turn]) -> Context:
        """Return the context of a request that comes after `turns`. Raise `ChatError`, `BadRow` or `Unusable`."""
        if surely_over(_characters([request.messages, request.tools]), self._limit):
            raise self._too_long()
        messages, tools, history = self.normalised(request.messages), self._splicer.escape(request.tools) or None, 0
        if not messages:
            raise ChatError("the request has no messages; send at least one")
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.keys().isdisjoint(REASONING_FIELDS):
                # Most clients do not know the field, and send the reply back without it.
                same = [turn for turn in turns if turn.context.history == history and turn.likeness(message)]
                reply = max(same, key=lambda turn: turn.likeness(message)).message if same else {}
                messages[index] = message | {key: reply[key] for key in reply.keys() & {"reasoning_content"}}
            history = hash((history, _said(message)))
        shown, images, placed = self._shown(messages, turns)
        text = self._render(shown, tools)

        known, seen, rest = next(self._continuations(turns, messages, shown, tools, images, text), ([], (), text))
        new = self._splicer.encode(rest, known, self._limit - len(known)) if known else self._encode_whole(text)
        if new is None:
            raise self._too_long()
        if self._processor and images[len(seen) :]:  # The model may have sampled an image's token, so `known` is blank.
            seen += self._processor.locate_images(images[len(seen) :], [-1] * len(known) + new, self._limit)[0]
        return Context(known + new, seen, text, tools, len(messages), history, placed)

    def turn(self, context: Context, message: Message, sampled: list[int], said: str | None) -> Turn:
        """Record a reply. `said` is its text before a stop string, if one has ended it."""
        ids, rest = sampled, ""
        if said is not None:
            while not said.startswith(kept := self.parser.marked_text(ids)):
                ids = ids[:-1]
            rest = self._splicer.escape(said.removeprefix(kept))
        text = self.parser.decode(ids)
        spelt = len(self._splicer.special.findall(text)) != sum(token in self._special for token in ids)
        return Turn(context, self.normalised([message])[0], ids, rest, None if spelt else text)

    def normalised(self, messages: list[Message]) -> list[Message]:
        """Return a request's messages as a data row's would be, with their special tokens escaped."""
        escape = self._splicer.escape
        turns = as_turns([escape(m) | ({} if m.get("content") else {"content": ""}) for m in messages], "", "messages")
        # The arguments have been parsed since, and JSON can spell a special token in other characters.
        return [turn | {"tool_calls": escape(turn["tool_calls"])} if "tool_calls" in turn else turn for turn in turns]

    def _continuations(
        self,
        turns: Sequence[Turn],
        messages: list[Message],
        shown: list[Message],
        tools: Tools,
        images: list[Image],
        text: str,
    ) -> Iterator[tuple[list[int], tuple[Image, ...], str]]:
        """Yield the ids and images of each earlier call that `text` continues, longest first, and the text left."""

        def rank(turn: Turn) -> tuple[int, int, int]:
            return len(turn.context.text), turn.likeness(messages[turn.context.size]), len(turn.ids)

        replies = {index for index, message in enumerate(messages) if message["role"] == "assistant"}
        for turn in sorted((turn for turn in turns if turn.context.size in replies), key=rank, reverse=True):
            before, start = turn.context, len(turn.context.text)
            files = [image.file for image in images[: len(before.images)]]
            if not text.startswith(before.text) or files != [image.file for image in before.images]:
                continue
            if turn.text is not None and text.startswith(turn.text, start):
                yield before.ids + turn.ids, before.images, text[start + len(turn.text) :]
            elif turn.likeness(messages[before.size]) and (end := self._reply_end(turn, shown, tools, text)) >= start:
                written = self._splicer.unescape(self.parser.as_marked(text[start:end]))
                if self._same_reply(turn, self.parser.parse(written, before.text, before.tools)):
                    ids, rest = self._closed(turn, text[end:])
                    yield before.ids + ids, before.images, rest

    def _reply_end(self, turn: Turn, shown: list[Message], tools: Tools, text: str) -> int:
        """Return the offset in `text` at which the template closes this turn's reply, or -1."""
        before, (reply, *after) = shown[: turn.context.size], shown[turn.context.size :]
        if "tool_calls" in reply and self._template.native_calls:
            token = self._delimiters.ending(True, after[0]["role"] if after else "tool")[1]
            return text.find(token, len(turn.context.text)) if token else -1
        fitted = self._template.fit([*before, {"role": "assistant", "content": _REPLY}, *after], tools, explain=True)
        _, found, rest = (self._template.attempt(*fitted, ask=True) or "").rpartition(_REPLY)
        return len(text) - len(rest) if found and text.endswith(rest) else -1

    def _same_reply(self, turn: Turn, parsed: Message) -> bool:
        """Whether the template has written all of a reply, which it has not if it drops the reasoning."""
        (written,) = self.normalised([parsed | {"role": "assistant"}])
        same_reasoning = written.get("reasoning_content") == turn.message.get("reasoning_content")
        return same_reasoning and _said(written) == _said(turn.message)

    def _closed(self, turn: Turn, rest: str) -> tuple[list[int], str]:
        """Join a reply's ids to the template's text after it, so that the turn is closed once, as the template does."""
        ids = turn.ids
        if turn.rest:
            return ids, turn.rest + rest
        if ids and ids[-1] in self.parser.ends and self._splicer.without_sampled_end(rest, ids) == rest:
            ids = ids[:-1]  # gpt-oss samples <|return|>, and reads <|end|> in its place.
        return ids, self._splicer.without_sampled_end(rest, ids)

    def _render(self, shown: list[Message], tools: Tools) -> str:
        text = self._template.render(*self._template.fit(shown, tools, explain=True), ask=True)
        return text if text.startswith(self._bos) else self._bos + text

    def _shown(self, messages: list[Message], turns: Sequence[Turn]) -> tuple[list[Message], list[Image], _Placed]:
        """Return the messages with their images and reasoning where the template looks for them, and the images."""
        if (count := sum(len(message.get("images", ())) for message in messages)) > MAX_IMAGES:
            raise ChatError(f"the request has {count:,} images, more than the limit of {MAX_IMAGES}")
        shown, images, placed = [], [], {}
        earlier = ChainMap(*(turn.context.placed for turn in turns))
        for message in map(dict, messages):
            if given := message.pop("images", None):
                key = message["content"], *(str(one.get("url") if isinstance(one, dict) else one) for one in given)
                message["content"], own = placed[key] = earlier.get(key) or self._place_images(*key)
                images += own
            if message["role"] == "system" and shown and self._drops_later_system:
                message["role"] = "user"
            shown.append(self._with_reasoning(message) if message.get("reasoning_content") else message)
        return shown, images, placed

    def _with_image_text(self, content: str, *urls: str) -> tuple[str, list[Image]]:
        if not self._processor:
            raise ChatError(f"the model takes no images; send text, or set {self._policy.key('is_vlm')}=true")
        files = list(map(read_data_url, urls))
        (message,), images = self._processor.insert_image_text([{"content": content, "images": files}])
        return message["content"], images

    def _with_reasoning(self, message: Message) -> Message:
        field, reasoning = self._delimiters.reasoning_field, message["reasoning_content"]
        if field is None or (field == "content" and not self.parser.reads_think_tags):
            return message
        if field == "content":
            return message | {"content": f"{THINK[0]}{reasoning}{THINK[1]}{message['content']}"}
        if "tool_calls" in message and message["content"] and not self._takes_text_beside_reasoned_call:
            return message | {"content": "", field: f"{reasoning}\n{message['content']}"}
        return message | {field: reasoning}

    @cached_property
    def _drops_later_system(self) -> bool:
        text = self._template.attempt([QUESTION, {"role": "system", "content": MARK}], None, ask=True)
        if drops := text is not None and MARK not in text:
            logger.warning("The chat template drops a system message after the first, so it is sent as the user's")
        return drops

    @cached_property
    def _takes_text_beside_reasoned_call(self) -> bool:
        """gpt-oss may write both, and its template refuses that."""
        call = probe_call(".") | {"content": ".", self._delimiters.reasoning_field or "": "."}
        return self._template.attempt(*self._template.fit([QUESTION, call], [probe_tool()])) is not None

    def _too_long(self) -> ChatError:
        return ChatError(
            f"This model's maximum context length is {self._limit + 1} tokens, and the messages leave no room for a "
            f"reply; shorten them, or raise {self._policy.key('max_total_sequence_length')}",
            "context_length_exceeded",
        )


def _said(message: Message) -> tuple[str, ...]:
    """Return what a normalised message says, without what a client may change in sending it back."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return (
        message["role"],
        message["content"].strip(),
        *(json.dumps(function, sort_keys=True, default=str) for function in functions),
    )


def _characters(value: Any) -> int:
    """Count the characters in nested lists and mappings, except images and reasoning, which may come to few tokens."""
    if isinstance(value, dict):
        return sum(_characters(item) for key, item in value.items() if key not in ("image_url", *REASONING_FIELDS))
    return sum(map(_characters, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0
