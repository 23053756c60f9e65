import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.metrics import Count, Mean, merge, values


def pairs():
    ids = [[1, 2], [1, 3, 4], [5, 6, 7], [5, 8]]
    return Batch.from_lists(ids, [[0] + [1] * (len(row) - 1) for row in ids], group=[0, 0, 1, 1], unit=[0, 0, 1, 1])


def test_select_takes_whole_samples_in_the_order_given():
    assert [row.tolist() for row in pairs().select([3, 1]).rows("token_ids")] == [[5, 8], [1, 3, 4]]


def test_split_counts_a_pair_as_one():
    assert [part.lengths.tolist() for part in pairs().split(1)] == [[2, 3], [3, 2]]


def test_concatenate_keeps_equal_ids_of_different_batches_apart():
    joined = Batch.concatenate([pairs(), pairs()])
    assert joined.samples["group"].tolist() == joined.samples["unit"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_per_sample_sums_trained_tokens_only():
    assert pairs().per_sample(torch.arange(10.0)).tolist() == [1, 3 + 4, 6 + 7, 9]


@pytest.mark.parametrize(("mask", "message"), [([1, 1], "first token"), ([0], "one entry for each token")])
def test_a_malformed_sample_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        Batch.from_lists([[1, 2]], [mask])


def test_means_are_divided_once_and_counts_add_up():
    parts = [{"loss": Mean(4, 1), "failures": Count(1), "none": Mean(0, 0)}, {"loss": Mean(0, 3), "failures": Count(2)}]
    assert values(merge(parts)) == {"loss": 1.0, "failures": 3}
