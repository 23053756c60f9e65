import json

import pytest

from nemo_rl.data.sampler import BatchSampler
from nemo_rl.errors import UserError


@pytest.fixture
def sampler(load):
    """Over `size` rows numbered from 0, of which those in `long` are dropped."""

    def sampler(size, batch_size, long=(), shuffle=True, seed=0, max_epochs=3):
        rows = [{"input": "Q" * (50 if index in long else 1), "output": index} for index in range(size)]
        dataset = load(rows, "prompt", length=20).train
        return BatchSampler(dataset, batch_size, shuffle=shuffle, seed=seed, max_epochs=max_epochs)

    return sampler


def draw(sampler, count=100):
    batches = (sampler.next_batch() for _ in range(count))
    return [[prompt.columns["output"] for prompt in batch] for batch in batches if batch is not None]


def test_each_epoch_visits_every_row_once_in_its_own_order(sampler):
    epochs = draw(sampler(12, 12))
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert [row for batch in draw(sampler(12, 3)) for row in batch] == [row for epoch in epochs for row in epoch]
    assert draw(sampler(12, 12, seed=1)) != epochs


def test_batches_stay_full_and_dropped_rows_are_counted(sampler):
    drawn = sampler(8, 2, long={1, 2, 7}, shuffle=False, max_epochs=1)
    assert draw(drawn) == [[0, 3], [4, 5]]
    assert drawn.total_batches == 4
    assert [drawn.take_counts(), drawn.take_counts()] == [{"cut": 0, "dropped": 3}, {"cut": 0, "dropped": 0}]


def test_cut_rows_are_counted(load):
    dataset = load([{"input": "Q", "output": "A" * size} for size in (1, 50, 50)], length=20).train
    drawn = BatchSampler(dataset, 3, shuffle=True, seed=0, max_epochs=1)
    drawn.next_batch()
    assert drawn.take_counts() == {"cut": 2, "dropped": 0}


@pytest.mark.parametrize(("size", "long"), [(6, ()), (7, ()), (8, {2})])
def test_resuming_after_any_batch_neither_skips_nor_repeats(sampler, size, long):
    unbroken = draw(sampler(size, 3, long))
    assert len(unbroken) == 6
    for done in range(7):
        first, second = sampler(size, 3, long), sampler(size, 3, long)
        before = draw(first, done)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert before + draw(second) == unbroken


def test_resuming_on_other_data_is_announced(sampler, caplog):
    first = sampler(6, 2)
    draw(first, 3)
    second = sampler(4, 2, shuffle=False)
    second.load_state_dict(first.state_dict())
    assert draw(second, 1) == [[0, 1]]
    assert "trained on 6 rows and there are now 4" in caplog.text


def test_minus_one_epochs_never_end(sampler):
    endless = sampler(2, 2, max_epochs=-1)
    assert (len(draw(endless, 50)), endless.total_batches) == (50, None)


def test_fewer_rows_than_a_batch_are_refused(sampler):
    with pytest.raises(UserError, match="3 training rows, fewer than one batch of 4"):
        sampler(3, 4)
    with pytest.raises(UserError, match="3 usable rows of 4, fewer than one batch of 4"):
        sampler(4, 4, long={0}, max_epochs=-1).next_batch()
