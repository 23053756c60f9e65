"""Whole recipes, and what each asks of a run."""

from abc import abstractmethod
from typing import ClassVar, Literal

from pydantic import Field

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.grpo import GRPOConfig, LoopConfig, PolicyLossConfig
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.supervised import DPOConfig, RMConfig, SFTConfig

SUPERVISED_BATCH_SIZE = 32


class Recipe(Section):
    """The sections that every algorithm has."""

    algorithm: ClassVar[str]
    example_kind: ClassVar[Literal["prompt", "conversation", "pair"]]
    scalar_head: ClassVar[bool] = False

    policy: PolicyConfig
    data: DataConfig = DataConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    @abstractmethod
    def loop(self) -> LoopConfig:
        """The algorithm's own section."""

    @property
    def examples_per_step(self) -> int:
        """Prompts, conversations or pairs."""
        return self.policy.train_global_batch_size or SUPERVISED_BATCH_SIZE

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def steps_ahead(self) -> int:
        """How many steps' examples the algorithm works on before their turn."""
        return 0


class GRPORecipe(Recipe):
    algorithm = "grpo"
    example_kind = "prompt"

    grpo: GRPOConfig = GRPOConfig()
    loss_fn: PolicyLossConfig = PolicyLossConfig()
    env: dict[str, EnvConfig] = Field(default_factory=dict)

    @property
    def loop(self) -> GRPOConfig:
        return self.grpo

    @property
    def examples_per_step(self) -> int:
        return self.grpo.num_prompts_per_step

    @property
    def uses_reference(self) -> bool:
        return self.loss_fn.reference_policy_kl_penalty > 0

    @property
    def steps_ahead(self) -> int:
        return self.grpo.async_grpo.max_trajectory_age_steps if self.grpo.async_grpo.enabled else 0

    @property
    def samples_per_step(self) -> int:
        return self.grpo.num_prompts_per_step * self.grpo.num_generations_per_prompt

    @property
    def updates_per_step(self) -> int:
        return self.samples_per_step // (self.policy.train_global_batch_size or self.samples_per_step)


class SFTRecipe(Recipe):
    algorithm = "sft"
    example_kind = "conversation"

    sft: SFTConfig = SFTConfig()

    @property
    def loop(self) -> SFTConfig:
        return self.sft


class DPORecipe(Recipe):
    algorithm = "dpo"
    example_kind = "pair"

    dpo: DPOConfig = DPOConfig()

    @property
    def loop(self) -> DPOConfig:
        return self.dpo

    @property
    def uses_reference(self) -> bool:
        return True


class RMRecipe(Recipe):
    algorithm = "rm"
    example_kind = "pair"
    scalar_head = True

    rm: RMConfig = RMConfig()

    @property
    def loop(self) -> RMConfig:
        return self.rm


RECIPES: dict[str, type[Recipe]] = {recipe.algorithm: recipe for recipe in (GRPORecipe, SFTRecipe, DPORecipe, RMRecipe)}
