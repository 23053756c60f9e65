import math

import pytest

from nemo_rl.batch import Batch
from nemo_rl.objectives.interface import denominators
from nemo_rl.objectives.process import ProcessLoss

NAN = math.nan
# NaN stands where no step ends. The probabilities of being right are 3/4, 1/2 and 3/4; then e^-200; then there is none.
LOGITS = [[NAN, math.log(3), NAN, 0, math.log(3)], [NAN, NAN, -200], [NAN, NAN]]
LABELS = [[0, 1, 0, 0, 0], [0, 0, 1], [0, 0]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_process_loss_worked_by_hand_weighs_every_step_alike(size):
    masks = [[not math.isnan(value) for value in row] for row in LOGITS]
    batch = Batch.from_lists([[1] * len(row) for row in LOGITS], masks, values=LOGITS, step_labels=LABELS)
    leaf, counts = batch.tokens["values"].requires_grad_(), denominators(batch)
    outputs = [ProcessLoss()(part.tokens, part) for part in batch.split(size)]
    loss = sum(term.total / counts[term.per] for output in outputs for term in output.terms)
    accuracy = sum(part.total / counts[part.per] for output in outputs for part in [output.metrics["accuracy"]])
    loss.backward()
    assert loss.item() == pytest.approx((math.log(4 / 3) + math.log(2) + math.log(4) + 200) / 4)
    assert accuracy.item() == 0.5
    assert leaf.grad.tolist() == pytest.approx([0, -1 / 16, 0, 1 / 8, 3 / 16, 0, 0, -1 / 4, 0, 0])
