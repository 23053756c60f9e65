"""A user's loss and advantage functions, and GDPO's estimator, on tensors that can be worked by hand."""

import math

import pytest
import torch

from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.config.schema.supervised import DPOConfig, SFTConfig
from nemo_rl.errors import UserError
from nemo_rl.objectives.advantages import decoupled_advantages
from nemo_rl.objectives.function import function_advantages
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.preference import DPOLoss
from nemo_rl.objectives.supervised import sft_loss
from nemo_rl.plugins import ObjectName
from nemo_rl.rollouts.tree import batch_of_calls
from tests.objectives import functions
from tests.training import oracle, trees

NAN = math.nan


def named(function):
    return ObjectName.of(function, "<object>:mine")


def pairs():
    """Two pairs, with NaN wherever a token is not trained on."""
    batch = oracle.sample_batch([(2, [3, 1]), (1, [2, 4])])
    batch.samples |= {"unit": batch.samples["group"], "advantages": torch.tensor([1.0, -2, 0, 0.5])}
    noise = torch.Generator().manual_seed(0)
    for name in ("given", "prev_logprobs", "generation_logprobs", "reference_logprobs"):
        batch.tokens[name] = (-torch.rand(len(batch.mask), generator=noise)).where(batch.mask, NAN)
    return batch


def run(loss, batch):
    logprobs = batch.tokens["given"].nan_to_num(0).requires_grad_()
    outputs, counts = {"logprobs": logprobs, "unfiltered_logprobs": logprobs}, loss.counts(batch)
    value = sum(term.total / max(1, counts[term.per]) for term in loss(outputs, batch).terms)
    return value.detach(), torch.autograd.grad(value, logprobs)[0]


def own_sft(function):
    return sft_loss(SFTConfig(loss_function=named(function)))


def own_dpo(function, **keys):
    return DPOLoss(DPOConfig(loss_function=named(function), **keys))


def policy_loss(**keys):
    return PolicyGradientLoss(PolicyLossConfig(**keys), TokenLogprobs())


@pytest.mark.parametrize(
    ("function", "built_in", "both"),
    [
        (functions.clipped, {}, {"reference_policy_kl_penalty": 0.3, "use_importance_sampling_correction": True}),
        (functions.gspo, {"sequence_level_importance_ratios": True}, {"token_level_loss": False}),
    ],
)
def test_a_function_replaces_the_clipped_term_and_the_other_keys_still_apply(function, built_in, both):
    own, expected = policy_loss(loss_function=named(function), **both), {"reference_policy_kl_penalty": 0} | both
    torch.testing.assert_close(run(own, pairs()), run(policy_loss(**built_in, **expected), pairs()))
    assert own.needs_gradient(pairs()).all()


def test_a_function_sees_no_masked_token_and_may_change_its_arguments():
    def awkward(logprobs, advantages):
        advantages *= 2
        logprobs *= -1
        return logprobs.log() * advantages

    batch = pairs()
    batch.mask[batch.token_indices([1])] = False
    gradient = run(own_sft(awkward), batch)[1]
    expected = 2 * batch.per_token(batch.samples["advantages"]) / batch.tokens["given"] / 9
    torch.testing.assert_close(gradient, expected.where(batch.mask, 0))
    batch.mask.zero_()
    assert not run(own_sft(awkward), batch)[1].any()


def test_a_tree_is_one_sample_with_its_tokens_in_the_order_of_drawing():
    (episodes, groups), seen = trees.episodes_of(trees.EXAMPLE), []
    batch = batch_of_calls(episodes, groups)
    batch.tokens["given"] = torch.zeros(len(batch.mask))
    run(own_sft(lambda logprobs, token_ids: seen.append(token_ids.tolist()) or logprobs), batch)
    drawn = [[id for call in own for id in call.completion.token_ids] for own in episodes]
    assert batch.has_trees and seen == [ids for ids in drawn if ids]


