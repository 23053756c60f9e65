"""Advantages from the rewards of a prompt's group."""

import torch
from torch import Tensor

EPSILON = 1e-6
# A standard deviation under this share of the group's range is rounding or a near tie. Dividing by it would
# give the one sample that differs an advantage in the thousands.
SMALLEST_SPREAD = 0.01


def group_advantages(rewards: Tensor, group: Tensor, *, leave_one_out: bool, normalize: bool) -> Tensor:
    """Each reward less its group's mean, over the group's standard deviation.

    Args:
        rewards: [samples] NaN marks a failed score, which enters no statistic and gets advantage 0.
        group: [samples] any integer ids, in any order.
        leave_one_out: leave each sample out of its own mean and standard deviation.
        normalize: divide by the standard deviation (n - 1), unless that is next to nothing.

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
    count = over_group(torch.ones_like(rewards), "sum")
    centred = rewards - over_group(rewards, "mean")
    squares = over_group(centred**2, "sum")
    if leave_one_out:
        # The mean of the others lies n / (n - 1) times as far away as the mean of all.
        distance = centred * count / (count - 1).clamp(min=1)
        centred, squares, count = distance, (squares - centred * distance).clamp(min=0), count - 1
    if normalize:
        deviation = (squares / (count - 1).clamp(min=1)).sqrt()
        usable = deviation >= SMALLEST_SPREAD * over_group(rewards, "amax")
        centred = torch.where(usable, centred / (deviation + EPSILON), centred)
    advantages[scored] = centred.float()
    return advantages
