"""Anthropic's Messages."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator
from pydantic_core import from_json

from nemo_rl.rollouts.chat import ChatError, ChatRequest
from nemo_rl.rollouts.endpoint.protocol import (
    Body,
    Caller,
    Fields,
    FunctionSpec,
    Json,
    Many,
    Name,
    OutputFormat,
    Parts,
    Stops,
    assistant_message,
    data_url,
    event,
    image_part,
    message,
    new_id,
    offered_tools,
    tool_call,
)

# Claude Code begins its system prompt with such a block. It differs between calls, which would then share no prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Source(Fields):
    media_type: str = ""
    data: str = ""
    url: str = ""

    @model_validator(mode="after")
    def _as_data_url(self) -> Self:
        self.url = data_url(self.url or f"data:{self.media_type};base64,{self.data}")
        return self


class _Image(Fields):
    type: Literal["image"]
    source: _Source


class _Thinking(Fields):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: Json


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Annotated[_Text | _Image, Field(discriminator="type")]] = []
    is_error: bool = False


type _Block = _Text | _Image | _Thinking | _ToolUse | _ToolResult


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Parts[Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]


def _part(block: _Text | _Image) -> str | Json:
    return block.text if isinstance(block, _Text) else image_part(block.source.url)


def _turn(role: str, blocks: list[_Block], caller: Caller) -> list[Json]:
    """Translate one turn. A user's tool results become messages of their own, ahead of its other content."""
    parts, thoughts, calls, results = [], [], [], []
    for block in blocks:
        match block:
            case _Text() | _Image():
                parts.append(_part(block))
            case _Thinking() if role == "assistant":
                thoughts.append(block.thinking)
            case _ToolUse() if role == "assistant":
                calls.append(tool_call(block.id, block.name, _arguments(block, caller)))
            case _ToolResult() if role == "user":
                results.append(message("tool", list(map(_part, block.content)), tool_call_id=block.tool_use_id))
                if block.is_error:
                    caller.announce("marks a tool's result with `is_error`; the model sees only the result's text")
            case _:
                raise ChatError(f"A message with the role `{role}` cannot hold a `{block.type}` block")
    if role == "assistant":
        return [assistant_message(parts, "\n".join(thoughts), calls)]
    return results + ([message(role, parts)] if parts or not results else [])


def _tool_use(call: Json, caller: Caller) -> Json:
    """Translate a call, and keep its arguments' text if their object would not give that back."""
    text, arguments = call["function"]["arguments"], None
    with contextlib.suppress(ValueError):
        arguments = from_json(text, allow_inf_nan=False)
    arguments = arguments if isinstance(arguments, dict) else {"INVALID_JSON": text}
    if json.dumps(arguments, ensure_ascii=False) != text:
        caller.store.put(call["id"], {"input": arguments, "text": text})
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _arguments(block: _ToolUse, caller: Caller) -> str:
    if block.id in caller.store and (kept := caller.store.get(block.id)).get("input") == block.input:
        return kept["text"]
    return json.dumps(block.input, ensure_ascii=False)


class _Tool(FunctionSpec):
    type: str = "custom"
    name: str = ""
    input_schema: Json | None = None

    def spec(self) -> FunctionSpec | str:
        if self.type == "custom" and not (self.name and self.input_schema is not None):
            raise ChatError("A tool in `tools` needs a `name` and an `input_schema`")
        return self.model_copy(update={"parameters": self.input_schema}) if self.type == "custom" else self.type


class _Choice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputOptions(Fields):
    format: OutputFormat | None = None
    effort: str = ""


class MessagesBody(Body):
    messages: Annotated[Many[_Message], Field(min_length=1)]
    system: Parts[_Text] = []
    tools: Many[_Tool] = []
    tool_choice: _Choice = _Choice()
    max_tokens: PositiveInt | None = None
    stop_sequences: Stops = []
    output_config: _OutputOptions = _OutputOptions()
    output_format: OutputFormat = OutputFormat()

    def request(self, caller: Caller) -> ChatRequest:
        system = [block.text for block in self.system if block.text and not block.text.startswith(_BILLING_HEADER)]
        messages = [message("system", system)] if system else []
        for role, turn in itertools.groupby(self.messages, lambda each: each.role):  # as at Anthropic, these are one
            messages += _turn(role, [block for each in turn for block in each.content], caller)
        if self.output_config.effort:
            caller.announce("sets `output_config.effort`, which is not honoured")
        choice, specs = self.tool_choice, [tool.spec() for tool in self.tools]
        mode = choice.type if choice.type in ("auto", "none") else "required"
        names = [choice.name] if choice.type == "tool" else None
        return ChatRequest(
            (self.output_config.format or self.output_format).instructed(messages, caller),
            offered_tools(caller, specs, mode, names, not choice.disable_parallel_tool_use),
            self.max_tokens,
            tuple(self.stop_sequences),
            self.sampling(),
        )

    async def answer(self, caller: Caller) -> Json:
        if self.messages[-1].role == "assistant":
            raise ChatError("The endpoint does not continue an assistant's message; end with a user's message")
        (reply,) = await caller.ask([self.request(caller)])
        said, blocks = reply.message, []
        if reasoning := said.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": "unsigned"})
        if said.get("content") or not said.get("tool_calls"):
            blocks.append({"type": "text", "text": said.get("content") or ""})
        stop = reply.stop if reply.finish_reason == "stop" else None
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": caller.model,
            "content": blocks + [_tool_use(call, caller) for call in said.get("tool_calls") or ()],
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS[reply.finish_reason],
            "stop_sequence": stop,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def events(self, answer: Json) -> Iterator[str]:
        ending = {name: answer[name] for name in ("stop_reason", "stop_sequence")}
        begun = answer | dict.fromkeys(ending) | {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(answer["content"]):
            if block["type"] == "tool_use":
                empty, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            else:
                empty = {name: "" for name in block if name != "type"}
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": answer["usage"]})
        yield event({"type": "message_stop"})


def anthropic_error(error: ChatError) -> Json:
    # Agents look for these words, and then compact their history.
    text = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    return {"type": "error", "error": {"type": _ERRORS.get(error.status, "invalid_request_error"), "message": text}}
