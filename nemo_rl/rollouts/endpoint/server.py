"""The HTTP server. It finds the `Chat` that a request's key stands for, and hands the body to its protocol."""

import asyncio
import hashlib
import logging
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from aiohttp import web

from nemo_rl.cluster.network import raise_open_files_limit
from nemo_rl.config.schema.endpoint import EndpointConfig
from nemo_rl.errors import UserError, one_line
from nemo_rl.rollouts.chat import Chat, ChatError, ChatReply, ChatRequest
from nemo_rl.rollouts.endpoint.completions import CompletionsBody, openai_error
from nemo_rl.rollouts.endpoint.messages import MessagesBody, anthropic_error
from nemo_rl.rollouts.endpoint.protocol import Body, Caller, Json
from nemo_rl.rollouts.endpoint.responses import ResponsesBody
from nemo_rl.rollouts.endpoint.store import ResponseStore

logger = logging.getLogger(__name__)

_BODIES: dict[str, type[Body]] = {
    "/chat/completions": CompletionsBody,
    "/responses": ResponsesBody,
    "/messages": MessagesBody,
}
_MAX_ANNOUNCEMENTS = 64
# aiohttp would log the bytes of a request that is not valid HTTP, and a key may be among them.
_SILENT = logging.Logger("aiohttp.server", logging.CRITICAL)


def _bad_key() -> ChatError:
    return ChatError("The API key is missing or wrong, or its episode has ended", "invalid_api_key", 401)


@dataclass
class _Grant:
    """What one key gives access to, and its calls under way."""

    chat: Chat
    on_refusal: Callable[[ChatError], None] | None
    store: ResponseStore
    calls: set[asyncio.Future[ChatReply]] = field(default_factory=set)
    ended: bool = False

    async def ask(self, requests: Sequence[ChatRequest]) -> list[ChatReply]:
        if self.ended:  # while the body was on its way
            raise _bad_key()
        calls = [asyncio.ensure_future(self.chat(request)) for request in requests]
        self.calls.update(calls)
        try:
            return await asyncio.gather(*calls)
        except asyncio.CancelledError:
            if (handler := asyncio.current_task()) and handler.cancelling():  # the client has gone
                raise
            raise _bad_key() if self.ended else ChatError("The call was cancelled", status=500) from None
        finally:
            self.calls.difference_update(calls)
            for call in calls:
                call.cancel()


