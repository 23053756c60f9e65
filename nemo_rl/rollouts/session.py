"""Answers an episode's chat requests with the generator, and records each call's ids for training."""

import asyncio
import base64
import bisect
import hashlib
import json
import logging
import math
import re
from array import array
from collections import Counter
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from typing import Any

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import Tokenizer
from nemo_rl.data.examples import Prompt, Unusable
from nemo_rl.data.formats.images import TAG
from nemo_rl.data.formats.messages import Message
from nemo_rl.data.readers.rows import BadRow
from nemo_rl.generation.interface import Completion, Generator, PromptTooLong, Request, Sampling
from nemo_rl.generation.stopping import cut_at
from nemo_rl.rollouts.chat import ChatError, ChatReply, ChatRequest
from nemo_rl.rollouts.context import Context, ContextBuilder, Turn
from nemo_rl.rollouts.tree import Call

logger = logging.getLogger(__name__)

_CALL_ID = re.compile("[A-Za-z0-9]{9}")
"""The only ids that Mistral's templates accept."""


class ChatModel:
    """What the sessions of a run share. `add_bos` is the recipe's `data.add_bos`."""

    def __init__(
        self, policy: PolicyConfig, tokenizer: Tokenizer, generator: Generator, add_bos: bool | None = None
    ) -> None:
        self.policy, self.tokenizer, self.generator = policy, tokenizer, generator
        self.contexts = ContextBuilder(policy, tokenizer, add_bos)
        self._warned = False

    def sampling(self, asked: dict[str, Any], fixed: Sampling | None) -> Sampling:
        """Return the settings to draw with: `fixed` if there are any, and otherwise those that were `asked` for."""
        asked = {name: value for name, value in asked.items() if value is not None}
        if fixed is None:
            return _checked(asked)
        if not self._warned and (ignored := [name for name in asked if asked[name] != asdict(fixed).get(name)]):
            self._warned = True
            logger.warning(
                f"An agent's own {', '.join(ignored)} is ignored, because training needs replies that are drawn with "
                f"the recipe's seed and {self.policy.key('generation')} settings"
            )
        return fixed

    def context(self, request: ChatRequest, turns: list[Turn]) -> Context:
        """Return what the model reads for a request that comes after `turns`, or raise `ChatError`."""
        try:
            return self.contexts.build(request, turns)
        except (BadRow, Unusable) as error:
            raise ChatError(f"the request cannot be used: {': '.join(map(str, error.args))}") from error
        except RecursionError as error:
            raise ChatError("the request is nested too deeply; flatten its tools or arguments") from error

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self.context(request, []).ids)


@dataclass(frozen=True)
class _Finished:
    place: tuple[int, bytes, int]
    call: Call
    exchange: tuple[ChatRequest, ChatReply]
    turn: Turn


