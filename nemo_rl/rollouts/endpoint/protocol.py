"""What the protocols share: the checking of a request's body, and the one form that they give to messages."""

import base64
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from nemo_rl.errors import one_line
from nemo_rl.rollouts.chat import ChatError, ChatReply, ChatRequest
from nemo_rl.rollouts.endpoint.store import ResponseStore

type Json = dict[str, Any]

_NEARLY_ZERO = 1e-5


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def data_url(url: str) -> str:
    """Return an image's URL, or raise `ValueError` unless it holds the image itself."""
    if not (header := re.match(r"data:[^,]{1,100};base64,", url)):
        raise ValueError("the endpoint fetches no URL; send the image itself, as data:image/png;base64,...")
    base64.b64decode(url[header.end() :])
    return url


type Many[T] = Annotated[list[T], FailFast()]
type Parts[T] = Annotated[list[T], FailFast(), BeforeValidator(_as_parts)]
"""A message's content, where a string stands for one text part."""
type DataUrl = Annotated[str, AfterValidator(data_url)]
type Name = Annotated[str, Field(min_length=1)]
type Stops = Annotated[list[Name], Field(max_length=64)]


@dataclass(frozen=True)
class Caller:
    """What a protocol may use to answer the holder of one key.

    Attributes:
        ask: runs the requests side by side, and returns their replies.
        announce: warns of something that is not honoured, once for each text.
        in_episode: whether the key is an episode's, whose replies the recipe may cut short.
    """

    model: str
    user_agent: str
    ask: Callable[[Sequence[ChatRequest]], Awaitable[list[ChatReply]]]
    announce: Callable[[str], None]
    store: ResponseStore
    in_episode: bool


class Fields(BaseModel):
    """An object in a request. A null is the same as an absent field, and clients may add fields of their own."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class FunctionSpec(Fields):
    name: Name
    description: str = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


class OutputFormat(Fields):
    """The form that the caller wants the reply's text in."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")

    def instructed(self, messages: list[Json], caller: Caller) -> list[Json]:
        """Ask for the format in the system prompt, since no engine here constrains its sampling to a grammar."""
        if self.type == "text":
            return messages
        caller.announce("asks for JSON output, which is not enforced; the system prompt asks the model for it")
        schema = f" It must follow this schema: {json.dumps(self.schema_, ensure_ascii=False)}" if self.schema_ else ""
        instruction = f"Give your final answer as JSON, with no other text.{schema}"
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": instruction}, *messages]
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]


class Body(Fields):
    """A request's body. Each protocol's subclass answers it, and turns that answer into a stream."""

    HARMLESS: ClassVar[frozenset[str]] = frozenset(
        {"model", "metadata", "user", "safety_identifier", "service_tier", "store", "stream_options", "cache_control"}
        | {"prompt_cache_key", "prompt_cache_retention", "client_metadata"}
    )
    """The fields that ask nothing of the reply. Any other that is set and not declared is announced."""

    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)

    @classmethod
    def read(cls, raw: bytes, caller: Caller) -> Self:
        """Check a body, and raise a `ChatError` that names the first field that is wrong."""
        try:
            body = cls.model_validate(from_json(raw, allow_inf_nan=False))
        except ValidationError as invalid:
            first = invalid.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"])) or "The body"
            raise ChatError(one_line(f"{where}: {first['msg'].removeprefix('Value error, ')}", 500)) from None
        except ValueError as invalid:
            raise ChatError(f"The body is not JSON: {invalid}", "invalid_json") from None
        for name, value in (body.model_extra or {}).items():
            if value and name not in cls.HARMLESS:
                caller.announce(f"sets `{one_line(name, 60)}`, which is not honoured")
        return body

    def sampling(self) -> Json:
        """Return the settings that were sent, within the ranges that the engines take."""
        asked = self.model_dump(include={"temperature", "top_p", "top_k", "seed"}, exclude_none=True)
        if asked.get("temperature", 1) < _NEARLY_ZERO:  # the logits would overflow
            asked["temperature"] = 0.0
        if asked.get("top_p", 1) < _NEARLY_ZERO:
            asked["top_p"] = _NEARLY_ZERO
        if asked.get("top_k", 1) < 1:
            asked["top_k"] = None
        return asked

    async def answer(self, caller: Caller) -> Json:
        raise NotImplementedError

    def events(self, answer: Json) -> Iterator[str]:
        """Yield a finished answer as server-sent events."""
        raise NotImplementedError


def offered_tools(
    caller: Caller, tools: Iterable[FunctionSpec | str], mode: str, names: Sequence[str] | None, parallel: bool
) -> list[Json] | None:
    """Return the functions that the model is shown.

    Args:
        tools: each function, or the type of a tool that is none.
        mode: `auto`, `none` or `required`.
        names: the functions that the caller's `tool_choice` narrows them to.
        parallel: whether the caller accepts several calls in one reply.
    """
    functions = []
    for tool in tools:
        if isinstance(tool, str):
            caller.announce(f"offers a tool of type `{one_line(tool, 60)}`, which is left out; only functions work")
        elif names is None or tool.name in names:
            functions.append({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
            if tool.strict:
                caller.announce("marks a tool as `strict`, which is not enforced; arguments may break its schema")
    if missing := set(names or ()) - {function["name"] for function in functions}:
        raise ChatError(f"tool_choice names `{one_line(min(missing), 60)}`, which is not among the functions in tools")
    if mode == "none" or not functions:
        return None
    if mode == "required":
        caller.announce("forces a tool call with `tool_choice`, which is not enforced; the model may reply with text")
    if not parallel:
        caller.announce("turns parallel tool calls off, which is not enforced; a reply may hold several")
    return [{"type": "function", "function": function} for function in functions]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def message(role: str, parts: Sequence[str | Json], **fields: str) -> Json:
    """Build a message from texts and image parts. Without an image its content is one string, however it was sent."""
    role = "system" if role == "developer" else role
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return {"role": role, "content": "\n".join(texts), **fields}
    if role not in ("user", "tool"):
        raise ChatError(f"A message with the role `{role}` cannot hold an image; send it in a user's message")
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **fields}


def assistant_message(parts: Sequence[str | Json], reasoning: str, calls: Sequence[Json]) -> Json:
    """Build an assistant's message. It has no empty field, and its content is None if it only calls tools."""
    built = message("assistant", parts)
    if reasoning:
        built["reasoning_content"] = reasoning
    if calls:
        built |= {"content": built["content"] or None, "tool_calls": list(calls)}
    return built


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Json) -> str:
    """Format one server-sent event, which is named after its `type` if it has one."""
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"
