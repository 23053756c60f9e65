"""How the KV cache's budget is spent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from nemo_rl.config.schema.generation import BuiltinConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.backends.builtin.samples import Group

GIB = 2**30


@dataclass(frozen=True)
class Plan:
    """A cache's shape: rows for prompts and rows for completions, and how many tokens a row of each holds."""

    prompts: int
    prompt_length: int
    samples: int
    sample_length: int

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_length + self.samples * self.sample_length


def plans(groups: Sequence[Group], token_bytes: int, limits: BuiltinConfig) -> Iterator[tuple[Sequence[Group], Plan]]:
    """The widest batch that the budget allows, in a cache no larger than the groups can use.

    There is one plan for all groups, unless the longest prompt and the longest completion do not fit together.
    """
    budget = int(limits.kv_cache_gb * GIB) // token_bytes
    prompt_length = max(len(group.prompt) for group in groups)
    sample_length = max(group.max_new_tokens for group in groups) - 1  # the last token is never read
    total = sum(len(group.samples) for group in groups)
    # A group's last straggler keeps its prompt's row. Without spare rows, no new group could join meanwhile.
    spare = budget // 4 // prompt_length
    for samples in range(min(total, limits.max_batch_size), 0, -1):
        prompts = min(len(groups), samples, math.ceil(samples * len(groups) / total) + spare)
        plan = Plan(prompts, prompt_length, samples, sample_length)
        if plan.tokens <= budget:
            yield groups, plan
            return
    if len(groups) == 1:
        raise never_fits(groups[0], token_bytes, limits)
    ordered = sorted(groups, key=lambda group: len(group.prompt))
    yield from plans(ordered[: len(groups) // 2], token_bytes, limits)
    yield from plans(ordered[len(groups) // 2 :], token_bytes, limits)


def never_fits(group: Group, token_bytes: int, limits: BuiltinConfig) -> UserError:
    needed = (len(group.prompt) + group.max_new_tokens) * token_bytes / GIB
    return UserError(
        f"policy.generation.builtin_cfg.kv_cache_gb={limits.kv_cache_gb:g} cannot hold one sample of "
        f"{len(group.prompt)} prompt tokens and {group.max_new_tokens} new ones; raise it to {needed * 1.01:.3g} "
        "or more, or lower policy.generation.max_new_tokens"
    )


def token_bytes(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """One token's keys and values in all layers, as far as a config tells. Recurrent state is not counted."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None)
    numbers = 0
    for index in range(getattr(text, "num_hidden_layers", 0) - (getattr(text, "num_kv_shared_layers", 0) or 0)):
        layer = text.per_layer_config[index]
        heads = getattr(layer, "num_attention_heads", 0)
        if not heads or (kinds and kinds[index] in ("linear_attention", "mamba", "conv")):
            continue
        size = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None) or layer.hidden_size // heads
        value_size = getattr(layer, "v_head_dim", None) or size
        numbers += (getattr(layer, "num_key_value_heads", None) or heads) * (size + value_size)
    return numbers * dtype.itemsize


def cache_bytes(
    policy: PolicyConfig,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    samples: int,
    prompts: int,
    prompt_length: int | None = None,
) -> int:
    """The most that a worker's KV cache takes for `samples` completions of `prompts` prompts, whose longest has
    `prompt_length` tokens or, by default, as many as the recipe allows."""
    limits, longest = policy.generation.builtin_cfg, policy.max_total_sequence_length - 1
    rows = min(samples, limits.max_batch_size)
    new_tokens = min(policy.generation.max_new_tokens or longest, longest)
    plan = Plan(min(prompts, rows), prompt_length or longest, rows, new_tokens - 1)
    return min(plan.tokens * token_bytes(config, dtype), int(limits.kv_cache_gb * GIB))
