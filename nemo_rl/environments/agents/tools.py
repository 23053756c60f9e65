"""Runs the Python functions of `env.<name>.tools` and those of its MCP servers, inside a host process."""

import contextlib
import functools
import inspect
import json
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from nemo_rl import plugins
from nemo_rl.environments.agents.host import CallFailed, called
from nemo_rl.errors import UserError

type _Tool = Callable[[dict[str, Any]], Awaitable[str]]


class Toolbox:
    """Calls a tool by its name. `description` has the tools' schemas, in the form that chat templates take.

    A failure's message is for the model, which may try again.
    """

    def __init__(self, key: str) -> None:
        self._key, self._tools = key, dict[str, _Tool]()
        self.description: list[dict[str, Any]] = []

    def add(self, name: str, description: str | None, parameters: dict[str, Any], tool: _Tool) -> None:
        if name in self._tools:
            raise UserError(f"{self._key} has two tools named `{name}`; rename one")
        self._tools[name] = tool
        function = {"name": name, "description": description or "", "parameters": parameters}
        self.description.append({"type": "function", "function": function})

    async def __call__(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self._tools:
            raise CallFailed(f"there is no tool `{name}`; use {', '.join(self._tools)}")
        try:
            return await self._tools[name](arguments)
        except CallFailed:
            raise
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise CallFailed("; ".join(faults)) from error
        except (Exception, SystemExit) as error:
            raise CallFailed(f"{type(error).__name__}: {error}") from error


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator[Toolbox]:
    """Load the functions, and connect to the servers. All episodes of this process share each connection."""
    toolbox = Toolbox(key := settings["key"])
    for index, name in enumerate(settings["tools"]):
        _add_function(toolbox, name, f"{key}.tools.{index}")
    async with contextlib.AsyncExitStack() as connections:
        for index, server in enumerate(settings["mcp_servers"]):
            try:
                await _add_server(toolbox, server, connections)
            except UserError:
                raise
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                raise UserError(
                    f"{key}.mcp_servers.{index} did not list its tools ({type(error).__name__}: {error}); "
                    "give the address of a running MCP server, or a command that starts one on its standard input"
                ) from error
        if not toolbox.description:
            raise UserError(f"{key}.mcp_servers offer no tools; name a server that has some")
        yield toolbox


class _WithoutTitles(GenerateJsonSchema):
    """pydantic's titles only repeat the names, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _add_function(toolbox: Toolbox, name: str, key: str) -> None:
    function = plugins.load(name, key)
    try:
        parameters = pydantic.TypeAdapter(function).json_schema(schema_generator=_WithoutTitles)
        checked = pydantic.validate_call(function)
    except (pydantic.PydanticUserError, NameError) as error:
        raise UserError(f"{key}={name} cannot be a tool; name a function whose parameters have JSON's types") from error
    if parameters.get("type") != "object" or not getattr(function, "__name__", "").isidentifier():
        raise UserError(f"{key}={name} cannot be a tool; name a function of `def` whose arguments go by keyword")

    async def tool(arguments: dict[str, Any]) -> str:
        result = await called(checked, **arguments)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    parameters.pop("additionalProperties", None)
    toolbox.add(function.__name__, inspect.getdoc(function), parameters, tool)


async def _add_server(toolbox: Toolbox, server: dict[str, Any], connections: contextlib.AsyncExitStack) -> None:
    import httpx2
    import mcp  # It takes a second to import, which plain functions need not pay.
    from mcp.client.streamable_http import streamable_http_client

    if server["url"]:
        limits = httpx2.Limits(max_connections=None)
        http = httpx2.AsyncClient(headers=server["headers"], timeout=None, limits=limits)
        transport = streamable_http_client(server["url"], http_client=await connections.enter_async_context(http))
    else:
        command, *args = [server["command"], *server["args"]] if server["args"] else shlex.split(server["command"])
        transport = mcp.StdioServerParameters(command=command, args=args, env=server["env"])
    client = await connections.enter_async_context(mcp.Client(transport))

    async def tool(name: str, arguments: dict[str, Any]) -> str:
        result = await client.call_tool(name, arguments)
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise CallFailed(text)
        return text if result.content else json.dumps(result.structured_content, ensure_ascii=False)

    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for own in page.tools:
            toolbox.add(own.name, own.description, own.input_schema, functools.partial(tool, own.name))
        if not (cursor := page.next_cursor):
            break
