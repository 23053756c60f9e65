"""An episode's model calls, which together are a prefix tree over token ids, and the batch that holds such trees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from nemo_rl.batch import Batch, Image
from nemo_rl.generation.interface import Completion


@dataclass(frozen=True)
class Call:
    """One call of the model: the ids and images that the engine read, and what it drew."""

    prompt: Sequence[int]
    completion: Completion
    images: tuple[Image, ...] = ()


@dataclass(slots=True)
class _Branch:
    """The tokens that one call adds to its tree: the part of its prompt that is new, and all of its completion.

    Attributes:
        number: the index of the call in its episode.
        parent: the index of the branch that holds the token before this one's first, or -1 at a root.
        start: the position of the first token.
        keys: what later prompts are compared with. These are `ids`, but for a negative number where an image begins.
    """

    number: int
    parent: int
    start: int
    ids: np.ndarray
    keys: np.ndarray


def batch_of_calls(episodes: Sequence[Sequence[Call]], groups: Sequence[int]) -> Batch:
    """Build a batch with one sample for each episode: the prefix tree of its calls, in depth-first order.

    A prompt follows the earlier calls' tokens as far as they match it. Sampled ids always get tokens of their own, and
    only those carry loss and `generation_logprobs`. If any episode branches, the batch also has `positions` and
    `call_index`.
    """
    ids, masks, logprobs, images = [], [], [], []
    branching: dict[int, list[tuple[int, int, int]]] = {}
    for sample, calls in enumerate(episodes):
        branches = _depth_first(_branches(calls))
        ids.append(row := np.concatenate([branch.ids for branch in branches]))
        masks.append(mask := np.zeros(len(row), bool))
        logprobs.append(drawn := np.zeros(len(row), np.float32))
        own: list[Image] = []
        end, is_chain = 0, True
        for branch in branches:
            call, shift, end = calls[branch.number], end - branch.start, end + len(branch.ids)
            sampled = slice(len(call.prompt) + shift, end)
            mask[sampled], drawn[sampled] = True, call.completion.logprobs
            own += (_moved(image, shift) for image in call.images if image.places[0] >= branch.start)
            is_chain &= shift == 0
        images.append(tuple(own))
        if not is_chain:
            branching[sample] = [(branch.number, branch.start, len(branch.ids)) for branch in branches]

    batch = Batch.from_lists(ids, masks, group=groups, images=images, generation_logprobs=logprobs)
    if branching:
        batch.tokens |= batch.tree_fields()
        positions, numbers = batch.rows("positions"), batch.rows("call_index")
        for sample, runs in branching.items():
            positions[sample][:] = torch.cat([torch.arange(start, start + size) for _, start, size in runs])
            numbers[sample][:] = torch.cat([torch.full((size,), number) for number, _, size in runs])
    return batch


def _branches(calls: Sequence[Call]) -> list[_Branch]:
    """Return one branch for each call, in the order of the calls."""
    branches: list[_Branch] = []
    seen_images: dict[tuple[Image, bytes], int] = {}
    for number, call in enumerate(calls):
        if not (size := len(call.prompt)):
            raise ValueError("each call needs a prompt, since nothing predicts a first token")
        keys = ids = np.fromiter(chain(call.prompt, call.completion.token_ids), np.int32)
        if call.images:  # different images have the same placeholder ids
            keys = ids.copy()
            for image in call.images:
                first, last = image.places[0], image.places[-1]
                keys[first] = seen_images.setdefault((image, ids[first:last].tobytes()), -1 - len(seen_images))
        parent, start = _longest_match(branches, keys[:size])
        if start:  # copies, so that each call's whole prompt does not stay in memory
            ids, keys = ids[start:].copy(), keys[start:].copy()
        branches.append(_Branch(number, parent, start, ids, keys))
    return branches


def _longest_match(branches: Sequence[_Branch], keys: np.ndarray) -> tuple[int, int]:
    """Return the branch in which the longest match of `keys` ends, and the match's length. The latest wins a tie."""
    best, matched = (-1, 0), {-1: 0}
    for branch in branches:
        if matched.get(branch.parent, -1) >= branch.start:
            size = min(len(branch.keys), len(keys) - branch.start)
            apart = np.flatnonzero(branch.keys[:size] != keys[branch.start : branch.start + size])
            if common := int(apart[0]) if len(apart) else size:
                matched[branch.number] = branch.start + common
                if branch.start + common >= best[1]:
                    best = branch.number, branch.start + common
    return best


def _depth_first(branches: list[_Branch]) -> list[_Branch]:
    """Put each branch before those that leave it. Of those, the one that leaves it last comes first."""
    if len(branches) == 1:
        return branches
    children: dict[int, list[_Branch]] = {}
    for branch in sorted(branches, key=lambda branch: (branch.start, -branch.number)):
        if len(branch.ids):
            children.setdefault(branch.parent, []).append(branch)
    ordered, waiting = [], children[-1]
    while waiting:
        ordered.append(branch := waiting.pop())
        waiting += children.get(branch.number, ())
    return ordered


def _moved(image: Image, shift: int) -> Image:
    return replace(image, places=tuple(place + shift for place in image.places)) if shift else image
