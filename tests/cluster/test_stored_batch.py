"""A `StoredBatch` behaves as the batch that it stands for."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.batch import Batch
from nemo_rl.cluster.handle import Handle
from nemo_rl.cluster.stored_batch import StoredBatch
from nemo_rl.training.packing import MicroBatchBudget, plan

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=4)
GROUPS = st.lists(st.tuples(IDS, st.lists(IDS, min_size=1, max_size=3)), min_size=1, max_size=4)
TRUNK = [9] * 8


def batch_of(prompt, replies):
    ids = [TRUNK + prompt + reply for reply in replies]
    masks = [[False] * len(TRUNK + prompt) + [True] * len(reply) for reply in replies]
    return Batch.from_lists(ids, masks, group=[0] * len(ids), halves=[[n / 2 for n in row] for row in ids])


def assert_same(ours, expected):
    torch.testing.assert_close(
        [ours.lengths, ours.tokens, ours.samples], [expected.lengths, expected.tokens, expected.samples]
    )


@given(GROUPS, st.data())
def test_joining_selecting_and_masking_give_the_same_tokens(groups, data):
    batches = [batch_of(*group) for group in groups]
    both = [Batch.concatenate(batches), StoredBatch.concatenate([StoredBatch.of(own) for own in batches])]
    chosen = data.draw(st.lists(st.integers(0, len(both[0]) - 1), min_size=1))
    masked = torch.tensor([data.draw(st.booleans()) for _ in chosen])
    plain, stored = (batch.select(chosen) for batch in both)
    plain.mask_out(masked)
    stored.mask_out(masked)
    assert stored.trained.tolist() == plain.trained.tolist()
    assert_same(stored.fetched(), plain)


@given(GROUPS, st.integers(1, 3), st.integers(10, 40))
def test_the_same_micro_batches_are_planned_without_reading_a_token(groups, ranks, tokens):
    plain, reads = Batch.concatenate([batch_of(*group) for group in groups]), []
    stored = StoredBatch.of(plain)
    handle = Handle(lambda: reads.append(1) or plain.tokens)
    stored.tokens = {name: [(handle, *span[1:]) for span in spans] for name, spans in stored.tokens.items()}
    ours, expected = (plan(own, own.units(), ranks, MicroBatchBudget(tokens), True) for own in (stored, plain))
    assert not reads
    for share, expected_share in zip(ours, expected, strict=True):
        for micro, expected_micro in zip(share, expected_share, strict=True):
            assert (micro.trees, micro.indices) == (expected_micro.trees, expected_micro.indices)
            assert_same(micro.batch, expected_micro.batch)
