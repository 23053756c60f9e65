"""Calls a user's function for the loss of each token or pair, or for advantages, and checks what it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nemo_rl import plugins
from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.objectives.advantages import time_steps
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs


class UserFunction:
    """The function `name`, which the recipe's `key` holds, bound to those of the `fields` that it takes.

    It is made where it is called, so that only the name travels to a worker.
    """

    def __init__(self, name: str, key: str, fields: dict[str, Any]) -> None:
        self._function, self.label, self._given = plugins.load(name, key), f"{key}={name}", ", ".join(fields)
        takes = plugins.parameters(self._function)
        self.fields = {field: value for field, value in fields.items() if field in takes or "**" in takes}

    def __call__(self, **fields: Any) -> Any:
        with self._blamed():
            return self._function(**fields)

    def losses(self, fields: dict[str, Any], like: Tensor, wanted: str, *, probe: bool = True) -> Tensor:
        """Call the function, and refuse a result that lacks the shape of `like`, or a gradient.

        With `probe`, the gradient is computed as far as the arguments. That finds a graph that is broken or leads
        elsewhere, which would otherwise leave this rank out of the backward pass's collectives.
        """
        losses = self(**fields)
        if not isinstance(losses, Tensor) or losses.shape != like.shape:
            found = f"a tensor of shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise UserError(f"{self.label} returned {found}, and not one of shape {list(like.shape)}; return {wanted}")
        if like.requires_grad and not (losses.requires_grad and (not probe or self._reaches_fields(losses))):
            raise UserError(
                f"{self.label} returned a loss with no gradient; compute it from `logprobs` with torch, and without "
                "detaching it. To leave something out, multiply it by 0"
            )
        return losses.to(like)

    def _reaches_fields(self, losses: Tensor) -> bool:
        inputs = [value for value in self.fields.values() if isinstance(value, Tensor) and value.requires_grad]
        with self._blamed():
            found = torch.autograd.grad(losses.sum(), inputs, retain_graph=True, allow_unused=True) if inputs else ()
        return any(gradient is not None for gradient in found)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:  # the trainer may try a smaller micro-batch
            raise
        except Exception as error:
            raise UserError(f"{self.label} raised {plugins.describe(error)}; it is given {self._given}") from error


def token_losses(name: str, key: str, outputs: dict[str, Tensor], batch: Batch) -> Tensor:
    """Return the [tokens] losses of a function that is called for each sample, with its trained tokens alone.

    So a sum or a mean in the function is over one sample, and nothing that it does can depend on the micro-batch or
    touch a masked token. `outputs` are [tokens] fields besides the batch's own.
    """
    logprobs, steps, counts = outputs["logprobs"].float(), time_steps(batch), batch.trained.tolist()
    if not len(steps):
        return logprobs * 0
    fields = outputs | {"positions": batch.positions} | batch.tokens
    fields |= {field: batch.per_token(values) for field, values in batch.samples.items() if field != "unit"}
    fields = {field: _single(values[steps]) for field, values in fields.items() if values.ndim == 1}
    function, losses = UserFunction(name, key, fields), []
    # Copies, so that the function may change its arguments in place.
    rows = {field: torch.split_with_sizes_copy(values, counts) for field, values in function.fields.items()}
    for index, like in enumerate(fields["logprobs"].split(counts)):
        if len(like):
            own = {field: values[index] for field, values in rows.items()}  # pyright: ignore[reportOptionalSubscript]
            wanted = "a loss for each token, in the shape of `logprobs`"
            losses.append(function.losses(own, like, wanted, probe=not losses))
    return torch.zeros_like(logprobs).index_copy(0, steps, torch.cat(losses))


def _single(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values


def padded(batch: Batch, fields: dict[str, Tensor]) -> dict[str, Tensor]:
    """Lay [tokens] fields out as [samples, most trained tokens], in the order of drawing and padded with zeros."""
    steps, real = time_steps(batch), torch.arange(int(batch.trained.max()), device=batch.mask.device)
    real = real < batch.trained[:, None]
    return {name: values.new_zeros(real.shape).masked_scatter(real, values[steps]) for name, values in fields.items()}


class FunctionLoss(Loss):
    """The mean, over the trained tokens, of what the function `name` returns. `key` says where it was given."""

    def __init__(self, name: str, key: str, head: TokenLogprobs) -> None:
        self._name, self._key = name, key
        self.head = replace(head, entropy="entropy" in plugins.asked_for(name))

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        outputs = outputs | {"prev_logprobs": outputs["logprobs"].detach()}  # unless the batch has older ones
        return LossOutput([Sum.over_tokens(token_losses(self._name, self._key, outputs, batch), batch)])


def function_advantages(name: str, batch: Batch, **samples: Any) -> tuple[Tensor, bool]:
    """Return a rollout's advantages by `grpo.adv_estimator.function`, and whether there is one for each token.

    `samples` are further [samples] fields. A failed score is given as its group's mean, which leaves a baseline as it
    would be without that sample, and gets an advantage of 0.
    """
    rewards, group = batch.samples["rewards"], batch.samples["group"]

    def filled(values: Tensor) -> Tensor:
        totals = group.bincount(values.nan_to_num(nan=0)) / group.bincount((~values.isnan()).double()).clamp(min=1)
        return values.where(~values.isnan(), totals[group])

    tokens = {field: values for field, values in batch.tokens.items() if values.ndim == 1}
    tokens |= {"logprobs": tokens["prev_logprobs"]} if "prev_logprobs" in tokens else {}
    parts = {field: filled(values) for field, values in batch.reward_parts.items()}
    fields = {"rewards": filled(rewards), "group": group.clone(), "scored": ~rewards.isnan(), "reward_parts": parts}
    function = UserFunction(name, "grpo.adv_estimator.function", fields | samples | tokens)
    wanted = padded(batch, {field: tokens[field] for field in function.fields.keys() & tokens.keys()})
    result = function(**function.fields | wanted)

    real = padded(batch, {"real": batch.mask})["real"]
    fix = f"return an advantage for each sample, of shape [{len(batch)}], or for each token, of {list(real.shape)}"
    try:
        advantages = torch.as_tensor(result).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{function.label} returned {type(result).__name__}; {fix}") from None
    if advantages.shape not in (rewards.shape, (len(batch), 1), real.shape):
        raise UserError(f"{function.label} returned a tensor of shape {list(advantages.shape)}; {fix}")
    advantages = advantages.reshape(len(batch), -1).where(~rewards.isnan()[:, None], 0)
    if per_token := advantages.shape[1] != 1:
        advantages = torch.zeros(len(batch.mask)).index_copy(0, time_steps(batch), advantages[real])
    if not advantages.isfinite().all():
        raise UserError(
            f"{function.label} returned an advantage that is not finite; if it divides by a standard deviation, "
            "add a small number to that, since a group's rewards may all be equal"
        )
    return advantages.flatten(), per_token
