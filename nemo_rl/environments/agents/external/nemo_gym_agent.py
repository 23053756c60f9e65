"""Starts the servers of a NeMo Gym config, and has its agents play the episodes."""

# pyright: reportMissingImports=false

import asyncio
import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import sys
import tomllib
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import aiohttp
from nemo_gym import PARENT_DIR, global_config
from nemo_gym.config_types import ConfigError
from nemo_gym.server_utils import HeadServer, ServerClient
from omegaconf import OmegaConf

from nemo_rl.environments.agents.external.asgi import serving
from nemo_rl.environments.agents.external.relay import HEADER, Relay, relaying
from nemo_rl.environments.agents.function import Agent, AgentReward, as_reward
from nemo_rl.environments.agents.host import CallFailed
from nemo_rl.errors import UserError, shortened

_LOOPBACK, _POLICY = "127.0.0.1", "responses_api_models/vllm_model/configs/vllm_model.yaml"
_NEED_GPUS = ("local_vllm_model", "local_vllm_model_proxy", "genrm_model")


class _Server(NamedTuple):
    """One server of the config: its name there, its kind, the folder of its code, and its own settings."""

    name: str
    kind: str
    folder: Path
    settings: Any

    @property
    def url(self) -> str:
        return f"http://{self.settings.host}:{self.settings.port}"


@contextlib.asynccontextmanager
async def requirements(settings: dict[str, Any]) -> AsyncIterator[SimpleNamespace]:
    """Describe what the config's servers need beside Gym, as their own folders list it."""
    lines = []
    for server in _configure(settings)[1]:
        if (file := server.folder / "requirements.txt").is_file():
            lines += [line.partition(" #")[0].strip() for line in file.read_text().splitlines()]
        else:
            lines += tomllib.loads((server.folder / "pyproject.toml").read_text())["project"].get("dependencies", [])
    is_gym = ("nemo-gym", "nemo_gym", "-e nemo-gym", "-e nemo_gym", "-e ../..")
    yield SimpleNamespace(description=sorted({line for line in lines if line and not line.startswith(("#", *is_gym))}))


@contextlib.asynccontextmanager
async def rows(settings: dict[str, Any]) -> AsyncIterator[SimpleNamespace]:
    """Describe the rows of the agents' `datasets` whose type is `split`."""
    key, split, found = settings["key"], settings["split"], []
    listed = [(server, own) for server in _configure(settings)[1] for own in server.settings.get("datasets") or ()]
    for server, dataset in listed:
        if dataset.type != split:
            continue
        if not (files := [file for root in (Path(), PARENT_DIR) if (file := root / dataset.jsonl_fpath).is_file()]):
            raise UserError(
                f"{key}: `{server.name}` lists {dataset.jsonl_fpath}, which is not here; download it as NeMo Gym says, "
                "or set the dataset's data_path to a file, or its split to `example`"
            )
        with files[0].open() as lines:
            own = (json.loads(line) for line in lines if line.strip())
            reference = {"agent_ref": {"type": server.kind, "name": server.name}}
            found += [row | reference for row in itertools.islice(own, settings["max_samples"])]
    if not found:
        types = ", ".join(sorted({dataset.type for _, dataset in listed})) or "none"
        raise UserError(
            f"{key} lists no `{split}` dataset; set the dataset's data_path, or its split: there are {types}"
        )
    yield SimpleNamespace(description=found)


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator[Agent]:
    key = settings["key"]

    async def agent(*, row: dict[str, Any], base_url: str, api_key: str, model: str) -> AgentReward:
        if "responses_create_params" not in row:
            raise UserError(f"{key} needs rows with `responses_create_params`; give it one of NeMo Gym's datasets")
        name = (row.get("agent_ref") or {}).get("name") or (next(iter(agents)) if len(agents) == 1 else None)
        if name not in agents:
            raise UserError(f"{key}: a row's agent_ref.name is {name}; it must be one of {', '.join(agents)}")
        relay.episodes[episode := secrets.token_hex(16)] = base_url, api_key
        try:
            async with client.post(f"{agents[name].url}/run", json=row, headers={HEADER: episode}) as answer:
                text = await answer.text()
        finally:
            del relay.episodes[episode]
        if relay.had_stray_call:
            raise UserError(
                f"{key}: a server called the policy outside an episode, as a judge does, or through a client other "
                "than Gym's; give a judge a model server of its own, and use an agent that calls through Gym"
            )
        if not answer.ok:
            raise CallFailed(f"got {answer.status} from `{name}`: {shortened(text, 800)}")
        result = json.loads(text)
        if (result.get("instance_config") or {}).get("mask_sample"):
            raise CallFailed("flagged its sample with `mask_sample`")
        return as_reward((result.get("reward_components") or {}) | {"reward": result.get("reward")})

    async with contextlib.AsyncExitStack() as stack:
        relay = await stack.enter_async_context(relaying())
        listener = stack.enter_context(socket.create_server((_LOOPBACK, 0)))
        config, servers = _configure(settings, relay, listener.getsockname()[1])
        if not (agents := {server.name: server for server in servers if server.kind == "responses_api_agents"}):
            raise UserError(f"{key} has no agent; list an environment's config in {key}.config_paths")
        # A cookie that was kept would put all episodes into one session of the environment.
        options = {"connector": aiohttp.TCPConnector(limit=0), "cookie_jar": aiohttp.DummyCookieJar()}
        client = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), **options))
        head = HeadServer(config=ServerClient.load_head_server_config())  # Some agents ask it for the config.
        await stack.enter_async_context(serving(head.setup_webserver(), listener))
        processes = [await stack.enter_async_context(_running(server, config)) for server in servers]
        for server, process in zip(servers, processes, strict=True):
            await _until_up(key, server, process, client)
            stack.callback(asyncio.create_task(_exit_with(key, server, process)).cancel)
        yield agent


