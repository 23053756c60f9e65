"""GRPO's relatives and PPO, against values worked by hand."""

import math

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.config.schema.ppo import GAEConfig, ValueLossConfig
from nemo_rl.objectives import advantages
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.value import ValueLoss, value_batch
from tests.objectives.test_policy_gradient import run

LN = math.log
NO_KL = {"reference_policy_kl_penalty": 0}
WHOLE = {"token_level_loss": False}
CORRECTED = {"use_importance_sampling_correction": True}
BOUNDS = CORRECTED | {"truncated_importance_sampling_ratio": 2, "truncated_importance_sampling_ratio_min": 0.6}


def two_samples(ratios=(1, 1, 1), weights=(1, 1, 1)):
    """Two tokens at advantage 1 and one at -2, with log-probs of -1 and these ratios to the old and the sampler."""
    batch = Batch.from_lists([[1] * 3, [1] * 2], [[False, True, True], [False, True]])

    def spread(values):
        return torch.zeros(5).masked_scatter(batch.mask, torch.tensor(values, dtype=torch.float32))

    previous = spread([-1 - LN(ratio) for ratio in ratios])
    batch.tokens |= dict.fromkeys(["logprobs", "unfiltered_logprobs"], spread([-1] * 3))
    batch.tokens |= {"prev_logprobs": previous, "generation_logprobs": previous - spread(list(map(LN, weights)))}
    batch.tokens |= {"entropy": spread([0.5, 1.5, 4]), "reference_logprobs": spread([-1 - LN(2)] * 3)}
    batch.samples["advantages"] = torch.tensor([1.0, -2.0])
    return batch


