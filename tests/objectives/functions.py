"""Losses and estimators as a user would write them."""

import torch


def doubled(logprobs, **_):
    return -2 * logprobs


def clipped(logprobs, prev_logprobs, advantages):
    ratio = (logprobs - prev_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def gspo(logprobs, prev_logprobs, advantages):
    ratio = (logprobs - prev_logprobs).mean().exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def anchored(logprobs, reference_logprobs):
    return -logprobs + (logprobs - reference_logprobs) ** 2


def dpo(chosen_logprobs, rejected_logprobs, reference_chosen_logprobs, reference_rejected_logprobs, beta):
    margin = (chosen_logprobs - reference_chosen_logprobs) - (rejected_logprobs - reference_rejected_logprobs)
    return -torch.nn.functional.logsigmoid(beta * margin)


def centred(rewards, group):
    same = group[:, None] == group
    return rewards - (same * rewards).sum(1) / same.sum(1)


def misspelt(logprobs, ref_logprobs):
    return ref_logprobs - logprobs


def scalar(logprobs, **_):
    return -logprobs.mean()
