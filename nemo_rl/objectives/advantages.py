"""Turns rewards into what a policy learns from: advantages for each sample or token, or preference pairs."""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.ppo import GAEConfig

EPSILON = 1e-6
# A standard deviation under this share of the group's range is rounding or a near tie. Dividing by it would
# give the one sample that differs an advantage in the thousands.
SMALLEST_SPREAD = 0.01


def group_advantages(rewards: Tensor, group: Tensor, *, leave_one_out: bool, normalize: bool) -> Tensor:
    """Compute GRPO's advantages: each reward minus its group's mean, divided by the group's standard deviation.

    Args:
        rewards: [samples] NaN marks a failed score, which enters no statistic and gets advantage 0.
        group: [samples] any integer ids, in any order.
        leave_one_out: leave each sample out of its own mean and standard deviation.
        normalize: divide by the sample standard deviation (with n - 1), unless that is almost zero. In a group
            with more than two different rewards, an advantage that would then be over twice the group's size is divided
            by the whole group's deviation instead.

    Returns:
        [samples] fp32. A group whose scored rewards are all equal gets exact zeros.
    """
    scored = rewards.isfinite()
    advantages = torch.zeros_like(rewards, dtype=torch.float32)
    rewards = rewards[scored].double()
    ids, index = group[scored].unique(return_inverse=True)

    def over_group(values: Tensor, reduce: str) -> Tensor:
        return values.new_zeros(len(ids)).scatter_reduce(0, index, values, reduce, include_self=False)[index]

    # Measuring from the lowest reward makes equal rewards exactly zero, whatever their value.
    rewards = rewards - over_group(rewards, "amin")
    count = size = over_group(torch.ones_like(rewards), "sum")
    centred = rewards - over_group(rewards, "mean")
    squares = over_group(centred**2, "sum")
    whole_deviation = (squares / (count - 1).clamp(min=1)).sqrt()
    if leave_one_out:
        # The mean of the others lies n / (n - 1) times as far away as the mean of all.
        distance = centred * count / (count - 1).clamp(min=1)
        centred, squares, count = distance, (squares - centred * distance).clamp(min=0), count - 1
    if normalize:
        deviation = (squares / (count - 1).clamp(min=1)).sqrt()
        highest = over_group(rewards, "amax")
        scaled = torch.where(deviation >= SMALLEST_SPREAD * highest, centred / (deviation + EPSILON), centred)
        # A sample that is left out of its own deviation can lie any number of deviations from a near tie.
        graded = over_group(((rewards > 0) & (rewards < highest)).double(), "amax") > 0
        centred = torch.where(graded & (scaled.abs() > 2 * size), centred / (whole_deviation + EPSILON), scaled)
    advantages[scored] = centred.float()
    return advantages


def decoupled_advantages(
    batch: Batch, weights: dict[str, Tensor | float], *, leave_one_out: bool, normalize: bool
) -> Tensor:
    """Compute GDPO's [samples] advantages: the weighted sum of each reward part's own, whitened over the samples.

    A sample whose score failed enters no statistic and gets 0. A part that skipped a sample adds nothing to it.
    """
    scored, group = ~batch.samples["rewards"].isnan(), batch.samples["group"]
    advantages = torch.zeros(len(batch))
    if scored.sum() < 2 or not batch.reward_parts:
        return advantages
    terms = torch.stack(
        [
            weights[name]
            * group_advantages(part.where(scored, torch.nan), group, leave_one_out=leave_one_out, normalize=normalize)
            for name, part in batch.reward_parts.items()
        ]
    )[:, scored].double()
    total = terms.sum(0)
    if total.std() > 1e-4 * terms.abs().max():  # otherwise the parts cancel, and only rounding is left
        advantages[scored] = ((total - total.mean()) / total.std()).float()
    return advantages


def whiten(values: Tensor, batch: Batch) -> Tensor:
    """Normalise [tokens] values to mean 0 and standard deviation 1 over the trained tokens. The others become 0."""
    trained = values[batch.mask].double()
    centred = (trained - trained[:1]) - (trained - trained[:1]).mean()  # equal values come to exactly zero
    deviation = centred.std() if len(centred) > 1 else 0.0
    return torch.zeros_like(values).masked_scatter(batch.mask, (centred / (deviation + EPSILON)).to(values.dtype))


