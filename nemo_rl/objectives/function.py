"""A loss that a user's function computes for each token."""

import inspect
from typing import Any

from torch import Tensor

from nemo_rl import plugins
from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs


class FunctionLoss(Loss):
    """The mean, over the trained tokens, of what the function `name` returns. `key` says where it was given.

    The function is called by keyword with `logprobs` and the batch's `fields`, each with one entry for each token.
    """

    def __init__(self, name: str, key: str, head: TokenLogprobs, fields: list[str]) -> None:
        self._name, self._key, self.head, self._fields = name, key, head, fields

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        function, label, logprobs = (
            plugins.load(self._name, self._key),
            f"{self._key}={self._name}",
            outputs["logprobs"],
        )
        arguments: dict[str, Any] = {"logprobs": logprobs}
        for name in self._fields:
            arguments[name] = batch.tokens[name] if name in batch.tokens else batch.per_token(batch.samples[name])
        parameters = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        try:
            losses = function(**arguments)
        except Exception as error:
            fields = ", ".join(["logprobs", *self._fields])
            raise UserError(f"{label} raised {plugins.describe(error)}; it is given {fields}") from error
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
            found = f"a tensor of shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise UserError(f"{label} returned {found}; return a loss for each token, in the shape of `logprobs`")
        if logprobs.requires_grad and not losses.requires_grad:
            raise UserError(f"{label} returned a loss with no gradient; compute it from `logprobs`, with torch")
        return LossOutput([Sum.over_tokens(losses, batch)])
