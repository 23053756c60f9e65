"""The loss of a process reward model."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl.batch import Batch
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, Values


class ProcessLoss(Loss):
    """Math-Shepherd's binary cross-entropy (Wang et al., 2023), averaged over the reasoning steps.

    The trained tokens are the last token of each step. The model's value there is the logit of the step being correct,
    and `step_labels` is 1 if it is.
    """

    head = Values()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        logits, right = outputs["values"].float().where(batch.mask, 0), batch.tokens["step_labels"].bool()
        loss = Sum.over_tokens(-logsigmoid(logits.where(right, -logits)), batch)
        return LossOutput([loss], {"accuracy": Sum.over_tokens((logits > 0) == right, batch)})
