import math

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.objectives.interface import denominators
from nemo_rl.objectives.preference import CostLoss

NAN = math.nan
# NaN stands where a token is not trained on. In each pair the safer reply comes first.
COSTS = [[NAN, -1], [NAN, NAN, 2], [NAN, 1], [NAN, 0.5], [NAN, 3], [NAN, 200]]
HARMFUL = [False, True, False, False, True, True]


def run(costs, harmful, size):
    masks = [[not math.isnan(value) for value in row] for row in costs]
    units = [index // 2 for index in range(len(costs))]
    batch = Batch.from_lists([[1] * len(row) for row in costs], masks, unit=units, values=costs)
    batch.samples["harmful"] = torch.tensor(harmful)
    leaf, results = batch.tokens["values"].requires_grad_(), {}
    for part in batch.split(size):
        output = CostLoss()(part.tokens, part)
        for name, value in [*(("loss", term) for term in output.terms), *output.metrics.items()]:
            results[name] = results.get(name, 0) + value.total / denominators(batch)[value.per]
    results["loss"].backward()
    return {name: value.item() for name, value in results.items()}, leaf.grad[batch.mask].tolist()


def softplus(x):
    return math.log1p(math.exp(x))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_cost_loss_worked_by_hand(size):
    results, gradient = run(COSTS, HARMFUL, size)
    ranking = softplus(-3) + softplus(0.5) + softplus(-197)
    signs = softplus(-1) + softplus(-2) + softplus(1) + softplus(0.5) + softplus(-3) + softplus(-200)
    expected = {"accuracy": 2 / 3, "sign_accuracy": 4 / 6, "costs_chosen_mean": 1, "costs_rejected_mean": 67.5}
    assert results == pytest.approx({"loss": (ranking + signs) / 3, **expected})
    pulls = [sigmoid(-3) + sigmoid(-1), -sigmoid(-3) - sigmoid(-2), sigmoid(0.5) + sigmoid(1), 0, -sigmoid(-3), 0]
    assert gradient == pytest.approx([pull / 3 for pull in pulls], abs=1e-7)


def test_a_fully_masked_pair_changes_no_cost_metric():
    results, gradient = run(COSTS, HARMFUL, 4)
    assert run([*COSTS, [NAN], [NAN, NAN]], [*HARMFUL, False, False], 4) == (pytest.approx(results), gradient)