def test_a_pair_s_function_gets_sums_and_tokens_and_keeps_its_own_beta():
    def by_token(logprobs, reference_logprobs, token_loss_mask, chosen_lengths, rejected_lengths, beta=0.7):
        assert (chosen_lengths.tolist(), rejected_lengths.tolist()) == ([3, 2], [1, 4])
        chosen, rejected = ((logprobs - reference_logprobs) / token_loss_mask).nansum(-1).unbind(1)
        return -torch.nn.functional.logsigmoid(beta * (chosen - rejected))

    keys = {"reference_policy_kl_penalty": 0.7, "sft_loss_weight": 0.2, "preference_loss_weight": 3}
    expected = run(DPOLoss(DPOConfig(**keys)), pairs())
    torch.testing.assert_close(run(own_dpo(functions.dpo, **keys), pairs()), expected)
    del keys["reference_policy_kl_penalty"]
    torch.testing.assert_close(run(own_dpo(by_token, **keys), pairs()), expected)


def _spoilt(logprobs):
    return logprobs.exp().neg_()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (own_sft(functions.scalar), r"sft.loss_function=<object>:mine returned a tensor of shape \[\], .* \[3\]"),
        (own_sft(lambda logprobs: logprobs[1:]), "a loss for each token"),
        (own_sft(lambda logprobs: None), "returned NoneType"),
        (own_sft(lambda logprobs: logprobs.detach()), "no gradient"),
        (own_sft(lambda logprobs: logprobs.detach().requires_grad_()), "no gradient"),
        (own_sft(_spoilt), "raised RuntimeError: .*inplace"),
        (own_sft(lambda logprobs: 1 / 0), "raised ZeroDivisionError.* at .*test_function.py"),
        (own_sft(functions.misspelt), "ref_logprobs.* it is given logprobs, "),
        (own_dpo(functions.scalar), "dpo.loss_function=.* a loss for each pair"),
        (own_dpo(lambda reference_chosen_logprobs: reference_chosen_logprobs), "no gradient"),
        (policy_loss(loss_function=named(lambda advantages: advantages)), "loss_fn.loss_function=.* no gradient"),
    ],
)
def test_a_bad_loss_is_named(loss, message):
    with pytest.raises(UserError, match=message):
        run(loss, pairs())


def rollout(**columns):
    batch = oracle.sample_batch([(2, [1, 2, 3]), (1, [2, 1, 1])])
    batch.samples |= {name: torch.tensor(own, dtype=torch.float64) for name, own in columns.items()}
    return batch


def test_a_failed_score_moves_no_baseline_and_gets_no_advantage():
    batch = rollout(rewards=[1, NAN, 4, 0, 0, 3])
    advantages, per_token = function_advantages(named(functions.centred), batch)
    assert advantages.tolist() == [-1.5, 0, 1.5, -1, -1, 2] and not per_token

    def growing(rewards, token_loss_mask):
        return rewards[:, None] * token_loss_mask.cumsum(1) / token_loss_mask

    advantages, per_token = function_advantages(named(growing), batch)
    assert per_token and advantages[batch.mask].tolist() == [1, 0, 0, 4, 8, 12, 0, 0, 0, 3]
    assert not advantages[~batch.mask].any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards: rewards.mean(), r"shape \[\]; return an advantage for each sample, of shape \[6\]"),
        (lambda rewards: None, "returned NoneType"),
        (lambda rewards: rewards / 0, "not finite"),
        (lambda reward: reward, "it is given rewards, group"),
    ],
)
def test_a_bad_estimator_is_named(function, message):
    with pytest.raises(UserError, match=f"grpo.adv_estimator.function=.*{message}"):
        function_advantages(named(function), rollout(rewards=[1, 2, 4, 0, 0, 3]))


def test_gdpo_normalises_each_part_before_it_weighs_them():
    parts = {"reward/a": [0, 1, 2, 5, 5, 9], "reward/b": [300, 100, 200, 0, 10, 20]}
    batch = rollout(rewards=[0, 0, 0, 0, 0, NAN], **parts)
    # In the first group a gives (-1, 0, 1) and b (1, -1, 0). In the second a is tied, and b gives ∓1/√2.
    total = torch.tensor([-1 + 0.5, -0.5, 1, -0.5 / 2**0.5, 0.5 / 2**0.5])
    expected = torch.cat([total / (1.75 / 4) ** 0.5, torch.zeros(1)])
    options = {"leave_one_out": False, "normalize": True}
    torch.testing.assert_close(decoupled_advantages(batch, {"a": 1, "b": 0.5}, **options), expected)
    batch.samples["reward/b"] = -7 * batch.samples["reward/a"]
    assert not decoupled_advantages(batch, {"a": 1, "b": 1}, **options).any()
