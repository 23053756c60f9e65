"""The loss of supervised fine-tuning."""

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs


class NLLLoss(Loss):
    """The negative log-likelihood of the trained tokens, averaged over all those of the global batch."""

    head = TokenLogprobs()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        return LossOutput([Sum.over_tokens(-outputs["logprobs"], batch)])
