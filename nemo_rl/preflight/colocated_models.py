"""Checks that a colocated model, such as a teacher or PPO's value model, can share the policy's workers and tokens."""

from collections.abc import Iterator

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.config.schema.policy import PolicyConfig, TokenizerConfig
from nemo_rl.config.schema.recipe import CrossTokenizerRecipe, PPORecipe, Recipe, RolloutRecipe
from nemo_rl.data.chat.tokenizer import load_tokenizer, processor_of
from nemo_rl.models import quirks
from nemo_rl.models.loading import skeleton
from nemo_rl.models.source import with_tokenizer
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.preflight.problems import Preflight, position_problems, trainable_skeleton
from nemo_rl.training import layout, optimizer
from nemo_rl.training.trainer import training_extra

_LAYOUT = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size")


def check_teacher(
    found: Preflight, recipe: Recipe, key: str, teacher: PolicyConfig, device: str
) -> PreTrainedTokenizerBase | None:
    """Add a teacher's problems to `found`, and return its tokenizer, or None if that could not be loaded."""
    unreachable, tokenizer, policy = len(found.unreachable), None, recipe.policy
    with found.attempt():
        config = found.config_of(teacher)
        found.check_weights(teacher, config)
        if found.workers:
            found.problems += _colocation_problems(key, teacher, config, policy, found.workers.training_workers, device)
        found.problems += position_problems(teacher, config, skeleton(config))
        if isinstance(recipe, RolloutRecipe):  # it reads the student's tokens, so it needs no template
            sizes = policy.tokenizer.processor_kwargs if teacher.is_vlm else {}
            if teacher.tokenizer.processor_kwargs not in ({}, sizes):
                found.problems.append(f"the teacher sees the student's pixels; remove {key}.tokenizer.processor_kwargs")
            bare = TokenizerConfig(name=teacher.tokenizer.name, chat_template=None, processor_kwargs=sizes)
            teacher = teacher.model_copy(update={"tokenizer": bare})
        tokenizer = load_tokenizer(with_tokenizer(teacher)) if len(found.unreachable) == unreachable else None
    if isinstance(recipe, RolloutRecipe):
        found.problems += _on_policy_problems(key, teacher, policy)
        if tokenizer is not None and found.tokenizer is not None:
            name = f"{teacher.key('model_name')}={teacher.model_name}"
            found.problems += _tokenizer_problems(name, tokenizer, found.tokenizer)
    return tokenizer


def _on_policy_problems(key: str, teacher: PolicyConfig, policy: PolicyConfig) -> Iterator[str]:
    """Yield the reasons why the teacher could not read the student's samples."""
    if policy.is_vlm and not teacher.is_vlm:
        yield f"the teacher has to see the student's images; override with {key}.is_vlm=true"
    if (length := teacher.max_total_sequence_length) < (needed := policy.max_total_sequence_length):
        yield f"{key}.max_total_sequence_length={length} is less than the policy's; use {needed}"


def _tokenizer_problems(name: str, teacher: PreTrainedTokenizerBase, student: PreTrainedTokenizerBase) -> Iterator[str]:
    """Yield the differences that would make the student's ids or pixels mean something else to the teacher."""
    theirs, ours = processor_of(teacher), processor_of(student)
    if theirs and ours and theirs.form() != ours.form():
        yield (
            f"{name} takes images in another form than the policy, whose pixels it is shown; "
            "use a teacher with the policy's processor"
        )
    if teacher.get_vocab() != student.get_vocab():
        yield (
            f"{name} has another vocabulary than the policy, so an id would mean different text to the two; use a "
            "teacher with the policy's tokenizer, or cross-tokenizer distillation "
            "(`nemo-rl xtoken_off_policy_distillation`)"
        )


def cross_tokenizer_problems(recipe: CrossTokenizerRecipe) -> Iterator[str]:
    """Yield the problems with the keys of cross-tokenizer distillation."""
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


def value_problems(found: Preflight, recipe: PPORecipe, device: str) -> Iterator[str]:
    """Yield the problems with PPO's value model, which reads the policy's tokens."""
    if not (found.workers and found.config):
        return
    value, policy = recipe.value_model, recipe.policy
    config = found.config_of(value)
    found.check_weights(value, config, scalar_head=True)
    trainable_skeleton(found.with_its_adapter(value, config, scalar_head=True), config, scalar_head=True)
    if value.tokenizer.name not in (None, value.model_name, policy.tokenizer.name or policy.model_name):
        yield "the value model reads the policy's tokens; override with ~value.tokenizer"
    if "generation" in recipe.value.model_fields_set and value.generation != policy.generation:
        yield "the value model generates nothing; override with ~value.generation"
    if (size := value.train_global_batch_size) and recipe.samples_per_step % size:
        yield f"value.train_global_batch_size={size} does not divide a rollout's {recipe.samples_per_step} samples"
    yield from _colocation_problems("value", value, config, policy, found.workers.training_workers, device)
    if quirks.setting(config, "vocab_size") < quirks.setting(found.config, "vocab_size"):
        yield f"value.model_name={value.model_name} has fewer tokens than the policy; use one with its tokenizer"
    yield from optimizer.problems(value, saved=recipe.checkpointing.enabled and recipe.checkpointing.save_optimizer)
    if value.model_name != policy.model_name and found.tokenizer is not None and not found.unreachable:
        own = load_tokenizer(
            with_tokenizer(value.model_copy(update={"tokenizer": TokenizerConfig(chat_template=None)}))
        )
        if not found.tokenizer.get_vocab().items() <= own.get_vocab().items():
            yield f"value.model_name={value.model_name} has another vocabulary; use one with the policy's"


def _colocation_problems(
    key: str, model: PolicyConfig, config: PreTrainedConfig, policy: PolicyConfig, workers: int, device: str
) -> Iterator[str]:
    """Yield the problems with the back end and the parallel sizes of a model on the policy's workers."""
    if training_extra(model) != training_extra(policy):
        yield f"`{key}` shares the policy's workers, so it needs the same back end; remove {key}.megatron_cfg"
    elif model.megatron_cfg.enabled and ParallelDims.of(model, workers) != ParallelDims.of(policy, workers):
        sizes = {name: getattr(policy.parallelism, name) for name in _LAYOUT}
        fix = (f"{model.key(name)}={size}" for name, size in sizes.items() if getattr(model.parallelism, name) != size)
        yield f"a Megatron worker holds one layout, so `{key}` needs the policy's; override with {' '.join(fix)}"
    yield from layout.problems(model, workers, config, device)
