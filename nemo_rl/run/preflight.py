"""What can be known about a recipe before any weights are loaded. A run and `nemo-rl check` both start here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.cluster import devices, placement
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.config.schema.policy import PolicyConfig, TokenizerConfig
from nemo_rl.config.schema.recipe import (
    CrossTokenizerRecipe,
    DistillationRecipe,
    PPORecipe,
    Recipe,
    RolloutRecipe,
    SFTRecipe,
)
from nemo_rl.config.tree import in_keys_of
from nemo_rl.data.check import missing_files
from nemo_rl.data.loading import DataErrors, Splits, load_data
from nemo_rl.data.sampler import Sampler
from nemo_rl.data.taught import with_teachers
from nemo_rl.data.tokenizer import load_tokenizer, processor_of
from nemo_rl.environments import registry
from nemo_rl.errors import UnavailableError, UserError
from nemo_rl.generation import registry as engines
from nemo_rl.generation.hosted.plan import Setting
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models import lora, quirks, shapes
from nemo_rl.models.loading import load_config, skeleton
from nemo_rl.run.reward_model import RewardModel
from nemo_rl.run.rollout_checks import rollout_problems
from nemo_rl.run.teachers import under_key, unscored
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
                known = self.unreachable if isinstance(error, UnavailableError) else self.problems
                if str(error) not in known:
                    known.append(str(error))

    def config_of(self, policy: PolicyConfig, key: str = "policy") -> PreTrainedConfig:
        """A bundled model's shape stands in for a config that cannot be fetched. A run still stops at `unreachable`."""
        try:
            with under_key(key):
                return load_config(policy)
        except UnavailableError as error:
            if (config := shapes.stand_in(policy)) is None:
                raise
            self.unreachable.append(f"{error}. Its layout and memory are checked against the bundled shape")
            return config


def colocation(recipe: Recipe) -> ColocatedConfig | None:
    return recipe.policy.generation.colocated if isinstance(recipe, RolloutRecipe) else None


def expected_device(cluster: ClusterConfig) -> str:
    """The workers' device, without asking a cluster: workers that are not on this machine are taken to have GPUs."""
    elsewhere = cluster.num_nodes > 1 or placement.ray_address() is not None
    return cluster.device if cluster.device != "auto" else devices.accelerator() or ("cuda" if elsewhere else "cpu")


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
        found.config = found.config_of(policy)
        found.problems += _model_problems(recipe, found.config)
    if found.workers:
        found.problems += layout.problems(policy, found.workers.training_workers, found.config, device)
    if policy.reward_model_cfg.enabled not in (None, recipe.scalar_head):
        found.problems.append("policy.reward_model_cfg.enabled must be true for `rm` and false otherwise; remove it")
    if (found.config and not found.unreachable) or policy.tokenizer.name not in (None, policy.model_name):
        with found.attempt():
            found.tokenizer = load_tokenizer(policy)

    teachers = [_teacher(found, recipe, key, model, device) for key, model in recipe.teacher_models.items()]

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
                own_rewards=_need_no_answer(recipe),
            )
            if isinstance(recipe, CrossTokenizerRecipe) and None not in teachers:
                found.data = with_teachers(found.data, recipe, found.tokenizer, teachers)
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
            config = found.config_of(recipe.value_model, "value")
            found.problems += _value_problems(recipe, config, found.config, found.workers.training_workers, device)
            name = recipe.value_model.model_name
            if name != policy.model_name and found.tokenizer is not None and not found.unreachable:
                with under_key("value"):
                    plain = {"tokenizer": TokenizerConfig(chat_template=None)}
                    own = load_tokenizer(recipe.value_model.model_copy(update=plain))
                if not found.tokenizer.get_vocab().items() <= own.get_vocab().items():
                    found.problems.append(f"value.model_name={name} has another vocabulary; use one with the policy's")
    if isinstance(recipe, CrossTokenizerRecipe):
        found.problems += _cross_tokenizer_problems(recipe)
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
        single_turn = isinstance(recipe, DistillationRecipe) and recipe.loop.max_rollout_turns == 1
        if single_turn and found.data and unscored(recipe, found.data):  # further turns would need the environments
            names, unanswered = set(), []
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


def _need_no_answer(recipe: Recipe) -> dict[str, list[str]]:
    """Distillation learns from prompts alone, so there the default environment is among them."""
    own = registry.own_rewards(recipe.env) if isinstance(recipe, RolloutRecipe) else {}
    return {"math": [], **own} if isinstance(recipe, DistillationRecipe) else own