def time_steps(batch: Batch) -> Tensor:
    """Return the indices of the trained tokens, sample by sample, in the order in which they were drawn."""
    steps = batch.mask.nonzero()[:, 0]
    if batch.has_trees:  # an agent may go back to an earlier branch, so depth-first order is not that of time
        steps = steps[batch.tokens["call_index"][steps].argsort(stable=True)]
        steps = steps[torch.searchsorted(batch.starts, steps, right=True).argsort(stable=True)]
    return steps


def token_rewards(batch: Batch, rewards: Tensor) -> Tensor:
    """Spread [samples] rewards to [tokens], with each on its sample's last-drawn trained token and 0 elsewhere."""
    counts = batch.trained
    last = time_steps(batch)[counts.cumsum(0)[counts > 0] - 1]
    return torch.zeros(len(batch.mask)).index_copy(0, last, rewards[counts > 0].float())


def gae(batch: Batch, rewards: Tensor, values: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Compute generalised advantage estimates (Schulman et al., 2016) over each sample's trained tokens.

    `rewards`, `values` and the result are [tokens], and `lam` may be [samples]. Untrained tokens, such as an
    observation between two turns, are not time steps, and a tree's calls follow each other as they were made. With
    values of zero and `lam=1`, the result is the discounted return.
    """
    counts, steps = batch.trained, time_steps(batch)
    live = torch.arange(int(counts.max()) + 1) < counts[:, None]  # the spare column is the value after the end
    reward, value = (torch.zeros(live.shape).masked_scatter(live, x[steps].float()) for x in (rewards, values))
    advantage = torch.zeros(live.shape)
    for t in reversed(range(live.shape[1] - 1)):
        advantage[:, t] = reward[:, t] + gamma * (value[:, t + 1] + lam * advantage[:, t + 1]) - value[:, t]
    return torch.zeros(len(batch.mask)).index_copy(0, steps, advantage[live])


def gae_targets(batch: Batch, rewards: Tensor, values: Tensor, config: GAEConfig) -> tuple[Tensor, Tensor]:
    """Return the policy's [tokens] advantages, and the [tokens] returns that the value model is trained on."""
    for_policy, for_value = (
        config.gae_lambda if own is None else own for own in (config.gae_lambda_policy, config.gae_lambda_value)
    )
    if alpha := config.length_adaptive_alpha:  # Yue et al., 2025, "VAPO"
        for_policy = (1 - 1 / (alpha * batch.trained)).clamp(min=0)
    advantages = gae(batch, rewards, values, config.gae_gamma, for_policy)
    returns = gae(batch, rewards, values, config.gae_gamma, for_value) + values
    return whiten(advantages, batch) if config.normalize_advantages else advantages, returns


def whitened_returns(batch: Batch, penalties: Tensor, *, minus_baseline: bool) -> Tensor:
    """Compute REINFORCE++'s [tokens] advantages: a sample's reward minus the `penalties` from a token on, whitened.

    With `minus_baseline`, the group's mean is first subtracted from each reward.
    """
    rewards = batch.samples["rewards"]
    if minus_baseline:
        rewards = group_advantages(rewards, batch.samples["group"], leave_one_out=False, normalize=False)
    return whiten(gae(batch, token_rewards(batch, rewards) - penalties, torch.zeros_like(penalties), 1.0, 1.0), batch)


def baseline_advantages(rewards: Tensor, group: Tensor, baselines: Tensor) -> Tensor:
    """Subtract from each of the [samples] rewards its group's entry of `baselines`. A failed score gives 0."""
    return (rewards - baselines[group]).nan_to_num(nan=0).float()


def ranked_pairs(batch: Batch) -> Batch:
    """Pair each group's best sample with its worst, the second best with the second worst, and so on.

    Ties, failed scores and fully masked samples are not paired. If no pair is left, the result is one masked pair, so
    that the step still runs.
    """
    rewards, groups, order = batch.samples["rewards"], batch.samples["group"], []
    usable = ~rewards.isnan() & (batch.trained > 0)
    for group in groups.unique():
        members = ((groups == group) & usable).nonzero()[:, 0]
        ranked = members[rewards[members].argsort(descending=True, stable=True)].tolist()
        order += [
            i for pair in zip(ranked, ranked[::-1], strict=True) if rewards[pair[0]] > rewards[pair[1]] for i in pair
        ]
    pairs = batch.select(order or [0, 0])
    pairs.samples["unit"] = torch.arange(len(pairs)) // 2
    pairs.mask_out(torch.full((len(pairs),), not order))
    return pairs
