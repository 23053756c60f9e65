"""Runs one of NeMo Gym's servers from its own entry point: `python -m … <kind of server> app.py`.

Gym does not tell a model server which episode a request is for, so here a header does. Gym's servers would also join
the first Ray cluster that they find, which may be the run's. Here only one that uses Ray gets a node, which is private.
"""

# pyright: reportMissingImports=false

import contextlib
import contextvars
import runpy
import sys
from typing import Any
from unittest import mock

import ray
import uvicorn
from nemo_gym import server_utils

from nemo_rl.cluster.actors.session import connected
from nemo_rl.environments.agents.external.relay import HEADER

_episode: contextvars.ContextVar[str | None] = contextvars.ContextVar("episode", default=None)


def main(kind: str, entry_point: str) -> None:
    send, serve, ray_init = server_utils.request, uvicorn.run, ray.init

    async def request(*args: Any, headers: dict[str, str] | None = None, **kwargs: Any) -> Any:
        named = {HEADER: episode} if (episode := _episode.get()) else {}
        return await send(*args, headers=dict(headers or {}) | named, **kwargs)

    def run(app: Any, **options: Any) -> None:
        async def with_episode(scope: dict[str, Any], *channels: Any) -> None:
            _episode.set(dict(scope.get("headers", ())).get(HEADER.lower().encode(), b"").decode())
            await app(scope, *channels)

        options.update(interface="asgi3", log_level="warning")
        serve(with_episode, **options)

    def init(*_: Any, **__: Any) -> None:
        with mock.patch.object(ray, "init", ray_init):
            private_ray.enter_context(connected(None))

    if kind != "resources_servers":  # What a verifier asks of the model is no part of the episode.
        server_utils.request = request
    server_utils.initialize_ray, uvicorn.run, ray.init = lambda: None, run, init
    server_utils.SimpleServer.set_ulimit = lambda _: None  # The limit is already as high as it goes.
    sys.argv[:] = [entry_point]
    with contextlib.ExitStack() as private_ray:
        runpy.run_path(entry_point, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
