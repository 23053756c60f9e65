"""Plays the episodes of a verifiers environment, with its own harness, tools and rewards."""

# pyright: reportMissingImports=false

import contextlib
import copy
import itertools
import os
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

import pydantic
import verifiers.v1 as vf

from nemo_rl.environments.agents.external.relay import relaying
from nemo_rl.environments.agents.function import Agent, AgentReward, as_reward
from nemo_rl.environments.agents.host import CallFailed
from nemo_rl.errors import UserError, shortened

ENDLESS_ROWS = 10_000
"""How many tasks are taken from an infinite taskset, unless `max_samples` says."""
_KEY_VARIABLE = "NEMO_RL_RELAY_API_KEY"  # verifiers keeps a variable with API_KEY in its name from the harness


@contextlib.asynccontextmanager
async def rows(settings: dict[str, Any]) -> AsyncIterator[SimpleNamespace]:
    """Describe the taskset's tasks, each as the row that `start` rebuilds it from."""
    taskset = _environment(settings).taskset
    if hidden := [name for name, field in taskset.task_type().data_type().model_fields.items() if field.exclude]:
        raise UserError(f"{settings['key']}: a task travels as its data, which leaves out `{hidden[0]}`; include it")
    tasks = itertools.islice(taskset, settings["max_samples"] or (None if taskset.bounded else ENDLESS_ROWS))
    yield SimpleNamespace(description=[task.data.model_dump(mode="json") for task in tasks])


@contextlib.asynccontextmanager
async def start(settings: dict[str, Any]) -> AsyncIterator[Agent]:
    key, environment = settings["key"], _environment(settings)
    task_class = type(environment.taskset).task_type()

    async def agent(*, row: dict[str, Any], base_url: str, api_key: str, model: str) -> AgentReward:
        if "prompt" not in row:
            raise UserError(f"{key} makes its own rows; remove the dataset's dataset_name and data_path")
        task = task_class(task_class.data_type().model_validate(row), environment.config.taskset.task)
        on_policy = []

        def admit(trace: Any) -> None:
            if trace.agent.config.client == client:
                on_policy.append(trace)
                relay.episodes[trace.id] = base_url, api_key

        try:
            [slot] = environment.slots(task)
            episode = await environment.run_slot(slot, vf.ModelContext(model, client), on_trace=admit)
        finally:
            for trace in on_policy:
                del relay.episodes[trace.id]
        return _reward(key, episode, on_policy)

    async with relaying() as relay, environment.serving():
        os.environ[_KEY_VARIABLE] = relay.api_key
        client = vf.EvalClientConfig(base_url=relay.base_url, api_key_var=_KEY_VARIABLE)
        yield agent


def _environment(settings: dict[str, Any]) -> Any:
    """Load the environment. Its agents run on this machine, unless the recipe or its author has chosen a runtime."""
    key, given = settings["key"], copy.deepcopy(settings["config"])
    for role in given.values():
        if isinstance(role, dict) and isinstance(role.get("harness"), dict) and role["harness"].get("id", "") is None:
            role["harness"]["id"] = "null"  # YAML reads that name as no value, for which verifiers would choose `bash`
    try:
        config = vf.resolve_env_config(given)
        for name, harness in config.agent_harnesses().items():
            if "runtime" in (role := getattr(config, name)).model_fields_set:
                continue
            # verifiers' own default would rent a sandbox for each episode, and open a tunnel to this machine.
            if (kind := type(vf.load_harness(harness))).EXECUTES_CODE or kind.NEEDS_CONTAINER:
                raise UserError(
                    f"{key}: the `{harness.id}` harness runs the model's commands; choose where with "
                    f"{key}.{name}.runtime.type=docker, prime or subprocess, or for a chat with only the taskset's "
                    f"own tools, set {key}.{name}.harness.id=null"
                )
            config = config.model_copy(update={name: role.model_copy(update={"runtime": vf.SubprocessConfig()})})
        return vf.load_environment(config)
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, (key, *fault['loc'])))}: {fault['msg']}" for fault in error.errors())
        raise UserError("; ".join(faults)) from error
    except ModuleNotFoundError as error:
        fix = f"list its folder or its requirement in {key.rpartition('.')[0]}.packages"
        raise UserError(f"{key}: {error.__cause__ or error}; {fix}") from error


def _reward(key: str, episode: Any, on_policy: list[Any]) -> AgentReward:
    """Return the reward of the one run that called the policy. `on_policy` has those of earlier attempts too."""
    final = {trace.id for trace in episode.traces}
    kept = [trace for trace in on_policy if trace.id in final]
    if len(kept) > 1 or any(not trace.agent.trainable for trace in kept):
        names = ", ".join(f"`{trace.agent.name}`" for trace in kept)
        raise UserError(
            f"{key}: the policy played {names} in one episode, and only one run of one trainable agent can be "
            f"trained; give each other agent a model of its own, with {key}.<agent>.model and .client"
        )
    if not episode.ok:
        errors = [error for own in (*episode.traces, episode) for error in own.errors]
        raise CallFailed("failed" + "".join(f" with {own.type}: {shortened(own.message, 800)}" for own in errors[-1:]))
    if not kept:
        raise UserError(f"{key}: every agent has a `client` of its own; remove that of the one that is to be trained")
    if any(trace.calls for trace in on_policy if trace.id not in final):
        raise CallFailed("was retried by verifiers, so not all of its calls earned the reward")
    parts = {name: part.score for name, part in kept[0].rewards.items() if part is not None}
    return as_reward(parts | {"reward": kept[0].reward})
