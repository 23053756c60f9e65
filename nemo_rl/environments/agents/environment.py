"""An environment whose episodes are played as chats: by a user's agent, or by the model with the recipe's tools."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.agents.external import launch as external
from nemo_rl.environments.agents.pool import HostPool, Program
from nemo_rl.environments.interface import Episode, Reward, Scorer
from nemo_rl.environments.pool import MAX_FAILED_BATCHES, ConsecutiveFailures
from nemo_rl.environments.tally import note
from nemo_rl.errors import UserError, one_line
from nemo_rl.plugins import cannot_load

logger = logging.getLogger(__name__)

AGENTS = ("agent", "agent_command", *external.PACKAGES)
"""The keys that give an environment an agent, which calls the endpoint and returns the reward."""
TOOLS = ("tools", "mcp_servers")
KEYS = (*AGENTS, *TOOLS, "max_agent_calls", "max_concurrency", "packages")


def has_agent(config: EnvConfig) -> bool:
    return any(getattr(config, field) for field in AGENTS)


def plays_chats(config: EnvConfig) -> bool:
    """Return whether the environment has an agent or tools."""
    return has_agent(config) or any(getattr(config, field) for field in TOOLS)


def _program(key: str, config: EnvConfig) -> Program:
    if config.agent:
        return Program(f"{__package__}.function:start", {"key": f"{key}.agent", "agent": config.agent})
    if command := config.agent_command:
        return Program(f"{__package__}.command:start", {"key": f"{key}.agent_command", "command": command})
    if external.package_of(config):
        return external.program(key, config)
    servers = [server.model_dump() for server in config.mcp_servers]
    return Program(f"{__package__}.tools:start", {"key": key, "tools": config.tools, "mcp_servers": servers})


class ChatEnvironment(Scorer):
    """Holds the processes of an agent or of tools. `rollouts.agents` plays the episodes.

    An episode's reward is what its agent returned, plus what `scorer` gives to its conversation.
    """

    def __init__(self, key: str, config: EnvConfig, scorer: Scorer | None) -> None:
        self.key, self.config, self.scorer = key, config, scorer
        self.timeout = config.timeout_seconds or 600
        self.max_concurrency = config.max_concurrency or (
            32 if config.agent_command else 128 if config.verifiers else 1024
        )
        self._failed_batches = ConsecutiveFailures()
        self.pool = HostPool(key, _program(key, config), config.num_workers or 1, config.startup_timeout_seconds)
        self.tools: list[dict[str, Any]] | None = None if has_agent(config) else self.pool.description
        """The schemas of the recipe's tools, or None if there is an agent."""
        sessions = (self.pool.description or 0) * (config.num_workers or 1) if config.openenv else 0
        if 0 < sessions < self.max_concurrency:  # An episode that waited for a session would use up its time.
            self.max_concurrency = sessions
            advice = f"raise `max_concurrent_envs` in its app, or {key}.num_workers"
            logger.warning("%s: its server limits the episodes at once to %d; for more, %s", key, sessions, advice)

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return [reward.total for reward in self.score_parts(episodes)]

    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        played = [episode for episode in episodes if not episode.error]
        scores = iter(self.scorer.score_parts(played) if self.scorer and played else [Reward(0.0, {})] * len(played))
        rewards = [Reward(None, {}) if episode.error else _added(episode, next(scores)) for episode in episodes]
        note(self._review, episodes)
        return rewards

    def _review(self, episodes: list[Episode]) -> None:
        if failed := [episode for episode in episodes if episode.error]:
            first = f"on {failed[0].source}, the {'episode' if self.tools else 'agent'} {failed[0].error}"
            first = one_line(first, 1200)
            logger.warning("%s: %d of %d episodes failed; %s", self.key, len(failed), len(episodes), first)
            if self._failed_batches.add(len(failed) == len(episodes)) >= MAX_FAILED_BATCHES:
                raise UserError(
                    f"{self.key}: every episode has failed in {MAX_FAILED_BATCHES} batches in a row; {first}"
                )
        else:
            self._failed_batches.add(False)

    def close(self) -> None:
        self.pool.close()


def _added(episode: Episode, score: Reward) -> Reward:
    parts = dict(episode.agent_rewards or {})
    total = parts.pop("reward", 0.0)
    return Reward(None if score.total is None else math.fsum((total, score.total)), parts | score.parts)


def problems(key: str, config: EnvConfig) -> Iterator[str]:
    """Yield what is wrong with an environment's agent or tools, as far as that shows without running them."""
    given = [field for field in (*AGENTS, *TOOLS) if getattr(config, field)]
    if has_agent(config) and len(given) > 1:
        yield f"{key} has both {given[0]} and {given[1]}; keep one, since an agent brings its own tools"
    if not given and "max_agent_calls" in config.model_dump(exclude_defaults=True):
        yield f"{key}.max_agent_calls is for an agent or for tools, and there are none; remove it"
    if not given and config.max_concurrency and not config.class_path:
        yield f"{key}.max_concurrency is for an agent, tools or a class_path, and there are none; remove it"
    yield from external.problems(key, config)
    targets = {"agent": config.agent} | {f"tools.{index}": tool for index, tool in enumerate(config.tools)}
    for field, target in targets.items():
        if target and (problem := cannot_load(target)):
            yield f"{key}.{field}={target}: {problem}"
