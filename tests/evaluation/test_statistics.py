import itertools
import math

import numpy as np
import pytest

from nemo_rl.evaluation.statistics import Tally, mean_with_interval, paired_difference, pass_at_k, reward_difference


@pytest.mark.parametrize(("correct", "k"), list(itertools.product(range(6), range(1, 6))))
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample(correct, k):
    subsets = list(itertools.combinations([True] * correct + [False] * (5 - correct), k))
    assert pass_at_k([Tally(5, correct)], k).value == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_pass_at_k_is_unbiased():
    chances = {correct: math.comb(8, correct) * 0.3**correct * 0.7 ** (8 - correct) for correct in range(9)}
    expected = sum(chance * pass_at_k([Tally(8, correct)], 3).value for correct, chance in chances.items())
    assert expected == pytest.approx(1 - 0.7**3)


def test_thousands_of_samples_do_not_overflow():
    assert pass_at_k([Tally(4000, 1)], 2000).value == 0.5


def test_a_prompt_with_too_few_scores_is_left_out_and_not_a_zero():
    tallies = [Tally(4, 4), Tally(1, 0), Tally(0, 0)]
    assert [(e.value, e.prompts) for e in (pass_at_k(tallies, 1), pass_at_k(tallies, 2))] == [(0.5, 2), (1, 1)]
    assert pass_at_k(tallies, 5) is None


@pytest.mark.parametrize(
    ("right", "prompts", "low", "high"),
    [(3, 10, 0.1033, 0.6077), (0, 20, 0, 0.1898), (20, 20, 0.8102, 1), (1, 1, 0.1675, 1)],
)
def test_with_one_sample_each_the_interval_is_agresti_and_coulls(right, prompts, low, high):
    found = mean_with_interval([1.0] * right + [0.0] * (prompts - right))
    assert (found.value, found.low, found.high) == pytest.approx((right / prompts, low, high), abs=1e-4)


def test_more_samples_of_the_same_prompts_do_not_count_as_more_prompts():
    assert pass_at_k([Tally(64, 64), Tally(64, 0)] * 10, 1) == pass_at_k([Tally(1, 1), Tally(1, 0)] * 10, 1)
    assert pass_at_k([Tally(64, 0)] * 30, 1).high == pytest.approx(0.1347, abs=1e-4)


def test_prompts_that_agree_narrow_the_interval():
    found = mean_with_interval([0.25, 0.75] * 10)  # 1.96 × √(20 / 16 + 0.9604) / 23.8415 = 0.1222, against 0.2007
    assert (found.low, found.high) == pytest.approx((0.3778, 0.6222), abs=1e-4)


@pytest.mark.parametrize(("a", "b"), [(0.02, 1), (0.03, 10), (0.05, 0.05), (0.3, 1), (5, 5), (1, 0.05)])
def test_the_interval_covers_the_truth_when_prompts_differ_in_difficulty(a, b):
    random = np.random.default_rng(0)
    trials = random.binomial(16, random.beta(a, b, (1000, 30))) / 16
    found = [mean_with_interval(values) for values in trials.tolist()]
    assert np.mean([each.low <= a / (a + b) <= each.high for each in found]) >= 0.93


def test_the_paired_difference_equals_a_hand_worked_value():
    # The differences are 0.5, 0.25, 0 and -0.25. With 1.9207 of -1 and of +1 there are 7.8415, with a mean of 0.06376
    # and a mean square of 4.2165 / 7.8415 = 0.53771. Half the width is 1.95996 × √(0.53365 / 7.8415) = 0.51130.
    ours = [Tally(4, 4), Tally(4, 1), Tally(2, 1), Tally(4, 0), Tally(0, 0), Tally(4, 4)]
    theirs = [Tally(4, 2), Tally(4, 0), Tally(4, 2), Tally(4, 1), Tally(4, 4), Tally(0, 0)]
    found, back = paired_difference(ours, theirs, 1), paired_difference(theirs, ours, 1)
    assert (found.value, found.low, found.high, found.prompts) == pytest.approx((0.125, -0.4475, 0.5751, 4), abs=1e-4)
    assert (back.value, back.low, back.high) == pytest.approx((-found.value, -found.high, -found.low))
    assert paired_difference(ours, theirs, 3).value == pytest.approx((0 + 0.75 - 0.75) / 3)
    assert paired_difference(ours, theirs, 5) is None


def test_the_difference_of_graded_rewards_scales_with_them_and_covers_the_truth():
    found = reward_difference([20, 5, 3, 0, math.nan], [0, 0, 3, 5, 1])
    # Over 20, the differences are 1, 0.25, 0 and -0.25. With the added ones, the mean is 0.12753 and the mean square
    # 4.9665 / 7.8415 = 0.63336. Half the width is 1.95996 × √(0.61710 / 7.8415) = 0.54983.
    assert (found.value, found.low, found.high, found.prompts) == pytest.approx((5, -8.446, 13.547, 4), abs=1e-3)
    for prompts in (30, 200):
        trials = np.random.default_rng(0).exponential([[3], [1]], (300, 2, prompts)).tolist()
        assert np.mean([(own := reward_difference(*pair)).low <= 2 <= own.high for pair in trials]) >= 0.93


def test_differences_that_all_agree_leave_a_width_that_more_samples_do_not_shrink():
    for samples in (1, 64):
        same = paired_difference(*[[Tally(samples, 0), Tally(samples, samples)] * 15] * 2, 1)
        assert (same.low, same.high) == pytest.approx((-0.1135, 0.1135), abs=1e-4)  # z² / (30 + z²)
    better = paired_difference([Tally(64, 64)] * 3, [Tally(64, 0)] * 3, 1)
    assert better.low < 0 < better.value == better.high == 1  # three prompts prove nothing


@pytest.mark.parametrize(("prompts", "samples"), [(3, 1), (5, 16), (10, 1), (30, 8), (200, 1), (200, 8)])
@pytest.mark.parametrize(("gain", "share"), [(0, 1), (0.3, 1), (1, 0.05), (1, 0.5)])
def test_the_interval_of_a_difference_covers_the_truth(prompts, samples, gain, share):
    """On `share` of the prompts, the second model gets right `gain` of what the first gets wrong."""
    random, shape = np.random.default_rng(0), (max(200, 6000 // prompts), prompts)
    first = random.beta(0.5, 0.5, shape)
    second = first + gain * (1 - first) * (random.random(shape) < share)
    tallies = np.array([Tally(samples, correct) for correct in range(samples + 1)])
    trials = zip(*(tallies[random.binomial(samples, own)].tolist() for own in (second, first)), strict=True)
    found = [paired_difference(ours, theirs, 1) for ours, theirs in trials]
    covered = np.mean([each.low <= gain * share / 2 <= each.high for each in found])
    assert covered >= 0.95 - 2 * math.sqrt(0.95 * 0.05 / len(found))
    if prompts == 200 and gain == 0.3:  # it is not merely wide
        assert np.mean([each.low > 0 for each in found]) > 0.9
