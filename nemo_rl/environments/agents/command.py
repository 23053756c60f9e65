"""Runs the program that `env.<name>.agent_command` names, once for each episode, from a host process."""

import asyncio
import base64
import contextlib
import json
import os
import tempfile
from collections.abc import AsyncIterator
from typing import IO, Any

import psutil

from nemo_rl.environments.agents.function import Agent, AgentReward, as_reward
from nemo_rl.environments.agents.host import CallFailed
from nemo_rl.errors import UserError, shortened

LONGEST_VARIABLE = 100_000
"""Linux refuses a variable of over 128 KiB, so a longer row is only on the standard input."""
_TAIL_BYTES = 8192
_NOT_RUNNABLE = (126, 127)  # the statuses with which a shell says so
_SHELL_NAME = "agent_command"
"""The shell begins its own messages with this, which tells them from those of a shell that the program has run."""


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator[Agent]:
    """A list is run as it is, and a string by the shell. No value of an episode is ever written into either."""
    key, command = settings["key"], settings["command"]
    script, arguments = (command, []) if isinstance(command, str) else ('exec "$@"', command)
    words = ["/bin/sh", "-c", script, _SHELL_NAME, *arguments]

    async def agent(*, row: dict[str, Any], base_url: str, api_key: str, model: str) -> AgentReward:
        text = json.dumps(
            json.loads(json.dumps(row, default=_as_text), parse_constant=lambda _: None)
        )  # JSON has no NaN
        values = {"BASE_URL": base_url, "API_KEY": api_key, "MODEL": model}
        variables = {prefix + name: value for prefix in ("", "OPENAI_", "ANTHROPIC_") for name, value in values.items()}
        variables["ANTHROPIC_BASE_URL"] = base_url.removesuffix("/v1")
        variables |= {"ROW": text} if len(text) <= LONGEST_VARIABLE else {}
        inherited = {name: value for name, value in os.environ.items() if name not in ("ROW", "ANTHROPIC_AUTH_TOKEN")}
        # Files, because a pipe would be held open by any process that the program leaves behind.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(f"{text}\n".encode())
            stdin.seek(0)
            process = await asyncio.create_subprocess_exec(
                *words, stdin=stdin, stdout=stdout, stderr=stderr, env=inherited | variables
            )
            try:
                status = await process.wait()
            except asyncio.CancelledError:
                _kill(process.pid)
                raise
            said, complaint = _tail(stdout), shortened(_tail(stderr)[-2000:], 1000)
        if status in _NOT_RUNNABLE and complaint.startswith(f"{_SHELL_NAME}: ") and not said:
            raise UserError(f"{key} cannot be run: {complaint.removeprefix(f'{_SHELL_NAME}: ')}")
        if status:
            raise CallFailed(f"exited with status {status}: {complaint}")
        last = said.rpartition("\n")[2]
        try:
            return as_reward(json.loads(last))
        except ValueError:
            raise CallFailed(f"printed {last[:200]!r} last; print the reward on the last line, as JSON") from None

    yield agent


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return file.read().decode(errors="replace").strip()


def _kill(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()
