"""Losses on preferences. A pair is a unit of two adjacent samples, the chosen one first."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl import plugins
from nemo_rl.batch import Batch
from nemo_rl.config.schema.supervised import DPOConfig
from nemo_rl.objectives.function import UserFunction, padded
from nemo_rl.objectives.interface import Denominator, Loss, LossOutput, Sum, TokenLogprobs, Values
from nemo_rl.objectives.policy_gradient import sampler_errors


class _PairLoss(Loss):
    def check(self, batch: Batch) -> None:
        _require_pairs(batch)


class BradleyTerryLoss(_PairLoss):
    """The Bradley–Terry loss of a reward model. A sample's reward is the value at its last, and only trained, token."""

    head = Values()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        loss, metrics = _compare(batch.per_sample(outputs["values"].float()), batch)
        return LossOutput([Sum(loss, "units")], metrics)


class CostLoss(_PairLoss):
    """The loss of Safe-RLHF's cost model (Dai et al., 2023), whose score is above 0 for a harmful reply.

    The chosen sample is the safer one, so the Bradley–Terry term gives the rejected one the higher cost. A logistic
    term on each sample's `harmful` label puts the boundary at 0.
    """

    head = Values()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        costs, harmful = batch.per_sample(outputs["values"].float()), batch.samples["harmful"].bool()
        ranking, compared = _compare(-costs, batch)
        counted = batch.trained > 0
        signs = -logsigmoid(costs.where(harmful, -costs)).where(counted, 0).sum()
        metrics = {
            "accuracy": compared["accuracy"],
            "sign_accuracy": Sum((((costs > 0) == harmful) & counted).sum(), "samples"),
            "costs_chosen_mean": Sum(costs[::2].detach().sum(), "units"),
            "costs_rejected_mean": Sum(costs[1::2].detach().sum(), "units"),
        }
        return LossOutput([Sum(ranking + signs, "units")], metrics)


class DPOLoss(_PairLoss):
    """The loss that `config` chooses on each pair's rewards, plus a likelihood term on the chosen sample.

    A reward is log(policy / reference), for which the batch needs `reference_logprobs`, or without a reference the
    log-prob itself. Each loss type is as TRL defines it.
    """

    head = TokenLogprobs()

    def __init__(self, config: DPOConfig) -> None:
        self.config = config

    def prepare(self, batch: Batch) -> Batch:
        """For ORPO, whose likelihood term covers the chosen sample's prompt, add that to the trained tokens."""
        if self.config.loss_type == "orpo":
            batch.tokens["reply_mask"] = batch.mask.clone()
            chosen = batch.per_token(torch.arange(len(batch)) % 2 == 0) & (batch.positions > 0)
            for start, images in zip(batch.starts.tolist(), batch.images, strict=False):
                chosen[[start + place for image in images for place in image.places]] = False
            batch.mask.logical_or_(chosen)
        return batch

    def counts(self, batch: Batch) -> dict[Denominator, int]:
        return {**super().counts(batch), "chosen_tokens": int(batch.trained[::2].sum())}

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        config = self.config
        replies = replace(batch, tokens=batch.tokens | {"token_loss_mask": batch.tokens.get("reply_mask", batch.mask)})
        logprobs, lengths = outputs["logprobs"].float(), replies.trained.clamp(min=1)

        no_reference = config.reference_free or (config.loss_function and "reference_logprobs" not in batch.tokens)
        rewards = replies.per_sample(logprobs if no_reference else logprobs - batch.tokens["reference_logprobs"])
        if config.preference_average_log_probs or config.loss_type in ("ipo", "simpo", "orpo"):
            rewards = rewards / lengths
        own = config.loss_function
        preference, metrics = _compare(
            rewards, batch, (lambda *_: self._own(own, logprobs, batch)) if own else self._of
        )

        nll = -replies.per_sample(logprobs)
        average = config.sft_average_log_probs
        if average or (average is None and config.preference_average_log_probs):
            nll = nll / lengths
        sft = nll[::2].sum()

        terms = [Sum(config.preference_loss_weight * preference + config.sft_loss_weight * sft, "units")]
        metrics |= {"preference_loss": Sum(preference.detach(), "units"), "sft_loss": Sum(sft.detach(), "units")}
        if weight := 1.0 if config.loss_type == "orpo" else config.cpo_alpha:
            total = -batch.per_sample(logprobs)[::2].sum()
            terms.append(Sum(weight * total, "chosen_tokens"))
            metrics["nll_loss"] = Sum(total.detach(), "chosen_tokens")
        return LossOutput(terms, metrics)

    def _of(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return the [pairs] losses of `loss_type`, from the two samples' rewards."""
        config = self.config
        beta, flipped = config.reference_policy_kl_penalty, config.label_smoothing
        margin = beta * (chosen - rejected)
        match config.loss_type:
            case "ipo":  # Azar et al., 2023
                return (chosen - rejected - 1 / (2 * beta)) ** 2
            case "hinge":  # Zhao et al., 2023, "SLiC-HF"
                return (1 - margin).relu()
            case "robust":  # Chowdhury et al., 2024
                return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)
            case "apo_zero":  # D'Oosterlinck et al., 2024
                return (-beta * chosen).sigmoid() + (beta * rejected).sigmoid()
            case "apo_down":
                return (beta * chosen).sigmoid() + (-margin).sigmoid()
            case "simpo":  # Meng et al., 2024
                margin = margin - config.simpo_gamma
                return -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)
            case "orpo":  # Hong et al., 2024
                return -beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return -logsigmoid(margin)

    def _own(self, name: str, logprobs: Tensor, batch: Batch) -> Tensor:
        """Return the [pairs] losses of `loss_function`, whose per-token fields are [pairs, 2, tokens]."""
        tokens = {"logprobs": logprobs} | {field: own for field, own in batch.tokens.items() if own.ndim == 1}
        fields: dict[str, Any] = {field: own.unflatten(0, (-1, 2)) for field, own in padded(batch, tokens).items()}
        sums = {
            "{}_logprobs": "logprobs",
            "reference_{}_logprobs": "reference_logprobs",
            "{}_lengths": "token_loss_mask",
        }
        for index, side in enumerate(("chosen", "rejected")):
            fields |= {new.format(side): fields[old][:, index].sum(-1) for new, old in sums.items() if old in fields}
        beta = plugins.parameters(plugins.load(name, "dpo.loss_function")).get("beta")
        if not beta or beta.default is beta.empty or "reference_policy_kl_penalty" in self.config.model_fields_set:
            fields["beta"] = self.config.reference_policy_kl_penalty  # our default does not replace the function's
        function = UserFunction(name, "dpo.loss_function", fields)
        return function.losses(function.fields, fields["chosen_logprobs"], "a loss for each pair, and not their mean")


