"""Losses on preference pairs. A pair is a unit of two adjacent samples, the chosen one first."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl.batch import Batch
from nemo_rl.config.schema.supervised import DPOConfig
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs, Values
from nemo_rl.objectives.policy_gradient import sampler_errors


class _PairLoss(Loss):
    def check(self, batch: Batch) -> None:
        _require_pairs(batch)


class BradleyTerryLoss(_PairLoss):
    """The Bradley–Terry loss of a reward model. A sample's reward is the value at its last, and only trained, token."""

    head = Values()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        loss, metrics = _compare(batch.per_sample(outputs["values"].float()), batch, beta=1.0)
        return LossOutput([Sum(loss, "units")], metrics)


class CostLoss(_PairLoss):
    """The loss of Safe-RLHF's cost model (Dai et al., 2023), whose score is above 0 for a harmful reply.

    The chosen sample is the safer one, so the Bradley–Terry term gives the rejected one the higher cost. A logistic
    term on each sample's `harmful` label puts the boundary at 0.
    """

    head = Values()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        costs, harmful = batch.per_sample(outputs["values"].float()), batch.samples["harmful"].bool()
        ranking, compared = _compare(-costs, batch, beta=1.0)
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
    """DPO: the Bradley–Terry loss on log(policy / reference), plus a likelihood term on the chosen sample.

    The batch needs `reference_logprobs` for each token.
    """

    head = TokenLogprobs()

    def __init__(self, config: DPOConfig) -> None:
        self.config = config

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        config = self.config
        logprobs = outputs["logprobs"].float()
        lengths = batch.trained.clamp(min=1)

        rewards = batch.per_sample(logprobs - batch.tokens["reference_logprobs"])
        if config.preference_average_log_probs:
            rewards = rewards / lengths
        preference, metrics = _compare(rewards, batch, beta=config.reference_policy_kl_penalty)

        nll = -batch.per_sample(logprobs)
        average = config.sft_average_log_probs
        if average or (average is None and config.preference_average_log_probs):
            nll = nll / lengths
        sft = nll[::2].sum()

        loss = config.preference_loss_weight * preference + config.sft_loss_weight * sft
        metrics |= {"preference_loss": Sum(preference.detach(), "units"), "sft_loss": Sum(sft.detach(), "units")}
        return LossOutput([Sum(loss, "units")], metrics)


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


def _compare(rewards: Tensor, batch: Batch, beta: float) -> tuple[Tensor, dict[str, Sum]]:
    """Return the sum over pairs of -log sigmoid(beta * margin), and its metrics, from [samples] rewards."""
    if batch.lengths.is_cpu:  # on an accelerator the host would wait, and the trainer has already called `check`
        _require_pairs(batch)
    # A pair with no trained token is not in the denominator, so it must not add its ln 2.
    counted = batch.trained.view(-1, 2).any(dim=1)
    chosen, rejected = rewards.view(-1, 2).unbind(dim=1)
    metrics = {"accuracy": chosen > rejected, "rewards_chosen_mean": chosen, "rewards_rejected_mean": rejected}
    loss = -logsigmoid(beta * (chosen - rejected)).where(counted, 0).sum()
    return loss, {name: Sum(values.detach().float().sum(), "units") for name, values in metrics.items()}
