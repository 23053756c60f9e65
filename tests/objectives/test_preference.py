import math

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.config.schema.supervised import DPOConfig
from nemo_rl.objectives.interface import denominators
from nemo_rl.objectives.preference import BradleyTerryLoss, DPOLoss

NAN = math.nan
# NaN stands where a token is not trained on. The log-ratios are 2 and -1, then -1 and 3.
POLICY = [[NAN, -1, -2], [NAN, -4], [NAN, NAN, -3], [NAN, -1, -1, -1]]
REFERENCE = [[NAN, -2, -3], [NAN, -3], [NAN, NAN, -2], [NAN, -2, -2, -2]]


def run(loss, outputs, reference=None, size=100):
    masks = [[not math.isnan(value) for value in row] for row in outputs]
    ids, units = [[1] * len(row) for row in outputs], [i // 2 for i in range(len(outputs))]
    batch = Batch.from_lists(ids, masks, unit=units, logprobs=outputs, reference_logprobs=reference or outputs)
    batch.tokens["values"] = leaf = batch.tokens["logprobs"].requires_grad_()
    results = {}
    for part in batch.split(size):
        output = loss(part.tokens, part)
        for name, value in [*(("loss", term) for term in output.terms), *output.metrics.items()]:
            results[name] = results.get(name, 0) + value.total / denominators(batch)[value.per]
    results["loss"].backward()
    return {name: value.item() for name, value in results.items()}, leaf.grad.tolist()


def softplus(x):
    return math.log1p(math.exp(x))


def test_the_first_dpo_loss_is_ln_2_and_favours_the_chosen():
    results, gradient = run(DPOLoss(DPOConfig(reference_policy_kl_penalty=0.4)), POLICY)
    assert results["loss"] == pytest.approx(math.log(2))
    assert gradient == pytest.approx([0, -0.1, -0.1, 0, 0.1, 0, 0, -0.1, 0, 0.1, 0.1, 0.1])


@pytest.mark.parametrize("size", [1, 2])
def test_dpo_worked_by_hand(size):
    config = DPOConfig(reference_policy_kl_penalty=0.5, preference_loss_weight=2, sft_loss_weight=0.1)
    preference = (softplus(-1.5) + softplus(2)) / 2
    assert run(DPOLoss(config), POLICY, REFERENCE, size)[0] == pytest.approx(
        {
            "loss": 2 * preference + 0.3,
            "preference_loss": preference,
            "sft_loss": 3,
            "accuracy": 0.5,
            "rewards_chosen_mean": 0.5,
            "rewards_rejected_mean": 1,
        }
    )


@pytest.mark.parametrize(
    ("preference", "sft", "margins", "sft_loss"),
    [(True, None, (2, -2), 2.25), (True, False, (2, -2), 3), (False, True, (3, -4), 2.25)],
)
def test_each_dpo_term_can_average_over_tokens(preference, sft, margins, sft_loss):
    config = DPOConfig(
        reference_policy_kl_penalty=1, preference_average_log_probs=preference, sft_average_log_probs=sft
    )
    results, _ = run(DPOLoss(config), POLICY, REFERENCE)
    assert results["preference_loss"] == pytest.approx(sum(softplus(-margin) for margin in margins) / 2)
    assert results["sft_loss"] == pytest.approx(sft_loss)


@pytest.mark.parametrize("loss", [DPOLoss(DPOConfig(preference_average_log_probs=True)), BradleyTerryLoss()])
def test_a_fully_masked_pair_changes_nothing(loss):
    results, gradient = run(loss, POLICY, REFERENCE)
    masked = [[NAN, NAN], [NAN]]
    assert run(loss, POLICY + masked, REFERENCE + masked) == (pytest.approx(results), [*gradient, 0, 0, 0])


def test_bradley_terry_worked_by_hand_with_a_margin_that_overflows_exp():
    results, gradient = run(BradleyTerryLoss(), [[NAN, 1], [NAN, NAN, -1], [NAN, 0], [NAN, 200]])
    expected = {"accuracy": 0.5, "rewards_chosen_mean": 0.5, "rewards_rejected_mean": 99.5}
    assert results == pytest.approx({"loss": (softplus(-2) + 200) / 2, **expected})
    pull = 0.5 / (1 + math.exp(2))
    assert gradient == pytest.approx([0, -pull, 0, 0, pull, 0, -0.5, 0, 0.5])


def test_samples_that_are_not_paired_are_refused():
    batch = Batch.from_lists([[1, 1], [1, 1]], [[0, 1], [0, 1]])
    with pytest.raises(ValueError, match="units of two"):
        BradleyTerryLoss()({"values": torch.zeros(4)}, batch)