@pytest.mark.parametrize(
    ("keys", "batch", "loss", "gradient"),
    [
        # GSPO: the first sample's ratio is sqrt(2 × 0.605) = 1.1, and the second's is clipped at 0.8.
        (WHOLE | {"sequence_level_importance_ratios": True}, {"ratios": (2, 0.605, 0.5)}, 0.25, [-0.275, -0.275, 0]),
        # CISPO: weights of 1.2, 0.9 and 0.8 on -A log p, and every token keeps a gradient.
        ({"use_cispo": True}, {"ratios": (2, 0.9, 0.5)}, 0.5 / 3, [-0.4, -0.3, 1.6 / 3]),
        # RLOO sums a sample's tokens, and Dr. GRPO divides by a constant.
        (WHOLE | {"disable_ppo_ratio": True, "length_normalizer": 1}, {"ratios": (9, 9, 9)}, 0, [-0.5, -0.5, 1]),
        (WHOLE | {"length_normalizer": 4}, {"ratios": (1.1, 1, 1)}, -0.1 / 8, [-1.1 / 8, -1 / 8, 2 / 8]),
        # Weights of 4, 0.5 and 3: clamped; dropped; dropped by the geometric means 1.41 and 3.
        (BOUNDS, {"weights": (4, 0.5, 3)}, 1.4 / 3, [-2 / 3, -0.2, 4 / 3]),
        (BOUNDS | {"truncated_importance_sampling_type": "icepop"}, {"weights": (4, 0.5, 1.5)}, 1, [0, 0, 1]),
        (
            BOUNDS | {"truncated_importance_sampling_type": "seq-mask-tis"},
            {"weights": (4, 0.5, 3)},
            -1.5,
            [-4 / 3, -1 / 6, 0],
        ),
        ({"entropy_bonus": 0.1}, {}, -0.2, [-1 / 3, -1 / 3, 2 / 3]),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_a_variant_of_the_loss(keys, batch, loss, gradient, size):
    batch = two_samples(**batch)
    result = run(batch, size=size, **NO_KL | keys)
    assert float(result["loss"]) == pytest.approx(loss, abs=1e-6)
    assert result["logprobs"][batch.mask].tolist() == pytest.approx(gradient, abs=1e-6)


def test_the_kl_term_can_be_weighted_by_the_sampler_or_left_to_the_reward():
    keys, batch = {"reference_policy_kl_penalty": 1, "reference_policy_kl_type": "k1"}, two_samples(weights=(2, 3, 4))
    assert float(run(batch, **keys, use_on_policy_kl_approximation=True)["loss"]) == pytest.approx(3 * LN(2))
    in_reward = run(batch, **keys, use_kl_in_reward=True)
    assert (float(in_reward["loss"]), float(in_reward["kl_penalty"])) == pytest.approx((0, LN(2)), abs=1e-6)
    batch.tokens["prev_unfiltered_logprobs"] = batch.tokens["logprobs"]
    config = PolicyLossConfig(**keys | {"reference_policy_kl_penalty": 0.5}, use_kl_in_reward=True)
    penalty = PolicyGradientLoss(config, TokenLogprobs()).reward_penalty(batch)
    assert penalty[batch.mask].tolist() == pytest.approx([LN(2) / 2] * 3)


def episodes():
    """Three trained tokens with an observation before the last, which is not the sample's last; and one token."""
    batch = Batch.from_lists([[1] * 6, [1] * 2], [[0, 1, 1, 0, 1, 0], [0, 1]])
    values = torch.tensor([9, 0.5, 0.2, 9, 0.4, 9, 9, 1.0])
    return batch, advantages.token_rewards(batch, torch.tensor([1.0, 3.0])), values


def test_gae_skips_observations_and_ends_at_a_value_of_zero():
    batch, rewards, values = episodes()
    assert rewards.tolist() == [0, 0, 0, 0, 1, 0, 0, 3]
    # The errors are 0.9 × 0.2 - 0.5, 0.9 × 0.4 - 0.2 and 1 - 0.4, and each passes 0.45 of its advantage back.
    found = advantages.gae(batch, rewards, values, gamma=0.9, lam=0.5)
    assert found.tolist() == pytest.approx([0, -0.32 + 0.45 * 0.43, 0.43, 0, 0.6, 0, 0, 2])


def test_the_policy_and_the_value_model_may_have_their_own_lambda():
    batch, rewards, values = episodes()
    config = GAEConfig(gae_lambda_value=1, length_adaptive_alpha=2 / 3, normalize_advantages=False)
    found, returns = advantages.gae_targets(batch, rewards, values, config)
    assert returns[batch.mask].tolist() == pytest.approx([1, 1, 1, 3])
    assert found[batch.mask].tolist() == pytest.approx([-0.3 + 0.5 * 0.5, 0.2 + 0.5 * 0.6, 0.6, 2])


def test_whitening_is_over_trained_tokens_and_leaves_equal_values_at_zero():
    batch, _, _ = episodes()
    found = advantages.whiten(torch.tensor([9.0, 1, 1, 9, 1, 9, 9, 5]), batch)
    assert found.tolist() == pytest.approx([0, -0.5, -0.5, 0, -0.5, 0, 0, 1.5], abs=1e-5)
    assert not advantages.whiten(torch.full((8,), 0.1), batch).any()


def test_the_value_loss_takes_the_worse_of_the_clipped_and_the_free_error():
    batch = Batch.from_lists([[1] * 4], [[0, 1, 1, 1]])
    batch = value_batch(batch, returns=torch.tensor([0.0, 2, 0, 1]), prev_values=torch.zeros(4))
    values = torch.tensor([math.nan, 1.0, 1, 0.25], requires_grad=True)
    (term,) = ValueLoss(ValueLossConfig(cliprange=0.5, scale=2))({"values": values}, batch).terms
    assert term.total.item() == pytest.approx(1.5**2 + 1 + 0.75**2)
    assert torch.autograd.grad(term.total, values)[0].tolist() == [0, 0, 2, -1.5]


@pytest.mark.parametrize(("minus_baseline", "returns"), [(False, [2, 2.5, 1, 5]), (True, [0, 0.5, -1, 0])])
def test_reinforce_plus_plus_whitens_the_reward_less_the_penalties_still_to_come(minus_baseline, returns):
    masks = [[0, 1, 1], [0, 1], [0, 1], [0, 0]]
    batch = Batch.from_lists([[1] * len(mask) for mask in masks], masks, group=[0, 0, 1, 1])
    batch.samples["rewards"] = torch.tensor([3, 1, 5, math.nan])
    penalties, returns = torch.tensor([9, 0.5, 0.5, 9, 0, 9, 0, 9, 9]), torch.tensor(returns)
    found = advantages.whitened_returns(batch, penalties, minus_baseline=minus_baseline)
    assert found[batch.mask].tolist() == pytest.approx(((returns - returns.mean()) / returns.std()).tolist(), abs=1e-5)
    assert not found[~batch.mask].any()


def test_remax_subtracts_the_greedy_reward_unless_a_score_failed():
    rewards, greedy = torch.tensor([1, 0, math.nan, 1, 0.5]), torch.tensor([0.25, 1, math.nan])
    assert advantages.baseline_advantages(rewards, torch.tensor([0, 1, 1, 2, 0]), greedy).tolist() == [
        0.75,
        -1,
        0,
        0,
        0.25,
    ]


def test_online_dpo_pairs_the_best_with_the_worst_and_leaves_out_ties():
    batch = Batch.from_lists([[1, index] for index in range(8)], [[0, 1]] * 8, group=[0] * 6 + [1] * 2)
    batch.samples["rewards"] = torch.tensor([0.5, 0, math.nan, 1, 0.2, 0.9, 3, 3])
    pairs = advantages.ranked_pairs(batch)
    assert (pairs.tokens["token_ids"][pairs.mask].tolist(), pairs.units()) == ([3, 1, 5, 4], [[0, 1], [2, 3]])
    assert not advantages.ranked_pairs(batch.select([6, 7])).mask.any()
