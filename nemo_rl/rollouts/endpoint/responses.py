"""OpenAI's Responses."""

import time
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter

from nemo_rl.rollouts.chat import ChatError, ChatReply, ChatRequest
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
    assistant_message,
    event,
    image_part,
    message,
    new_id,
    offered_tools,
    tool_call,
)


class _Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Image(Fields):
    type: Literal["input_image"]
    image_url: DataUrl


type _Content = Parts[Annotated[_Text | _Image, Field(discriminator="type")]]


def _parts(content: _Content) -> list[str | Json]:
    return [part.text if isinstance(part, _Text) else image_part(part.image_url) for part in content]


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: Many[_Text] = []
    summary: Many[_Text] = []


class _Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: Name
    arguments: str


class _Output(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _Reference(Fields):
    type: Literal["item_reference"]
    id: str

    def resolved(self, caller: Caller) -> "_Item":
        """Find an output item again. Its id is its response's, with another prefix and its index."""
        stored = caller.store.get("resp_" + "".join(self.id.split("_")[1:2]))
        if item := next((item for item in stored["response"]["output"] if item["id"] == self.id), None):
            return TypeAdapter(_Item).validate_python(item)
        raise ChatError("An item_reference names no item of a stored response", status=404)


def _typed(item: object) -> object:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


type _Item = Annotated[
    _Message | _Reasoning | _Call | _Output | _Reference, Field(discriminator="type"), BeforeValidator(_typed)
]


def _messages(items: list[_Item]) -> Iterator[Json]:
    """Translate the items. A reply's reasoning, text and calls are items of their own, and become one message again."""
    thoughts, texts, calls = [], [], []
    for item in [*items, None]:
        said = isinstance(item, _Reasoning) or (isinstance(item, _Message) and item.role == "assistant")
        continues = isinstance(item, _Call) or (said and (calls or not texts))
        if not continues and (thoughts or texts or calls):
            yield assistant_message(texts, "\n".join(thoughts), calls)
            thoughts, texts, calls = [], [], []
        match item:
            case _Reasoning():
                thoughts += [part.text for part in item.content or item.summary]
            case _Message(role="assistant"):
                texts += _parts(item.content) or [""]
            case _Call():
                calls.append(tool_call(item.call_id, item.name, item.arguments))
            case _Message():
                yield message(item.role, _parts(item.content))
            case _Output():
                yield message("tool", _parts(item.output), tool_call_id=item.call_id)


class _Tool(FunctionSpec):
    type: str = "function"
    name: str = ""

    def spec(self) -> FunctionSpec | str:
        if self.type == "function" and not self.name:
            raise ChatError('A function in `tools` has the form {"type": "function", "name": ...}')
        return self if self.type == "function" else self.type


class _Choice(Fields):
    type: Literal["function", "allowed_tools"] = "allowed_tools"
    mode: Literal["auto", "none", "required"] = "required"
    name: str = ""
    tools: Many[_Tool] | None = None

    def names(self) -> list[str] | None:
        if self.type == "function":
            return [self.name]
        return None if self.tools is None else [tool.name for tool in self.tools if tool.type == "function"]


class _TextOptions(Fields):
    format: OutputFormat = OutputFormat()
    verbosity: str = ""


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _as_choice(choice: object) -> object:
    return {"mode": choice} if isinstance(choice, str) else choice


class ResponsesBody(Body):
    input: Annotated[Many[_Item], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Many[_Tool] = []
    tool_choice: Annotated[_Choice, BeforeValidator(_as_choice)] = _Choice(mode="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    max_output_tokens: PositiveInt | None = None
    include: Many[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    background: bool = False
    conversation: object = None
    prompt: object = None

    async def answer(self, caller: Caller) -> Json:
        self._check_options(caller)
        history = []
        if self.previous_response_id:
            history = caller.store.get(self.previous_response_id, "previous_response_not_found", 400)["messages"]
        history += _messages([item.resolved(caller) if isinstance(item, _Reference) else item for item in self.input])
        if not history:
            raise ChatError("The request has no `input`")
        # As at OpenAI, the instructions of an earlier response do not carry over.
        system = [message("system", [self.instructions])] if self.instructions else []
        choice, specs = self.tool_choice, [tool.spec() for tool in self.tools]
        tools = offered_tools(caller, specs, choice.mode, choice.names(), self.parallel_tool_calls)
        messages = self.text.format.instructed([*system, *history], caller)
        (reply,) = await caller.ask([ChatRequest(messages, tools, self.max_output_tokens, sampling=self.sampling())])
        response = self._response(reply, tools or [], caller)
        if self.store:
            caller.store.put(response["id"], {"messages": [*history, reply.message], "response": response})
        return response

    def _check_options(self, caller: Caller) -> None:
        if "message.output_text.logprobs" in self.include:
            raise ChatError("The endpoint returns no log-probs; take them out of `include`", "unsupported_parameter")
        for name, instead in _UNSUPPORTED.items():
            if getattr(self, name):
                raise ChatError(f"`{name}` is not supported; {instead}", "unsupported_parameter")
        for name, value in {"truncation": self.truncation == "auto", "text.verbosity": self.text.verbosity}.items():
            if value:
                caller.announce(f"sets `{name}`, which is not honoured")

    def _response(self, reply: ChatReply, tools: list[Json], caller: Caller) -> Json:
        # openai-agents raises on an incomplete response, so a reply that the recipe has cut would never be scored.
        told = not caller.in_episode or reply.completion_tokens == self.max_output_tokens
        stem, cut = new_id(""), reply.finish_reason == "length" and told
        status = "incomplete" if cut else "completed"
        return {
            "id": f"resp_{stem}",
            "object": "response",
            "created_at": int(time.time()),
            "model": caller.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [
                item | {"id": f"{prefix}_{stem}_{index}", "status": status}
                for index, (prefix, item) in enumerate(_output(reply.message))
            ],
            "tools": [{"type": "function", "strict": False, **tool["function"]} for tool in tools],
            "tool_choice": "none" if self.tool_choice.mode == "none" else "auto",
            "parallel_tool_calls": True,
            **self.model_dump(include={"instructions", "previous_response_id", "max_output_tokens", "metadata"}),
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[str]:
        begun = answer | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        steps = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(answer["output"]):
            steps += [(name, {"output_index": index, **fields}) for name, fields in _item_steps(item)]
        for number, (name, fields) in enumerate([*steps, (answer["status"], {"response": answer})]):
            yield event({"type": f"response.{name}", "sequence_number": number, **fields})


_UNSUPPORTED = {
    "background": "wait for the response",
    "conversation": "use `previous_response_id`",
    "prompt": "send its text in `instructions`",
}


def _output(said: Json) -> Iterator[tuple[str, Json]]:
    """Yield a reply's items, each after the prefix of its id."""
    if reasoning := said.get("reasoning_content"):
        yield "rs", {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
    if said.get("content") or not said.get("tool_calls"):
        part = {"type": "output_text", "text": said.get("content") or "", "annotations": []}
        yield "msg", {"type": "message", "role": "assistant", "content": [part]}
    for call in said.get("tool_calls") or ():
        yield "fc", {"type": "function_call", "call_id": call["id"], **call["function"]}


def _item_steps(item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the names and fields of the events that build one item."""
    where, calls = {"item_id": item["id"]}, item["type"] == "function_call"
    empty = {"arguments": ""} if calls else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if calls:
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), where = item["content"], where | {"content_index": 0}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}
