"""Reward scaling, length penalties and the filtering of groups, which come between scoring and advantages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl.config.schema.grpo import RolloutConfig
from nemo_rl.rollouts.rollout import Rollout


def truncated(rollout: Rollout) -> Tensor:
    """Return a [samples] mask that is true where a limit on length ended the sample."""
    return torch.tensor([episode.finish_reason == "length" for episode in rollout.outlines])


def shaped_rewards(rollout: Rollout, cfg: RolloutConfig) -> Tensor:
    """Return the [samples] rewards after the recipe's scaling and then its length penalty.

    The penalty is DAPO's soft overlong punishment (Yu et al., 2025, equation 13), or a factor on the rewards of
    truncated samples if `stop_properly_penalty_coef` is set.
    """
    batch, scaling, shaping = rollout.batch, cfg.reward_scaling, cfg.reward_shaping
    rewards = batch.samples["rewards"]
    if scaling.enabled:
        share = ((rewards - scaling.source_min) / (scaling.source_max - scaling.source_min)).clamp(0, 1)
        rewards = scaling.target_min + share * (scaling.target_max - scaling.target_min)
    if shaping.enabled and shaping.stop_properly_penalty_coef is not None:
        return torch.where(truncated(rollout), rewards * shaping.stop_properly_penalty_coef, rewards)
    if shaping.enabled:
        assert shaping.max_response_length
        excess = batch.trained - (shaping.max_response_length - shaping.overlong_buffer_length)
        share = (excess.double() / shaping.overlong_buffer_length).clamp(0, 1)
        return rewards - shaping.overlong_buffer_penalty * share
    return rewards


def mixed_groups(rollout: Rollout) -> list[int]:
    """Return the groups whose rewards are not all equal, leaving failed scores aside.

    Call it before shaping, or a length penalty would make a group of wrong answers look mixed.
    """
    rewards, groups = rollout.batch.samples["rewards"], rollout.batch.samples["group"]
    return [g for g in groups.unique().tolist() if len(rewards[(groups == g) & ~rewards.isnan()].unique()) > 1]


def join(parts: Sequence[tuple[Rollout, list[int]]]) -> Rollout:
    """Concatenate the listed groups of each rollout into one rollout."""
    kept = [torch.isin(own.batch.samples["group"], torch.tensor(groups)).nonzero()[:, 0] for own, groups in parts]
    return Rollout.concatenate([own.select(samples.tolist()) for (own, _), samples in zip(parts, kept, strict=True)])