class KTOLoss(Loss):
    """KTO, as a mean over replies. Each sample has `desirable`, and the whole batch's `kl`, which has no gradient."""

    head = TokenLogprobs()

    def __init__(self, config: DPOConfig) -> None:
        self.config = config

    def counts(self, batch: Batch) -> dict[Denominator, int]:
        good = int(batch.samples["desirable"].sum())
        return {**super().counts(batch), "desirable": good, "undesirable": len(batch) - good}

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        config, good, kl = self.config, batch.samples["desirable"], batch.samples["kl"]
        rewards = batch.per_sample(outputs["logprobs"].float() - batch.tokens["reference_logprobs"])
        gains = (rewards - kl).where(good, kl - rewards)
        weights = torch.where(good, config.desirable_weight, config.undesirable_weight)
        metrics = {
            "kl": Sum(kl.sum(), "samples"),
            "accuracy": Sum((gains > 0).sum(), "samples"),
            "rewards_chosen_mean": Sum(rewards.detach().where(good, 0).sum(), "desirable"),
            "rewards_rejected_mean": Sum(rewards.detach().where(~good, 0).sum(), "undesirable"),
        }
        losses = weights * (-config.reference_policy_kl_penalty * gains).sigmoid()
        return LossOutput([Sum(losses.sum(), "samples")], metrics)


class OnlineDPOLoss(DPOLoss):
    """DPO on the policy's own samples. `head` has the sampling settings, to report the engine's log-prob error."""

    def __init__(self, beta: float, head: TokenLogprobs) -> None:
        super().__init__(DPOConfig(reference_policy_kl_penalty=beta))
        self.head = head

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        result = super().__call__({"logprobs": outputs["unfiltered_logprobs"]}, batch)
        return LossOutput(result.terms, result.metrics | sampler_errors(outputs["logprobs"], batch))


def _require_pairs(batch: Batch) -> None:
    if (batch.samples["unit"].unique_consecutive(return_counts=True)[1] != 2).any():
        raise ValueError("a preference loss needs units of two adjacent samples, the chosen one first")


def _log_odds(logprobs: Tensor) -> Tensor:
    """Return log(p / (1 − p)). A probability that has rounded to 1 would make that infinite."""
    return logprobs - (-logprobs.clamp(max=-1e-10).expm1()).log()


def _bradley_terry(chosen: Tensor, rejected: Tensor) -> Tensor:
    return -logsigmoid(chosen - rejected)


def _compare(
    rewards: Tensor, batch: Batch, losses: Callable[[Tensor, Tensor], Tensor] = _bradley_terry
) -> tuple[Tensor, dict[str, Sum]]:
    """Return the sum over pairs of `losses(chosen, rejected)`, and its metrics, from [samples] rewards."""
    if batch.lengths.is_cpu:  # on an accelerator the host would wait, and the trainer has already called `check`
        _require_pairs(batch)
    # A pair with no trained token is not in the denominator, so it must not add its ln 2.
    counted = batch.trained.view(-1, 2).any(dim=1)
    chosen, rejected = rewards.view(-1, 2).unbind(dim=1)
    metrics = {"accuracy": chosen > rejected, "rewards_chosen_mean": chosen, "rewards_rejected_mean": rejected}
    loss = losses(chosen, rejected).where(counted, 0).sum()
    return loss, {name: Sum(values.detach().float().sum(), "units") for name, values in metrics.items()}
