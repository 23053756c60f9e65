"""Runs the function that `env.<name>.agent` names, inside a host process."""

import contextlib
import inspect
import math
import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from nemo_rl import plugins
from nemo_rl.environments.agents.host import CallFailed, called
from nemo_rl.errors import UserError

ARGUMENTS = ("row", "base_url", "api_key", "model")

type AgentReward = dict[str, float] | None
"""The total under `reward`, and any named parts. None means that the episode could not be scored."""
type Agent = Callable[..., Awaitable[AgentReward]]
"""It is called by keyword with `ARGUMENTS`."""


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator[Agent]:
    """Load the agent. It is given those of `ARGUMENTS` that it takes."""
    key, name = settings["key"], settings["agent"]
    function = plugins.load(name, key)
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{key}={name} is not a function; name one that takes {', '.join(ARGUMENTS)}")
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    names = [own for own in ARGUMENTS if takes_all or own in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise UserError(f"{key}={name} is called by keyword with {', '.join(ARGUMENTS)}, but: {error}") from error

    async def agent(**arguments: Any) -> AgentReward:
        return as_reward(await called(function, **{own: arguments[own] for own in names}))

    yield agent


def as_reward(value: Any) -> AgentReward:
    """Turn what an agent returned into plain numbers, or raise `CallFailed`."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if value is None:
            return None
        parts = value if isinstance(value, Mapping) else {"reward": value}
        if math.isfinite(parts.get("reward", math.nan)):  # Unlike `float`, this refuses text.
            return {str(name): float(part) for name, part in parts.items() if part is not None and math.isfinite(part)}
    raise CallFailed(
        f"returned {reprlib.repr(value)}, which is no reward; "
        "return a finite number, or a dict of numbers with their total under `reward`"
    )
