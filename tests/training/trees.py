"""Episodes that branch, and the check that each trains as plain transformers does on its separate calls."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from nemo_rl.batch import Batch
from nemo_rl.generation.interface import Completion
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.rollouts.tree import Call, batch_of_calls
from tests import tiny
from tests.training import oracle

# A call is (the earlier call that it continues, how many of that one's tokens it keeps, new tokens, sampled tokens).
# Call 0 stands for the group's prompt.
_CALL = st.tuples(st.integers(0, 5), st.integers(0, 30), st.integers(0, 5), st.integers(0, 6))
_GROUP = st.tuples(st.integers(1, 6), st.lists(st.lists(_CALL, min_size=1, max_size=5), min_size=1, max_size=3))
SHAPES = st.lists(_GROUP, min_size=1, max_size=3)
"""For each group, its prompt's length and its episodes."""
ALL, SYSTEM = 99, 9
EXAMPLE = [
    (
        5,
        [
            [(0, ALL, 0, 7), (1, 16, 3, 6), (2, 21, 4, 5), (3, 27, 2, 3), (1, ALL, 2, 4)],  # rewritten, then resumed
            [(0, ALL, 0, 4), (0, ALL, 0, 3), (1, 11, 2, 5), (1, 4, 3, 2)],  # drawn twice, then two shorter prompts
            [(0, ALL, 0, 3), (1, ALL, 2, 2)],  # a chain
        ],
    ),
    (2, [[(0, ALL, 0, 2), (0, 0, 4, 8), (2, 6, 1, 3)], [(0, ALL, 0, 0)]]),  # a forest, and an episode with no call
]


def episodes_of(shapes, system=SYSTEM):
    """Each episode's calls and its group. Every group's prompt starts with the same `system` tokens."""
    draw, episodes, groups = random.Random(0), [], []

    def ids(count):
        return [draw.randrange(tiny.VOCABULARY) for _ in range(count)]

    start = ids(system)
    for group, (length, members) in enumerate(shapes):
        first = start + ids(length)
        for shape in members:
            texts, calls = [first], []
            for earlier, kept, new, sampled in shape:
                prompt, reply = (texts[earlier % len(texts)][:kept] + ids(new)) or ids(1), ids(sampled)
                calls.append(Call(prompt, Completion(reply, [0.0] * sampled, "stop")))
                texts.append(prompt + reply)
            episodes.append(calls)
            groups.append(group)
    return episodes, groups


def separate(calls):
    """A batch with one chain for each call."""
    masks = [[False] * len(call.prompt) + [True] * len(call.completion.token_ids) for call in calls]
    return Batch.from_lists([[*call.prompt, *call.completion.token_ids] for call in calls], masks)


def assert_equals_separate_calls(trainer, model, shapes=EXAMPLE):
    """GRPO's loss, its gradients and the log-probs are those of plain transformers on each call alone."""
    episodes, groups = episodes_of(shapes)
    apart, noise = separate([call for calls in episodes for call in calls]), torch.Generator().manual_seed(0)
    with torch.no_grad():
        own = oracle.logprobs(model, apart, oracle.TEMPERATURE)
    old = (own + 0.2 * torch.randn(len(own), generator=noise)) * apart.mask  # so that some tokens are clipped
    apart.tokens["generation_logprobs"] = old
    advantages = torch.randn(len(episodes), generator=noise)
    apart.samples["advantages"] = advantages.repeat_interleave(torch.tensor([len(calls) for calls in episodes]))

    def tree_with(logprobs):
        rows = iter(logprobs.split(apart.lengths.tolist()))

        def drawn(call):
            return replace(call, completion=replace(call.completion, logprobs=next(rows)[len(call.prompt) :].tolist()))

        return batch_of_calls([[drawn(call) for call in calls] for calls in episodes], groups)

    tree = tree_with(old)
    tree.samples["advantages"] = advantages
    for batch in (tree, apart):
        batch.tokens["prev_logprobs"] = batch.tokens["generation_logprobs"]
        batch.tokens["reference_logprobs"] = 0.9 * batch.tokens["generation_logprobs"]

    inferred = trainer.infer(tree, TokenLogprobs(oracle.TEMPERATURE))["logprobs"]
    torch.testing.assert_close(inferred, tree_with(own).tokens["generation_logprobs"], atol=1e-5, rtol=0)
    expected = oracle.loss(model, apart)
    loss = values(trainer.backward(tree, oracle.grpo_loss()))["loss"]
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < 1e-5, name
    return error