class Session:
    """One episode's calls of the model. Several may be under way at once, on one event loop.

    With `sampling` None, each request chooses its own settings and seed.

    Attributes:
        submitted: the generator's futures. An engine cannot drop a request, so they outlast a call that is cancelled.
    """

    def __init__(self, model: ChatModel, seed: int, sampling: Sampling | None) -> None:
        self._model, self._seed, self._sampling = model, seed, sampling
        self._finished: list[_Finished] = []
        self._repeats: Counter[bytes] = Counter()
        self.submitted: list[Future[list[Completion]]] = []

    @property
    def calls(self) -> list[Call]:
        """The finished calls. Each comes after those that had finished when it began; the rest go by their content."""
        return [finished.call for finished in self._finished]

    @property
    def exchanges(self) -> list[tuple[ChatRequest, ChatReply]]:
        """The same calls as messages."""
        return [finished.exchange for finished in self._finished]

    async def chat(self, request: ChatRequest) -> ChatReply:
        """Sample a reply, or raise `ChatError`. A call that is refused or cancelled is not recorded."""
        model, request = self._model, replace(request, messages=list(request.messages))
        sampling = model.sampling(request.sampling, self._sampling)
        context = model.context(request, [finished.turn for finished in self._finished])
        room = model.policy.max_total_sequence_length - len(context.ids)
        if request.max_tokens is not None and request.max_tokens < 1:
            raise ChatError(f"max_tokens is {request.max_tokens}; it must be at least 1")
        limit = min(room, request.max_tokens or room, model.policy.generation.max_new_tokens or room)
        stops = [stop for stop in request.stop if stop]

        # A seed depends on what is asked and how often it has been, and so not on the order of unlike requests.
        digest = _digest(array("q", context.ids).tobytes(), *(image.file for image in context.images), limit, stops)
        place = self._finished[-1].place[0] + 1 if self._finished else 0, digest, self._repeats[digest]
        self._repeats[digest] += 1
        own = request.sampling.get("seed") if self._sampling is None else None
        name = _digest(digest, *((self._seed, place[2]) if own is None else (own,)))

        asked = Request(context.ids, [int.from_bytes(name)], limit, context.images)
        try:
            future = model.generator.submit(asked, sampling)
        except PromptTooLong as error:
            message = f"This model's maximum context length is exceeded: {error}"
            raise ChatError(message, "context_length_exceeded") from error
        self.submitted.append(future)
        completion = cut_at(model.tokenizer, (await asyncio.wrap_future(future))[0], stops)
        reply, turn = self._reply(context, completion, stops, name)
        finished = _Finished(place, Call(context.ids, completion, context.images), (request, reply), turn)
        bisect.insort(self._finished, finished, key=lambda each: each.place)
        return reply

    def _reply(self, context: Context, completion: Completion, stops: list[str], name: bytes) -> tuple[ChatReply, Turn]:
        contexts, ids = self._model.contexts, completion.token_ids
        text, whole = contexts.parser.marked_text(ids), contexts.parser.decode(ids) if stops else ""
        stop = min((stop for stop in stops if stop in text and stop in whole), key=text.index, default=None)
        text = text if stop is None else text[: text.index(stop)]
        message: Message = {"role": "assistant"} | contexts.parser.parse(text, context.text, context.tools)
        finish_reason = completion.finish_reason
        if functions := message.pop("tool_calls", None):
            message["tool_calls"] = _with_ids(functions, context.text, name)
            message["content"] = message["content"] or None
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        turn = contexts.turn(context, message, ids, None if stop is None else text)
        return ChatReply(message, finish_reason, len(context.ids), len(ids), stop), turn


def first_request(prompt: Prompt) -> ChatRequest:
    """Return the request that asks for a reply to a data row's messages, with the row's tools and images."""
    files, messages = [image.file for image in prompt.images], []
    for message in map(dict, prompt.messages):
        if files and message["role"] != "assistant" and TAG in message["content"]:
            first, *rests = message["content"].split(TAG, len(files))
            message["content"] = [{"type": "text", "text": first}]
            for rest in rests:
                url = f"data:application/octet-stream;base64,{base64.b64encode(files.pop(0)).decode()}"
                message["content"] += [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": rest}]
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": function | {"arguments": json.dumps(function["arguments"], default=str)}}
                for call in message["tool_calls"]
                for function in [call["function"]]
            ]
        messages.append(message)
    return ChatRequest(messages, prompt.tools)


def _with_ids(functions: list[dict[str, Any]], prompt: str, name: bytes) -> list[Message]:
    """Give each call an id: the model's own if it has written a new one, as Mistral's do, or else a repeatable one."""
    calls: dict[str, Message] = {}
    for index, function in enumerate(functions):
        own = str(function.pop("id"))
        if not _CALL_ID.fullmatch(own) or own in calls or own in prompt:
            own = _digest(name, index).hex()[:9]
        calls[own] = {"id": own, "type": "function", "function": function}
    return list(calls.values())


def _checked(asked: dict[str, Any]) -> Sampling:
    temperature, top_k, top_p = asked.get("temperature", 1.0), asked.get("top_k", 0), asked.get("top_p", 1.0)
    if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
        raise ChatError(f"temperature is {temperature!r:.40}; it must be a number, 0 or more")
    if not (isinstance(top_p, int | float) and 0 < top_p <= 1):
        raise ChatError(f"top_p is {top_p!r:.40}; it must be above 0 and at most 1")
    if not (isinstance(top_k, int) and -1 <= top_k < 2**31):
        raise ChatError(f"top_k is {top_k!r:.40}; it must be a number of tokens, or 0 for all")
    return Sampling(float(temperature), top_k if top_k > 0 else None, float(top_p))


def _digest(*parts: object) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii([part]).encode())
    return digest.digest()
