"""Starts a run's environments."""

from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.registry import Environments
from nemo_rl.run.reward_model import RewardModel


def start_environments(configs: dict[str, EnvConfig], names: set[str], workers: WorkerGroup) -> Environments:
    """Reward models are loaded on `workers`, beside whatever else is there."""
    return Environments(configs, names, lambda key, config: RewardModel(key, config).start(workers))
