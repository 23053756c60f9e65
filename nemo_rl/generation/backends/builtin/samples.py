"""Samples in progress, and how logits extend them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from nemo_rl.cluster import progress
from nemo_rl.generation.backends.builtin.sampler import draw
from nemo_rl.generation.interface import Completion, Request, Sampling
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models.vision import Scene


class Group:
    """A request's samples."""

    def __init__(self, request: Request) -> None:
        self.prompt = list(request.prompt)
        self.max_new_tokens = request.max_new_tokens
        self.images = request.images
        self.first_position = len(self.prompt) - sum(image.spared for image in self.images)
        self.samples = [Sample(self, seed) for seed in request.seeds]

    def unfinished(self) -> list["Sample"]:
        return [sample for sample in self.samples if not sample.finish_reason]


class Sample:
    """A completion as far as it has been drawn."""

    def __init__(self, group: Group, seed: int) -> None:
        self.group = group
        self.seed = seed
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: Literal["stop", "length"] | None = None

    @property
    def position(self) -> int:
        """Of the newest token, which the model has yet to read."""
        return self.group.first_position + len(self.token_ids) - 1

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(self.token_ids, self.logprobs, self.finish_reason)


def scene_of(groups: Sequence[Group], device: torch.device) -> Scene | None:
    """The images of prompts that lie end to end, if they have any."""
    if not any(group.images for group in groups):
        return None
    ids = torch.tensor([token for group in groups for token in group.prompt], device=device)
    offsets = torch.arange(len(ids), device=device).split([len(group.prompt) for group in groups])
    return Scene(ids, zip((group.images for group in groups), offsets, strict=True))


def extend(samples: Sequence[Sample], logits: Tensor, sampling: Sampling, stop: StopRule) -> None:
    """Add a token to each sample, from [samples, vocabulary] logits or one row for all, and mark those that end."""
    for row, sample in enumerate(samples[: len(logits)] if stop.banned else ()):
        logits[row, stop.barred(sample.token_ids)] = -torch.inf
    drawn = draw(logits, sampling, [s.seed for s in samples], [len(s.token_ids) for s in samples])
    for sample, token, logprob in zip(samples, *drawn, strict=True):
        sample.token_ids.append(token)
        sample.logprobs.append(logprob)
        if stop.ends(sample.token_ids):
            sample.finish_reason = "stop"
        elif len(sample.token_ids) == sample.group.max_new_tokens:
            sample.finish_reason = "length"
    progress.tick()
