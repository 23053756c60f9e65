"""Whole recipes."""

from pydantic import Field

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.grpo import GRPOConfig, PolicyLossConfig
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.config.schema.policy import PolicyConfig


class Recipe(Section):
    """The sections that every algorithm has."""

    policy: PolicyConfig
    data: DataConfig = DataConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()


class GRPORecipe(Recipe):
    grpo: GRPOConfig = GRPOConfig()
    loss_fn: PolicyLossConfig = PolicyLossConfig()
    env: dict[str, EnvConfig] = Field(default_factory=dict)
