"""Gives one address and one key to a package that cannot take a new key for each episode."""

import contextlib
import secrets
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

HEADER = "X-Session-ID"
"""Tells which episode a request belongs to. verifiers sends it by itself, and `gym_server` makes NeMo Gym send it."""
_PASSED_ON = ("Content-Type", "anthropic-version", "anthropic-beta")


class Relay:
    """Passes each request on to the endpoint, with the key of the episode that its `HEADER` names."""

    def __init__(self, client: aiohttp.ClientSession) -> None:
        self._client = client
        self.base_url, self.api_key = "", secrets.token_urlsafe(24)
        self.episodes: dict[str, tuple[str, str]] = {}
        """The endpoint's address and key for each episode under way, by the value of `HEADER`."""
        self.had_stray_call = False
        """Whether the model has been called with no `HEADER`, and so on behalf of no episode."""

    async def handle(self, request: web.Request) -> web.StreamResponse:
        given = request.headers.get("x-api-key") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(given.encode(errors="replace"), self.api_key.encode()):
            return _refusal(401, "The key is not this run's")
        name, path = request.headers.get(HEADER), request.match_info["path"]
        if name is None and (request.method == "GET" or path.endswith("count_tokens")):
            name = next(iter(self.episodes), "")  # Nothing is sampled, so any episode's key will do.
        self.had_stray_call |= name is None
        if name not in self.episodes:
            return _refusal(401, "The request belongs to no episode that is under way")
        base_url, key = self.episodes[name]
        headers = {own: request.headers[own] for own in _PASSED_ON if own in request.headers}
        headers["Authorization"] = f"Bearer {key}"
        body = await request.read()
        async with self._client.request(request.method, f"{base_url}/{path}", data=body, headers=headers) as answer:
            if not answer.ok:
                if b'"max_agent_calls"' not in (error := await answer.read()):
                    return web.Response(status=answer.status, body=error, content_type=answer.content_type)
                # Both packages score the episode so far when the context is full, and fail it on any other refusal.
                why = "This episode has reached max_agent_calls, which ends it as the maximum context length does"
                return _refusal(400, why, "context_length_exceeded")
            response = web.StreamResponse(headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response


@contextlib.asynccontextmanager
async def relaying() -> AsyncIterator[Relay]:
    """Serve a `Relay` on a free port of the loopback interface."""
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
        relay, application = Relay(client), web.Application(client_max_size=2**30)  # The endpoint has its own limit.
        application.router.add_route("*", "/v1/{path:[a-z_/]+}", relay.handle)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            relay.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            yield relay
        finally:
            await runner.cleanup()


def _refusal(status: int, message: str, code: str | None = None) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return web.json_response({"error": error}, status=status)
