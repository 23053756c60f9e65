import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.batch import Batch
from nemo_rl.training.packed_sequence import PackedSequence
from nemo_rl.training.packing import MicroBatchBudget, plan, segments
from tests.training import oracle

GROUPS = st.lists(
    st.tuples(st.integers(1, 12), st.lists(st.integers(1, 12), min_size=1, max_size=5)), min_size=1, max_size=6
)
BUDGETS = st.builds(MicroBatchBudget, tokens=st.integers(5, 90)) | st.builds(MicroBatchBudget, units=st.integers(1, 5))


def packed_of(micro):
    return PackedSequence.of(micro.batch, micro.trees)


@given(groups=GROUPS, ranks=st.integers(1, 4), budget=BUDGETS, share=st.booleans())
def test_every_sample_is_laid_out_once_as_it_is_and_within_the_budget(groups, ranks, budget, share):
    batch = oracle.sample_batch(groups)
    planned = plan(batch, batch.units(), ranks, budget, share)
    assert len({len(own) for own in planned}) == 1
    real = [micro for own in planned for micro in own if micro.indices]
    assert sorted(index for micro in real for index in micro.indices) == list(range(len(batch)))
    for micro in real:
        pack, samples = packed_of(micro), batch.select(micro.indices)
        assert pack.token_ids[pack.offsets].tolist() == samples.tokens["token_ids"].tolist()
        assert pack.positions[pack.offsets].tolist() == [at for length in samples.lengths for at in range(length)]
        assert len(micro.indices) == 1 or (len(pack.token_ids) <= budget.tokens and len(micro.indices) <= budget.units)


def test_ranks_are_balanced_by_tokens_and_groups_stay_together():
    batch = oracle.sample_batch([(10, [10, 10]), (4, [3, 3]), (4, [3, 3]), (4, [3, 3])])
    planned = plan(batch, batch.units(), 2, MicroBatchBudget(), True)
    assert [[micro.indices for micro in own] for own in planned] == [[[0, 1]], [[2, 3, 4, 5, 6, 7]]]
    assert [len(packed_of(own[0]).token_ids) for own in planned] == [30, 30]


def test_one_group_is_parted_rather_than_leave_a_rank_idle():
    batch = oracle.sample_batch([(2, [8] * 4)])
    assert [
        sum(len(micro.indices) for micro in own) for own in plan(batch, batch.units(), 2, MicroBatchBudget(), True)
    ] == [2, 2]


@pytest.mark.parametrize("budget", [MicroBatchBudget(tokens=1), MicroBatchBudget(units=1)])
def test_a_pair_is_never_parted(budget):
    batch = Batch.from_lists([[1, 2, 3]] * 4, [[0, 0, 1]] * 4, group=[0, 0, 1, 1], unit=[0, 0, 1, 1])
    planned = plan(batch, batch.units(), 3, budget, True)
    assert [[micro.indices for micro in own] for own in planned] == [[[0, 1]], [[2, 3]], [[]]]


@pytest.mark.parametrize(("budget", "rows"), [(99, [20]), (19, [16, 14])])
def test_a_system_prompt_stands_once_in_each_micro_batch(budget, rows):
    ends = [[1, 2, 3, 4], [1, 2, 5, 6], [7, 8, 9, 9]]
    batch = Batch.from_lists([[*range(10), *end] for end in ends], [[0] * 12 + [1, 1]] * 3, group=[0, 0, 1])
    (planned,) = plan(batch, batch.units(), 1, MicroBatchBudget(tokens=budget), True)
    assert [len(packed_of(micro).token_ids) for micro in planned] == rows
    for micro in planned:
        assert torch.equal(packed_of(micro).token_ids[packed_of(micro).offsets], micro.batch.tokens["token_ids"])
    assert segments(batch, batch.units()) == [(0, 10), (10, 12), (10, 10), (12, 14), (12, 14), (10, 14)]


def test_only_tokens_that_are_really_the_same_are_shared():
    batch = Batch.from_lists([[1, 2, 3, 4], [1, 9, 3, 4]], [[0, 0, 0, 1]] * 2, group=[0, 0])
    ((micro,),) = plan(batch, batch.units(), 1, MicroBatchBudget(), True)
    assert packed_of(micro).token_ids.tolist() == [1, 2, 3, 4, 9, 3, 4]
