"""OpenAI's Chat Completions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from nemo_rl.rollouts.chat import ChatError, ChatRequest
from nemo_rl.rollouts.endpoint.protocol import (
    Body,
    Caller,
    DataUrl,
    Fields,
    FunctionSpec,
    Json,
    Many,
    Name,
    OutputFormat,
    Parts,
    Stops,
    assistant_message,
    event,
    image_part,
    message,
    new_id,
    offered_tools,
    tool_call,
)


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Url(Fields):
    url: DataUrl


class _Image(Fields):
    type: Literal["image_url"]
    image_url: Annotated[_Url, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class _Arguments(Fields):
    name: Name
    arguments: str = "{}"


class _Call(Fields):
    id: str
    function: _Arguments


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts[Annotated[_Text | _Image, Field(discriminator="type")]] = []
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[_Call] = []
    tool_call_id: str = ""

    def translated(self) -> Json:
        parts = [part.text if isinstance(part, _Text) else image_part(part.image_url.url) for part in self.content]
        if self.role == "assistant":
            calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
            return assistant_message(parts, self.reasoning_content or self.reasoning, calls)
        if "content" not in self.model_fields_set:
            raise ChatError(f"A message with the role `{self.role}` needs a `content`")
        fields = {"name": self.name, "tool_call_id": self.tool_call_id}
        return message(self.role, parts, **{name: value for name, value in fields.items() if value})


class _Tool(Fields):
    type: str = "function"
    function: FunctionSpec | None = None

    def spec(self) -> FunctionSpec | str:
        if self.type == "function" and not self.function:
            raise ChatError('A function in `tools` has the form {"type": "function", "function": {"name": ...}}')
        return self.function or self.type


class _Allowed(Fields):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Many[_Tool] | None = None


class _Choice(Fields):
    type: Literal["function", "allowed_tools"]
    function: FunctionSpec | None = None
    allowed_tools: _Allowed = _Allowed(mode="required")

    def names(self) -> list[str] | None:
        if self.allowed_tools.tools is not None:
            return [tool.function.name for tool in self.allowed_tools.tools if tool.function]
        return [self.function.name] if self.function else None


def _as_choice(choice: object) -> object:
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice}} if isinstance(choice, str) else choice


def _as_format(asked: object) -> object:
    nested = asked.get("json_schema") if isinstance(asked, dict) else None
    return {"type": "json_schema", "schema": nested.get("schema")} if isinstance(nested, dict) else asked


class _StreamOptions(Fields):
    include_usage: bool = False


class CompletionsBody(Body):
    messages: Annotated[Many[_Message], Field(min_length=1)]
    tools: Many[_Tool] = []
    tool_choice: Annotated[_Choice, BeforeValidator(_as_choice)] = _Choice(
        type="allowed_tools", allowed_tools=_Allowed()
    )
    parallel_tool_calls: bool = True
    response_format: Annotated[OutputFormat, BeforeValidator(_as_format)] = OutputFormat()
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[Stops, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    functions: list[object] | None = None
    stream_options: _StreamOptions = _StreamOptions()

    async def answer(self, caller: Caller) -> Json:
        if self.logprobs:
            raise ChatError("The endpoint returns no log-probs; leave `logprobs` out", "unsupported_parameter")
        if self.functions:
            raise ChatError("`functions` is not supported; list them in `tools`", "unsupported_parameter")
        choice, specs = self.tool_choice, [tool.spec() for tool in self.tools]
        request = ChatRequest(
            self.response_format.instructed([each.translated() for each in self.messages], caller),
            offered_tools(caller, specs, choice.allowed_tools.mode, choice.names(), self.parallel_tool_calls),
            self.max_completion_tokens or self.max_tokens,
            tuple(self.stop),
        )
        seeds = [{} if self.seed is None else {"seed": self.seed + index} for index in range(self.n)]
        replies = await caller.ask([replace(request, sampling=self.sampling() | seed) for seed in seeds])
        prompt, completion = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": caller.model,
            "choices": [
                {"index": index, "message": _said(reply.message, caller), "finish_reason": reply.finish_reason}
                for index, reply in enumerate(replies)
            ],
            "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
        }

    def events(self, answer: Json) -> Iterator[str]:
        chunk = answer | {"object": "chat.completion.chunk", "choices": [], "usage": None}
        for choice in answer["choices"]:
            said = choice["message"]
            deltas = [{"role": "assistant", "content": None if said.get("content") is None else ""}]
            deltas += [{name: said[name]} for name in ("reasoning_content", "reasoning", "content") if said.get(name)]
            deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(said.get("tool_calls") or ())]
            for delta in [*deltas, {}]:
                reason = None if delta else choice["finish_reason"]
                yield event(chunk | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": reason}]})
        if self.stream_options.include_usage:
            yield event(chunk | {"usage": answer["usage"]})
        yield "data: [DONE]\n\n"


def _said(reply: Json, caller: Caller) -> Json:
    """Give the reasoning under both of the names that clients read."""
    said = reply | {"reasoning": reply["reasoning_content"]} if reply.get("reasoning_content") else dict(reply)
    if caller.user_agent.startswith("Agents/"):  # openai-agents sends `reasoning` back only if it came alone
        said.pop("reasoning_content", None)
    return said


def openai_error(error: ChatError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
