"""Starts a run's environments."""

from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.registry import Environments


def start_environments(configs: dict[str, EnvConfig], names: set[str], workers: WorkerGroup) -> Environments:
    return Environments(configs, names)
