"""`Preflight`, which collects a recipe's problems so that all are reported at once, and the checks of one model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.checkpoints.format import verify_source
from nemo_rl.cluster import placement
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.loading import DataErrors, Splits, Unanswered
from nemo_rl.data.sampler import BatchSampler
from nemo_rl.environments import registry
from nemo_rl.errors import UnavailableError, UserError
from nemo_rl.models import frozen, lora, quirks, shapes
from nemo_rl.models.loading import load_config, skeleton
from nemo_rl.models.source import source_of
from nemo_rl.rollouts.reward_model import RewardModel
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.continued import with_its_adapter
from nemo_rl.training.state.initial import check_weights

logger = logging.getLogger(__name__)


@dataclass
class Preflight:
    """The results of checking a recipe. A field that could not be loaded is None, and one of the two lists says why.

    Attributes:
        problems: the mistakes in the recipe, its data or its models.
        unreachable: what could not be fetched, as when the Hub is down. The recipe may still be right.
    """

    problems: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)
    workers: placement.Placement | None = None
    config: PreTrainedConfig | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    data: Splits | None = None
    sampler: BatchSampler | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Record a `UserError` that the block raises, and go on after the block."""
        try:
            yield
        except UserError as raised:
            for error in raised.errors if isinstance(raised, DataErrors) else [raised]:
                known = self.unreachable if isinstance(error, UnavailableError) else self.problems
                if str(error) not in known:
                    known.append(str(error))

    def config_of(self, policy: PolicyConfig) -> PreTrainedConfig:
        """Load a model's config. If it cannot be fetched, return the bundled copy of its shape, where there is one.

        The checks can then go on, but the failure is recorded in `unreachable`, so no run starts.
        """
        try:
            return load_config(policy)
        except UnavailableError as error:
            if (config := shapes.stand_in(policy)) is None:
                raise
            self.unreachable.append(f"{error}. Its layout and memory are checked against the bundled shape")
            return config

    def check_weights(self, policy: PolicyConfig, config: PreTrainedConfig, *, scalar_head: bool = False) -> None:
        """Record why the model's files could not be loaded, unless the Hub is known to be out of reach."""
        within_reach = not self.unreachable or Path(policy.model_name).expanduser().is_dir()
        if within_reach and not quirks.untrainable(config):
            with self.attempt():
                verify_source(source_of(policy))
                check_weights(ModelSpec(policy, config, scalar_head=scalar_head))

    def with_its_adapter(self, policy: PolicyConfig, config: PreTrainedConfig, *, scalar_head: bool) -> PolicyConfig:
        """Return the config of a model that is trained, with the settings of any adapter that it continues."""
        if self.unreachable or not policy.parallelism.lora_cfg.enabled:
            return policy
        return with_its_adapter(policy, source_of(policy), config, scalar_head)

    def check_environments(
        self, configs: dict[str, EnvConfig], names: set[str], unanswered: Unanswered, device: str, *, on_megatron: bool
    ) -> None:
        """Record the problems of the environments in `names` and of their reward models, without starting any."""
        self.problems += registry.problems(configs, names, unanswered)
        for key, settings in registry.reward_models(configs, names).items():
            with self.attempt():
                model = RewardModel(key, settings)
                if self.workers:
                    model.check(self.workers.training_workers, device, on_megatron=on_megatron)


def trainable_skeleton(policy: PolicyConfig, config: PreTrainedConfig, *, scalar_head: bool) -> nn.Module:
    """Build the model on the meta device, and raise if it cannot have the head or the LoRA adapters asked for."""
    model = skeleton(config, scalar_head=scalar_head)
    if policy.parallelism.lora_cfg.enabled:
        lora.check_targets(model, policy.parallelism.lora_cfg, policy.key("lora_cfg"))
        in_nf4 = policy.parallelism.lora_cfg.base_precision == "nf4"
        if in_nf4 and (kinds := {name.rpartition(".")[2] for name in frozen.unquantised_layers(model)}):
            logger.warning(
                "%s.base_precision=nf4 leaves %s unquantised, since `%s` reads those weights in code of its own.",
                *(policy.key("lora_cfg"), ", ".join(sorted(kinds)), config.model_type),
            )
    return model


def position_problems(policy: PolicyConfig, config: PreTrainedConfig, model: nn.Module) -> Iterator[str]:
    """Yield a problem if sequences may be longer than the model's table of learnt position embeddings.

    Rotary positions have no table, so past their limit they only get worse, and that is allowed.
    """
    limit, length = quirks.setting(config, "max_position_embeddings"), policy.max_total_sequence_length
    tables = (".wpe", ".embed_positions", ".position_embeddings")
    if limit and limit < length and any(name.endswith(tables) for name, _ in model.named_modules()):
        key = policy.key("max_total_sequence_length")
        yield f"{key}={length} is more than the model's {limit} positions; use at most {limit}"
