import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.objectives.advantages import group_advantages

NAN = math.nan


def advantages(rewards, group=None, *, leave_one_out=True, normalize=True, dtype=torch.float32):
    group = torch.tensor(group or [0] * len(rewards), dtype=torch.long)
    result = group_advantages(
        torch.tensor(rewards, dtype=dtype), group, leave_one_out=leave_one_out, normalize=normalize
    )
    assert result.dtype == torch.float32
    return result.tolist()


def by_definition(rewards, group, leave_one_out, normalize):
    """One sample at a time, in the exact arithmetic of `statistics`."""
    result = []
    for i, reward in enumerate(rewards):
        members = {j: r for j, r in enumerate(rewards) if group[j] == group[i] and not math.isnan(r)}
        others = [r for j, r in members.items() if j != i or not leave_one_out]
        if math.isnan(reward) or not others:
            result.append(0.0)
            continue
        deviation = statistics.stdev(others) if len(others) > 1 else 0
        scaled = normalize and deviation > 0 and deviation >= (max(members.values()) - min(members.values())) / 100
        advantage = (reward - statistics.mean(others)) / (deviation + 1e-6 if scaled else 1)
        if normalize and len(set(members.values())) > 2 and abs(advantage) > 2 * len(members):
            advantage = (reward - statistics.mean(others)) / (statistics.stdev(members.values()) + 1e-6)
        result.append(advantage)
    return result


def test_one_right_answer_in_four():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1, -0.57735, -0.57735, -0.57735], abs=1e-5)
    assert advantages([1, 0, 0, 0], leave_one_out=False) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages([1, 0, 0, 0], normalize=False) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("others", "last"), [([0.3] * 7, 0.7), ([0.1] * 7, 0.9), ([0.3] * 6 + [0.3001], 0.7)])
def test_a_spread_that_is_only_rounding_scales_nothing(others, last, dtype):
    assert advantages([*others, 1.0], dtype=dtype)[-1] == pytest.approx(last, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("leave_one_out", [True, False])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 7, [5.0], [-1, -1, NAN], [NAN, NAN], [NAN, 3], []])
def test_a_group_with_nothing_to_tell_apart_gets_exact_zeros(rewards, leave_one_out, dtype):
    assert advantages(rewards, leave_one_out=leave_one_out, dtype=dtype) == [0] * len(rewards)


def test_a_near_tie_among_the_others_is_no_measure_of_spread():
    assert advantages([0.171, 0.82, 0.143, 0.143]) == pytest.approx([-0.50571, 1.99843, -0.61351, -0.61351], abs=1e-5)
    assert advantages([0.9, 0.1, 0.88, NAN])[1] == pytest.approx(-0.79 / statistics.stdev([0.9, 0.1, 0.88]), abs=1e-4)
    assert advantages([10, 10.01, 10, 100])[3] == pytest.approx(2, abs=1e-4)
    assert advantages([10, 10, 10, 100]) == pytest.approx([-0.57735] * 3 + [90], abs=1e-4)
    assert advantages([10, 11, 10, 100], normalize=False)[3] == pytest.approx(100 - 31 / 3)


def test_uneven_groups_each_get_their_own_baseline():
    result = advantages([3, 0, 0, 10, 10, 10, 10, 14], [7] * 3 + [2] * 5, normalize=False)
    assert result == pytest.approx([3, -1.5, -1.5, -1, -1, -1, -1, 4])


def test_groups_are_told_apart_by_id_alone():
    assert advantages([1, 0, 1, 0], [0, 1, 0, 1]) == [0, 0, 0, 0]
    assert advantages([1, 0, 1, 0], [0, 0, 1, 1]) == [1, -1, 1, -1]


@given(
    st.lists(st.tuples(st.sampled_from([NAN, 0, 0.1, 0.3, 1]) | st.floats(-100, 100), st.integers(-1, 2)), max_size=24),
    st.booleans(),
    st.booleans(),
)
def test_advantages_follow_their_definition(samples, leave_one_out, normalize):
    rewards, group = [r for r, _ in samples], [g for _, g in samples]
    result = advantages(rewards, group, leave_one_out=leave_one_out, normalize=normalize, dtype=torch.float64)
    assert result == pytest.approx(by_definition(rewards, group, leave_one_out, normalize), rel=1e-5, abs=1e-7)


def test_a_million_samples_need_no_table_of_pairs():
    rewards, group = torch.tensor([1.0, 0, 0, 0]).repeat(250_000), torch.arange(1_000_000) // 4
    result = group_advantages(rewards, group, leave_one_out=True, normalize=True)
    torch.testing.assert_close(result, torch.tensor([1, -0.57735, -0.57735, -0.57735]).repeat(250_000))
