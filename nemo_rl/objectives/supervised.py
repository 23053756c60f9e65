"""The loss of supervised fine-tuning."""

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.supervised import SFTConfig
from nemo_rl.objectives.function import FunctionLoss
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs


class NLLLoss(Loss):
    """The negative log-likelihood of the trained tokens, averaged over all those of the global batch."""

    head = TokenLogprobs()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        return LossOutput([Sum.over_tokens(-outputs["logprobs"], batch)])


class _OwnLoss(FunctionLoss):
    """`sft.loss_function`, with the negative log-likelihood as a metric so that runs can still be compared."""

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        nll = Sum.over_tokens(-outputs["logprobs"].detach(), batch)
        return LossOutput(super().__call__(outputs, batch).terms, {"nll_loss": nll})


def sft_loss(config: SFTConfig) -> Loss:
    return _OwnLoss(config.loss_function, "sft.loss_function", TokenLogprobs()) if config.loss_function else NLLLoss()
