"""What can be known about a recipe before any weights are loaded. A run and `nemo-rl check` both start here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.cluster import placement
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import PPORecipe, Recipe, RolloutRecipe, SFTRecipe
from nemo_rl.data.check import missing_files
from nemo_rl.data.hub import DataUnavailableError
from nemo_rl.data.loading import DataErrors, Splits, load_data
from nemo_rl.data.sampler import Sampler
from nemo_rl.data.tokenizer import TokenizerUnavailableError, load_tokenizer
from nemo_rl.environments import registry
from nemo_rl.errors import UserError
from nemo_rl.generation import registry as engines
from nemo_rl.generation.hosted.plan import Setting
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models import lora, quirks
from nemo_rl.models.loading import ModelUnavailableError, load_config, skeleton
from nemo_rl.run.reward_model import RewardModel
from nemo_rl.run.rollout_checks import rollout_problems
from nemo_rl.training import layout, optimizer
from nemo_rl.training.trainer import training_extra


@dataclass
class Preflight:
    """What was found. Whatever could not be had is None, with its reason in one of the two lists."""

    problems: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)
    workers: placement.Placement | None = None
    config: PreTrainedConfig | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    data: Splits | None = None
    sampler: Sampler | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except UserError as raised:
            for error in raised.errors if isinstance(raised, DataErrors) else [raised]:
                away = isinstance(error, ModelUnavailableError | TokenizerUnavailableError | DataUnavailableError)
                (self.unreachable if away else self.problems).append(str(error))


def colocation(recipe: Recipe) -> ColocatedConfig | None:
    return recipe.policy.generation.colocated if isinstance(recipe, RolloutRecipe) else None


def expected_device(cluster: ClusterConfig) -> str:
    """The workers' device, without asking a cluster: workers that are not on this machine are taken to have GPUs."""
    elsewhere = cluster.num_nodes > 1 or placement.ray_address() is not None
    on_gpus = cluster.device == "cuda" or (cluster.device == "auto" and (torch.cuda.is_available() or elsewhere))
    return "cuda" if on_gpus else "cpu"


def total_steps(recipe: Recipe, batches: int | None) -> int | None:
    """At most how many steps a run takes, given how many batches its epochs hold."""
    limits = (recipe.loop.max_num_steps, batches)
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)


def preflight(recipe: Recipe) -> Preflight:
    """Go as far as possible past each problem, so that all are reported at once."""
    found, policy, loop = Preflight(), recipe.policy, recipe.loop
    device = expected_device(recipe.cluster)
    with found.attempt():
        found.workers = placement.plan(recipe.cluster, colocation(recipe))
    with found.attempt():
        found.config = load_config(policy)
        found.problems += _model_problems(recipe, found.config)
    if found.workers:
        found.problems += layout.problems(policy, found.workers.training_workers, found.config, device)
    if policy.reward_model_cfg.enabled not in (None, recipe.scalar_head):
        found.problems.append("policy.reward_model_cfg.enabled must be true for `rm` and false otherwise; remove it")
    if found.config or policy.tokenizer.name not in (None, policy.model_name):
        with found.attempt():
            found.tokenizer = load_tokenizer(policy)

    found.problems += (missing := missing_files(recipe.data))
    if found.tokenizer is not None and not missing:
        with found.attempt():
            last_turn = isinstance(recipe, SFTRecipe) and recipe.sft.only_unmask_final
            found.data = load_data(
                recipe.data,
                policy,
                found.tokenizer,
                recipe.example_kind,
                seed=loop.seed,
                only_last_turn=last_turn,
                own_rewards=registry.own_rewards(recipe.env) if isinstance(recipe, RolloutRecipe) else (),
            )
            found.sampler = Sampler(
                found.data.train,
                recipe.examples_per_step,
                shuffle=recipe.data.shuffle,
                seed=loop.seed,
                max_epochs=loop.max_num_epochs,
            )
    steps = total_steps(recipe, found.sampler.total_batches) if found.sampler else 1
    found.problems += optimizer.problems(policy, steps)
    if isinstance(recipe, PPORecipe) and found.workers and found.config:
        with found.attempt():
            found.problems += _value_problems(recipe, found.config, found.workers.training_workers, device)
    if isinstance(recipe, RolloutRecipe):
        if found.config and found.tokenizer is not None:
            with found.attempt():
                StopRule(policy, found.config, found.tokenizer)
        found.problems += rollout_problems(recipe)
        if found.workers:
            with found.attempt():
                setting = Setting(policy, found.config, device, found.workers.generation)
                found.problems += engines.problems(setting, recipe.asynchrony)
        named = {dataset.env_name for dataset in recipe.data.datasets("train").values() if dataset.env_name}
        names, unanswered = (found.data.env_names, found.data.unanswered) if found.data else (named, [])
        found.problems += registry.problems(recipe.env, names | recipe.other_environments, unanswered)
        for key, settings in registry.reward_models(recipe.env, names | recipe.other_environments).items():
            with found.attempt():
                model = RewardModel(key, settings)
                if found.workers:
                    model.check(found.workers.training_workers, device, on_megatron=policy.megatron_cfg.enabled)
    return found


def _model_problems(recipe: Recipe, config: PreTrainedConfig) -> Iterator[str]:
    policy = recipe.policy
    model = skeleton(config, scalar_head=recipe.scalar_head)
    if policy.parallelism.lora_cfg.enabled:
        lora.targets(model, policy.parallelism.lora_cfg, policy.key("lora_cfg"))
    yield from position_problems(policy, config, model)


def _value_problems(recipe: PPORecipe, policy: PreTrainedConfig, workers: int, device: str) -> Iterator[str]:
    value = recipe.value_model
    skeleton(config := load_config(value), scalar_head=True)
    if training_extra(value) != training_extra(recipe.policy):
        yield "the value model shares the policy's workers, so it needs the same back end; remove value.megatron_cfg"
    elif value.megatron_cfg.enabled and layout.Layout.of(value, workers) != layout.Layout.of(recipe.policy, workers):
        yield "a Megatron worker holds one layout; give value.megatron_cfg the policy's parallel sizes"
    if quirks.setting(config, "vocab_size") < quirks.setting(policy, "vocab_size"):
        yield f"value.model_name={value.model_name} has fewer tokens than the policy; use one with its tokenizer"
    for problem in layout.problems(value, workers, config, device) + optimizer.problems(value):
        yield problem.replace("policy.", "value.")


def position_problems(policy: PolicyConfig, config: PreTrainedConfig, model: nn.Module) -> Iterator[str]:
    """Rotary positions only get worse past their limit; a table of learnt ones ends."""
    limit = quirks.setting(config, "max_position_embeddings")
    if (
        limit
        and limit < policy.max_total_sequence_length
        and any(
            name.endswith((".wpe", ".embed_positions", ".position_embeddings")) for name, _ in model.named_modules()
        )
    ):
        yield (
            f"policy.max_total_sequence_length={policy.max_total_sequence_length} is more than the model's "
            f"{limit} positions; use at most {limit}"
        )