def _configure(settings: dict[str, Any], relay: Relay | None = None, head_port: int = 0) -> tuple[Any, list[_Server]]:
    """Have Gym read its config, with the policy behind `relay` and every server on the loopback interface."""
    key, given = settings["key"], settings["config"]
    paths = given.get("config_paths") or []
    ours = {
        "policy_base_url": relay.base_url if relay else "",
        "policy_api_key": relay.api_key if relay else "",
        "policy_model_name": "policy",
        "head_server": {"host": _LOOPBACK, "port": head_port},
        "use_absolute_ip": False,
        "ray_head_node_address": None,
        "uvicorn_logging_show_200_ok": True,  # `gym_server` hides them all, and Gym would announce its own filter.
    }
    parser, initial = global_config.GlobalConfigDictParser(), OmegaConf.create(given | ours)
    try:
        if not any("policy_model" in own for own in parser.load_extra_config_paths(paths)[1]):
            chosen = given.get("policy_model", {}).get("responses_api_models", {"vllm_model": {}})
            initial.config_paths = [_POLICY] * ("vllm_model" in chosen) + paths
        options = global_config.GlobalConfigDictParserConfig(
            initial_global_config_dict=initial, skip_load_from_cli=True
        )
        config = global_config.get_global_config_dict(options)
    except ConfigError as error:
        raise UserError(f"{key}: {error}") from error
    servers = []
    for instance in parser.filter_for_server_instance_configs(config):
        [(kind, block)] = config[instance.name].items()
        [(code, own)] = block.items()
        if code in _NEED_GPUS:
            raise UserError(
                f"{key}: `{instance.name}` would take GPUs; serve that model, and name it as a `vllm_model`"
            )
        folders = [root / kind / code for root in (Path.cwd(), PARENT_DIR)]
        if not (found := [folder for folder in folders if (folder / own.entrypoint).is_file()]):
            raise UserError(f"{key}: `{instance.name}` has no {folders[0] / own.entrypoint}, and Gym ships none")
        own.host, own.num_workers = _LOOPBACK, None  # Further workers would start without `gym_server`.
        if own.get("return_token_id_information"):  # The endpoint records the ids.
            own.return_token_id_information = False
        servers.append(_Server(instance.name, kind, found[0], own))
    return config, servers


@contextlib.asynccontextmanager
async def _running(server: _Server, config: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
        global_config.NEMO_GYM_CONFIG_DICT_ENV_VAR_NAME: OmegaConf.to_yaml(config),
        global_config.NEMO_GYM_CONFIG_PATH_ENV_VAR_NAME: server.name,
        "PYTHONPATH": os.pathsep.join([str(server.folder), os.environ["PYTHONPATH"], str(server.folder.parents[1])]),
    }
    command = [sys.executable, "-P", "-m", f"{__package__}.gym_server", server.kind, server.settings.entrypoint]
    process = await asyncio.create_subprocess_exec(*command, cwd=server.folder, env=variables)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.send_signal(signal.SIGINT)
            await asyncio.wait_for(process.wait(), 3)


async def _until_up(key: str, server: _Server, process: asyncio.subprocess.Process, client: Any) -> None:
    while process.returncode is None:
        with contextlib.suppress(aiohttp.ClientError):
            async with client.get(server.url):
                return
        await asyncio.sleep(0.1)
    raise UserError(
        f"{key}: the server `{server.name}` ended as it started, for the reason printed above; "
        f"if it lacks a module, add its package to {key.rpartition('.')[0]}.packages"
    )


async def _exit_with(key: str, server: _Server, process: asyncio.subprocess.Process) -> None:
    """Gym would retry a dead server for ever. When this process ends, the driver fails its episodes and starts anew."""
    print(f"{key}: the server `{server.name}` ended with status {await process.wait()}", file=sys.stderr, flush=True)
    os._exit(1)
