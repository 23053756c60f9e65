"""Plays the episodes of an OpenEnv environment: the model reads each observation, and answers with an action."""

# pyright: reportMissingImports=false

import asyncio
import contextlib
import gc
import json
import math
import os
import pkgutil
import re
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
import yaml
from openenv.core.env_server.http_server import HTTPEnvServer
from openenv.core.generic_client import GenericEnvClient

from nemo_rl.environments.agents.external.asgi import serving
from nemo_rl.environments.agents.function import AgentReward, as_reward
from nemo_rl.environments.agents.host import CallFailed
from nemo_rl.errors import UserError

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
"""The action classes by which OpenEnv tells that an environment offers tools."""
_INSTRUCTION = "Each message is an observation of an environment. Answer it with your next action: {form}"
_INVALID = "That is not a valid action. Answer with {form}"


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator["Player"]:
    config = settings["config"]
    async with contextlib.AsyncExitStack() as stack:
        url, capacity = (config["url"], None) if config["url"] else await stack.enter_async_context(_serving(config))
        limits = httpx.Limits(max_connections=None)
        http = await stack.enter_async_context(httpx.AsyncClient(timeout=None, limits=limits))
        try:
            answer = await http.get(f"{url.rstrip('/')}/schema", headers=config["headers"], timeout=60)
            schema = answer.raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise UserError(f"{settings['key']}: {url} gave no schema ({error!r}); name a running server") from error
        yield Player(config, settings["max_calls"], url, schema, http, capacity)


@contextlib.asynccontextmanager
async def _serving(config: dict[str, Any]) -> AsyncIterator[tuple[str, int | None]]:
    """Serve the folder's app from this process, and give its address and how many sessions it takes at once."""
    os.chdir(folder := Path(config["path"]).expanduser().resolve())
    sys.path.insert(0, str(folder))
    name = yaml.safe_load(Path("openenv.yaml").read_text()).get("app", "server.app:app")
    app = pkgutil.resolve_name(name)
    # The app keeps no reference to the object that has the limit, other than in its routes' closures.
    limits = [own.max_concurrent_envs for own in gc.get_objects() if issubclass(type(own), HTTPEnvServer)]
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        async with serving(app, listener):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", max(limits, default=None)


class Player:
    """The agent. `description` is the most episodes that its server takes at once, if that is known."""

    def __init__(
        self, config: dict[str, Any], max_calls: int, url: str, schema: dict, http: Any, capacity: int | None
    ) -> None:
        self._config, self._max_calls, self._url, self._http = config, max_calls, url, http
        self.description, self._has_tools = capacity, schema.get("title") in _MCP_ACTIONS
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        [only, *others] = schema.get("required") or list(fields) or [""]
        self._only_field, self._is_text = None if others else only, fields.get(only, {}).get("type") == "string"
        self._form = f"one JSON object with this schema, and nothing else.\n{_text(schema | {'properties': fields})}"

    async def __call__(self, *, row: dict[str, Any], base_url: str, api_key: str, model: str) -> AgentReward:
        async with self._session(self._config["reset"] | row) as (session, result, tools):
            instruction = None if tools else _INSTRUCTION.format(form=self._form)
            system = "\n\n".join(filter(None, (self._config["system_prompt"], instruction)))
            messages = [{"role": "system", "content": system}] * bool(system)
            # The tools' environment often has nothing to say but its metadata.
            messages.append({"role": "user", "content": _observation(result) or _text(result.metadata or {})})
            request, rewards = {"model": model, "messages": messages} | ({"tools": tools} if tools else {}), []
            for calls in range(self._max_calls):
                if result.done or not (reply := await self._ask(base_url, api_key, request, first=not calls)):
                    break
                messages.append(reply)
                if not (actions := self._actions(reply)):
                    break
                for header, action in actions:
                    stepped = None if result.done else await _step(session, action)
                    if stepped:
                        result, text = stepped, _observation(stepped)
                        rewards += [] if stepped.reward is None else [stepped.reward]
                    elif not result.done:
                        text = "Those are not valid arguments." if tools else _INVALID.format(form=self._form)
                        rewards.append(self._config["invalid_action_reward"])
                    else:
                        break
                    messages.append(header | {"content": text})
        return as_reward(math.fsum(rewards if self._config["reward"] == "sum" else rewards[-1:]))

    @contextlib.asynccontextmanager
    async def _session(self, arguments: dict[str, Any]) -> AsyncIterator[tuple[Any, Any, list[dict[str, Any]]]]:
        """Wait for a free session, and give it with the result of its `reset` and its tools."""
        options = {"connect_timeout_s": None, "message_timeout_s": None, "websocket_ping_interval_s": None}
        while True:  # The episode's own time-out bounds all of this.
            async with GenericEnvClient(self._url, headers=self._config["headers"], **options) as session:
                try:
                    listed = await session.step({"type": "list_tools"}) if self._has_tools else None
                    result = await session.reset(**arguments)
                except RuntimeError as error:
                    if "CAPACITY_REACHED" not in str(error):
                        raise
                else:
                    yield session, result, [_tool(own) for own in listed.observation["tools"]] if listed else []
                    return
            await asyncio.sleep(0.1)

    async def _ask(self, base_url: str, api_key: str, request: dict[str, Any], *, first: bool) -> dict[str, Any] | None:
        """Return the model's message, or None if the episode has filled the context."""
        headers = {"Authorization": f"Bearer {api_key}"}
        answer = await self._http.post(f"{base_url}/chat/completions", json=request, headers=headers)
        if answer.is_success:
            return answer.json()["choices"][0]["message"]
        error = answer.json()["error"]
        if first or error["code"] != "context_length_exceeded":
            raise CallFailed(f"was refused by the endpoint: {error['message']}")
        return None

    def _actions(self, reply: dict[str, Any]) -> list[tuple[dict[str, str], dict[str, Any] | None]]:
        """List a reply's actions, each after the start of the message that will answer it. None is no action."""
        if self._has_tools:
            return [
                (
                    {"role": "tool", "tool_call_id": call["id"]},
                    {
                        "type": "call_tool",
                        "tool_name": call["function"]["name"],
                        "arguments": _parsed(call["function"]["arguments"]),
                    },
                )
                for call in reply.get("tool_calls") or ()
            ]
        text = (reply.get("content") or "").strip()
        value = _parsed([text, *re.findall(r"```(?:json)?(.*?)```", text, re.DOTALL)][-1])
        if not isinstance(value, dict):
            value = {self._only_field: text if self._is_text or value is None else value} if self._only_field else None
        return [({"role": "user"}, value)]


async def _step(session: Any, action: dict[str, Any] | None) -> Any:
    """Return the result of an action, or None if it does not fit the schema."""
    try:
        return None if action is None else await session.step(action)
    except RuntimeError as error:
        if "VALIDATION_ERROR" not in str(error):
            raise
        return None


def _observation(result: Any) -> str:
    """Write an observation as JSON. Its metadata, which may give the answer away, is left out."""
    shown = {name: value for name, value in result.observation.items() if name != "metadata" and value is not None}
    return _text(shown) if shown else ""


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