class Endpoint:
    """Serves chat models over HTTP while its `async with` block runs. Use it only on that block's event loop.

    `count_tokens` gives the length of a request's prompt, for Anthropic's route of that name.

    Attributes:
        base_url: the address to give to clients. It ends in `/v1`.
    """

    base_url: str

    def __init__(
        self, config: EndpointConfig, model_name: str, count_tokens: Callable[[ChatRequest], int] | None = None
    ) -> None:
        self._count_tokens = count_tokens
        self._config, self._model, self._created = config, model_name, datetime.now(UTC)
        self._grants: dict[bytes | None, _Grant] = {}
        self._announced: set[str] = set()

    async def __aenter__(self) -> Self:
        raise_open_files_limit()
        listener = listen(self._config)
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=_SILENT)
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()
        bound, port = listener.getsockname()[:2]
        host = self._config.advertised_host or (
            socket.gethostname() if bound in ("0.0.0.0", "::") else self._config.host
        )
        self.base_url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @contextmanager
    def key(self, chat: Chat, on_refusal: Callable[[ChatError], None] | None = None) -> Iterator[str]:
        """Yield a new key that serves `chat`. At exit its calls are cancelled and its stored responses are dropped.

        `on_refusal` hears of every request with this key that gets a status from 400 to 499.
        """
        key = f"sk-{secrets.token_hex(24)}"  # `redact` recognises this form
        with self.serving(key, chat, on_refusal):
            yield key

    @contextmanager
    def serving(
        self, key: str | None, chat: Chat, on_refusal: Callable[[ChatError], None] | None = None
    ) -> Iterator[None]:
        """Serve `chat` to those who send `key`, or to everyone if that is None."""
        name = None if key is None else _digest(key)
        grant = self._grants[name] = _Grant(chat, on_refusal, ResponseStore(self._config.max_stored_mb * 2**20))
        try:
            yield
        finally:
            del self._grants[name]
            grant.ended = True
            for call in grant.calls:
                call.cancel()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        keys = request.headers.get("Authorization", "").partition(" ")[2], request.headers.get("x-api-key", "")
        grant = next((self._grants[name] for name in (*map(_digest, keys), None) if name in self._grants), None)
        # Anthropic's client adds /v1 to the base URL, which may have it already.
        path = request.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        if path == "/health":
            return web.Response()
        try:
            if grant is None:
                raise _bad_key()
            caller = Caller(
                self._model,
                request.headers.get("User-Agent", ""),
                grant.ask,
                self._announce,
                grant.store,
                bool(grant.on_refusal),
            )
            return await self._route(request, path, caller)
        except ChatError as refusal:
            error = refusal
            if grant and grant.on_refusal and not grant.ended and error.status < 500:
                grant.on_refusal(error)
        except Exception as failure:
            cause = one_line(f"{type(failure).__name__}: {failure}", 500)
            error = ChatError(f"The call failed with {cause}", status=500)
            self._announce(f"failed with {cause}")
        shape = (
            anthropic_error if path.startswith("/messages") or "anthropic-version" in request.headers else openai_error
        )
        # A client that sent a failed call again would add calls to its episode that the agent never made.
        response = web.json_response(shape(error), status=error.status, headers={"x-should-retry": "false"})
        if request.content.exception():  # the connection cannot carry another request
            response.force_close()
        return response

    async def _route(self, request: web.BaseRequest, path: str, caller: Caller) -> web.Response:
        if request.method == "POST" and path in _BODIES:
            body = _BODIES[path].read(await self._read(request), caller)
            answer = await body.answer(caller)
            if body.stream:
                return web.Response(text="".join(body.events(answer)), content_type="text/event-stream")
            return web.json_response(answer)
        match request.method, *path.split("/", 2)[1:]:
            case "POST", "messages", "count_tokens" if self._count_tokens:
                asked = MessagesBody.read(await self._read(request), caller).request(caller)
                return web.json_response({"input_tokens": self._count_tokens(asked)})
            case "GET", "models":
                return web.json_response({"object": "list", "data": [self._description()], "has_more": False})
            case "GET", "models", _:  # as in a request's `model`, every name stands for the one model
                return web.json_response(self._description())
            case "GET", "responses", response_id if response_id.startswith("resp_"):
                return web.json_response(caller.store.get(response_id)["response"])
        routes = ", ".join(f"POST /v1{route}" for route in _BODIES)
        asked = one_line(f"{request.method} {request.path}", 100)
        raise ChatError(f"The endpoint has no route {asked}; it has {routes} and GET /v1/models", "unknown_url", 404)

    async def _read(self, request: web.BaseRequest) -> bytes:
        """Read a body, and stop as soon as it is known to be too large."""
        limit = self._config.max_request_mb
        try:
            if (request.content_length or 0) <= limit * 2**20:
                if request.headers.get("Expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                return await request.clone(client_max_size=max(1, int(limit * 2**20))).read()
        except web.HTTPRequestEntityTooLarge:
            pass
        except web.RequestPayloadError:
            raise ChatError("The body is cut short, or is not encoded as its headers say") from None
        fix = "send less, or raise the endpoint's `max_request_mb`"
        raise ChatError(f"The request is larger than {limit:g} MiB; {fix}", "request_too_large", 413)

    def _description(self) -> Json:
        """Describe the model with the fields of both OpenAI and Anthropic."""
        name, created = self._model, self._created
        openai = {"id": name, "object": "model", "created": int(created.timestamp()), "owned_by": "nemo-rl"}
        return openai | {
            "type": "model",
            "display_name": name,
            "created_at": created.isoformat(),
            "lifecycle": "active",
        }

    def _announce(self, what: str) -> None:
        if what not in self._announced and len(self._announced) < _MAX_ANNOUNCEMENTS:
            self._announced.add(what)
            logger.warning("A request to the endpoint %s.", what)


def listen(config: EndpointConfig) -> socket.socket:
    """Open the endpoint's socket, or raise `UserError`."""
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        where = f"{config.host}, port {config.port}"
        raise UserError(f"the endpoint cannot listen on {where} ({error}); choose another host or port") from None


def _digest(key: str) -> bytes:
    """Hash a key, so that the time of a look-up tells nothing about the right one."""
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