def _teacher(
    found: Preflight, recipe: Recipe, key: str, teacher: PolicyConfig, device: str
) -> PreTrainedTokenizerBase | None:
    """Notes a teacher's problems, and returns its tokenizer."""
    away, tokenizer = len(found.unreachable), None
    with found.attempt():
        config = found.config_of(teacher, key)
        if found.workers:
            found.problems += _guest_problems(
                key, teacher, config, recipe.policy, found.workers.training_workers, device
            )
        with under_key(key):
            problems = position_problems(teacher, config, skeleton(config))
            found.problems += [in_keys_of(key, problem) for problem in problems]
            if isinstance(recipe, DistillationRecipe):  # it reads the student's tokens, so it needs no template
                sizes = recipe.policy.tokenizer.processor_kwargs if teacher.is_vlm else {}
                if teacher.tokenizer.processor_kwargs not in ({}, sizes):
                    found.problems.append(
                        f"the teacher sees the student's pixels; remove {key}.tokenizer.processor_kwargs"
                    )
                reading = TokenizerConfig(name=teacher.tokenizer.name, chat_template=None, processor_kwargs=sizes)
                teacher = teacher.model_copy(update={"tokenizer": reading})
            tokenizer = load_tokenizer(teacher) if len(found.unreachable) == away else None
    if isinstance(recipe, DistillationRecipe):
        if recipe.policy.is_vlm and not teacher.is_vlm:
            found.problems.append(f"the teacher has to see the student's images; override with {key}.is_vlm=true")
        theirs, ours = (None if one is None else processor_of(one) for one in (tokenizer, found.tokenizer))
        if theirs and ours and theirs.form() != ours.form():
            found.problems.append(
                f"{key}.model_name={teacher.model_name} takes images in another form than the policy, whose pixels it "
                "is shown; use a teacher with the policy's processor"
            )
        if (length := teacher.max_total_sequence_length) < (needed := recipe.policy.max_total_sequence_length):
            found.problems.append(f"{key}.max_total_sequence_length={length} is less than the policy's; use {needed}")
        if (
            tokenizer is not None
            and found.tokenizer is not None
            and tokenizer.get_vocab() != found.tokenizer.get_vocab()
        ):
            found.problems.append(
                f"{key}.model_name={teacher.model_name} has another vocabulary than the policy, so an id would mean "
                "different text to the two; use a teacher with the policy's tokenizer, or cross-tokenizer "
                "distillation (`nemo-rl xtoken_off_policy_distillation`)"
            )
    return tokenizer


def _cross_tokenizer_problems(recipe: CrossTokenizerRecipe) -> Iterator[str]:
    loss, size, examples = recipe.loss_fn, recipe.policy.train_global_batch_size, recipe.examples_per_step
    if size and examples % size:
        yield (
            f"policy.train_global_batch_size={size} does not divide distillation.num_prompts_per_step={examples}; "
            f"use {examples}"
        )
    for key, model in {"policy": recipe.policy, **recipe.teacher_models}.items():
        if model.is_vlm:
            yield f"cross-tokenizer distillation takes text only; override with {key}.is_vlm=false"
            break
    if not (loss.dynamic_loss_scaling or loss.kl_loss_weight or loss.ce_loss_scale):
        yield "loss_fn.kl_loss_weight and loss_fn.ce_loss_scale are both 0, so nothing would be learnt; raise one"


def _guest_problems(
    key: str, guest: PolicyConfig, config: PreTrainedConfig, policy: PolicyConfig, workers: int, device: str
) -> Iterator[str]:
    """Of a second model on the policy's workers."""
    if training_extra(guest) != training_extra(policy):
        yield f"`{key}` shares the policy's workers, so it needs the same back end; remove {key}.megatron_cfg"
    elif guest.megatron_cfg.enabled and layout.Layout.of(guest, workers) != layout.Layout.of(policy, workers):
        yield f"a Megatron worker holds one layout; give {key}.megatron_cfg the policy's parallel sizes"
    yield from (in_keys_of(key, problem) for problem in layout.problems(guest, workers, config, device))


def _value_problems(
    recipe: PPORecipe, config: PreTrainedConfig, policy: PreTrainedConfig, workers: int, device: str
) -> Iterator[str]:
    value = recipe.value_model
    with under_key("value"):
        model = skeleton(config, scalar_head=True)
        if value.parallelism.lora_cfg.enabled:
            lora.targets(model, value.parallelism.lora_cfg, value.key("lora_cfg"))
    if value.tokenizer.name not in (None, value.model_name, recipe.policy.tokenizer.name or recipe.policy.model_name):
        yield "the value model reads the policy's tokens; override with ~value.tokenizer"
    if "generation" in recipe.value.model_fields_set and value.generation != recipe.policy.generation:
        yield "the value model generates nothing; override with ~value.generation"
    if (size := value.train_global_batch_size) and recipe.samples_per_step % size:
        yield f"value.train_global_batch_size={size} does not divide a rollout's {recipe.samples_per_step} samples"
    yield from _guest_problems("value", value, config, recipe.policy, workers, device)
    if quirks.setting(config, "vocab_size") < quirks.setting(policy, "vocab_size"):
        yield f"value.model_name={value.model_name} has fewer tokens than the policy; use one with its tokenizer"
    yield from (in_keys_of("value", problem) for problem in optimizer.problems(value))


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
