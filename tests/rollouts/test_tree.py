"""The prefix tree of an episode's calls."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.batch import Batch, Image
from nemo_rl.config.secrets import Secrets
from nemo_rl.environments.interface import Episode
from nemo_rl.generation.interface import Completion
from nemo_rl.rollouts import stored
from nemo_rl.rollouts.rollout import Rollout
from nemo_rl.rollouts.tree import Call, batch_of_calls


def call(prompt, sampled, images=()):
    return Call(prompt, Completion(sampled, [-token / 8 for token in sampled], "stop"), images)


def fields(batch):
    return batch.tokens["token_ids"].tolist(), batch.positions.tolist(), batch.mask.int().tolist()


def test_a_chat_that_only_grows_is_a_chain():
    batch = batch_of_calls([[call([1, 2], [3]), call([1, 2, 3, 4], [5, 6])], [call([7], [])]], [4, 5])
    assert fields(batch) == ([1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, 0], [0, 0, 1, 0, 1, 1, 0])
    assert batch.tokens["generation_logprobs"].tolist() == [0, 0, -3 / 8, 0, -5 / 8, -6 / 8, 0]
    assert not batch.has_trees and batch.samples["group"].tolist() == [4, 5]


def test_rewritten_history_branches_and_another_first_token_starts_a_second_tree():
    calls = [call([1, 2], [3, 4]), call([9], [8]), call([1, 2, 4, 5], [6]), call([1, 2, 3, 4], [7])]
    batch = batch_of_calls([calls], [0])
    assert fields(batch) == (
        [1, 2, 3, 4, 7, 4, 5, 6, 9, 8],
        [0, 1, 2, 3, 4, 2, 3, 4, 0, 1],
        [0, 0, 1, 1, 1, 0, 0, 1, 0, 1],
    )
    assert batch.tokens["call_index"].tolist() == [0, 0, 0, 0, 3, 2, 2, 2, 1, 1]


def test_equal_draws_each_carry_loss_and_a_prompt_continues_the_longest_match():
    batch = batch_of_calls([[call([1], [2, 3]), call([1], [2, 4]), call([1, 2, 3], [5])]], [0])
    assert fields(batch) == ([1, 2, 3, 5, 2, 4], [0, 1, 2, 3, 1, 2], [0, 1, 1, 1, 1, 1])


def test_only_equal_images_are_shared():
    cat, dog = (Image(file, (1, 2), None, dict) for file in (b"cat", b"dog"))
    prompt = [1, 9, 9, 2]
    batch = batch_of_calls([[call(prompt, [3], (cat,)), call(prompt, [4], (dog,)), call(prompt, [5], (cat,))]], [0])
    assert batch.tokens["token_ids"].tolist() == [1, 9, 9, 2, 3, 5, 9, 9, 2, 4]
    assert [(image.file, image.places) for image in batch.images[0]] == [(b"cat", (1, 2)), (b"dog", (6, 7))]


def test_a_call_needs_a_prompt():
    with pytest.raises(ValueError, match="needs a prompt"):
        batch_of_calls([[call([1], [2]), call([], [3])]], [0])


_IDS = st.lists(st.integers(1, 2), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.tuples(_IDS.filter(len), _IDS), min_size=1, max_size=7))
def test_each_draw_carries_loss_once_after_its_own_context_and_no_prompt_repeats_an_earlier_path(pairs):
    batch = batch_of_calls([[call(*pair) for pair in pairs]], [0])
    path, trained = [], []
    for token, position, mask in zip(*fields(batch), strict=True):
        assert position <= len(path)
        path[position:] = [token]
        trained += [tuple(path)] * mask
    drawn = [(*prompt, *sampled[: n + 1]) for prompt, sampled in pairs for n in range(len(sampled))]
    assert sorted(trained) == sorted(drawn)
    assert torch.equal(batch.tokens["generation_logprobs"], -batch.tokens["token_ids"] / 8 * batch.mask)
    known, size = set(), 0
    for prompt, sampled in pairs:
        prefixes = [tuple([*prompt, *sampled][: n + 1]) for n in range(len(prompt) + len(sampled))]
        size += len(sampled) + sum(prefix not in known for prefix in prefixes[: len(prompt)])
        known.update(prefixes)
    assert len(batch.mask) == size


def test_a_tree_survives_joining_with_chains_and_storing(tmp_path):
    tree, chain = batch_of_calls([[call([1], [2]), call([1], [3])]], [0]), batch_of_calls([[call([4], [5, 6])]], [0])
    batch = Batch.concatenate([chain, tree, chain])
    assert batch.tokens["positions"].tolist() == [0, 1, 2, 0, 1, 1, 0, 1, 2] and not chain.has_trees
    stored.write(tmp_path, 1, 0, {}, Rollout(batch, [Episode("env", [], {}, "stop", [], "row 1")] * 3))
    ((_, _, read),) = stored.read(tmp_path, {}, Secrets())
    assert [record.get("positions") for record in read.records()] == [None, [0, 1, 1], None]
    assert read.records()[1]["call_index"] == [0, 0, 1]
