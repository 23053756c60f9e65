"""One call of a chat model, in the form that all of the endpoint's protocols are translated to and from."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ChatRequest:
    """A conversation to continue.

    Attributes:
        messages: in the form of OpenAI's Chat Completions. The roles are `system`, `user`, `assistant` and `tool`.
            `content` is a string, None, or a list of `text` and `image_url` parts whose URLs are data URLs. An
            assistant's message may have `reasoning_content` and `tool_calls`, whose `arguments` are JSON text.
        tools: the functions that the model may call, each as `{"type": "function", "function": {...}}`.
        max_tokens: the caller's own limit on the reply, if it has one.
        stop: texts that end the reply.
        sampling: those of `temperature`, `top_k`, `top_p` and `seed` that the caller asked for.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatReply:
    """The model's answer. `message` has the form of a request's messages, and `stop` is the text that ended it."""

    message: dict[str, Any]
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    stop: str | None = None


class ChatError(Exception):
    """A request that is refused. `code` is OpenAI's name for the cause, such as `context_length_exceeded`."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


type Chat = Callable[[ChatRequest], Awaitable[ChatReply]]
