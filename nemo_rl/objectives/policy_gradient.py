"""The clipped policy-gradient loss of PPO, GRPO and their relatives, with a KL term."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.objectives.function import token_losses
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs
from nemo_rl.plugins import asked_for

# Estimates of KL(p || q) from a token drawn from p, as functions of log(q / p).
KL_ESTIMATORS = {
    "k1": lambda log_ratio: -log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: log_ratio.expm1() - log_ratio,
}


class PolicyGradientLoss(Loss):
    """The policy-gradient loss, with the clipping, importance sampling and KL term that `config` chooses.

    The batch needs `advantages`, for each token or for each sample, and `generation_logprobs` for each token. A KL term
    also needs `reference_logprobs`, computed without top-k or top-p. `prev_logprobs` are the policy's log-probs before
    the first optimizer step on this rollout. With one step for each rollout they equal the current ones, and may be
    left out. `config.loss_function` replaces the clipped term, and all else stays.
    """

    def __init__(self, config: PolicyLossConfig, head: TokenLogprobs) -> None:
        self.config = config
        entropy = config.entropy_bonus > 0 or "entropy" in asked_for(config.loss_function)
        self.head: TokenLogprobs = replace(head, entropy=entropy)  # pyright: ignore[reportIncompatibleVariableOverride]
        self._kl_in_loss = config.reference_policy_kl_penalty > 0 and not config.use_kl_in_reward

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        config = self.config

        def trained(values: Tensor) -> Tensor:
            # Masking the inputs, and not just the result, keeps a stray NaN out of the gradient.
            return values.float().where(batch.mask, 0)

        token_mean = partial(Sum.over_tokens, batch=batch)

        def loss_mean(values: Tensor) -> Sum:
            if config.token_level_loss:
                return token_mean(values)
            return Sum((batch.per_sample(values) / (config.length_normalizer or _lengths(batch))).sum(), "samples")

        logprobs = trained(outputs["logprobs"])
        sampler = trained(batch.tokens["generation_logprobs"])
        previous = trained(batch.tokens.get("prev_logprobs", logprobs)).detach()
        advantages = torch.zeros_like(logprobs) if config.loss_function else trained(_advantages(batch))

        log_ratio = logprobs - previous
        if config.sequence_level_importance_ratios:  # Zheng et al., 2025, "Group Sequence Policy Optimization"
            log_ratio = _sample_mean(log_ratio, batch)
        ratio = bounded = log_ratio.exp()
        if config.loss_function:
            fields = outputs | {"prev_logprobs": previous}
            surrogate = token_losses(config.loss_function, "loss_fn.loss_function", fields, batch)
        elif config.disable_ppo_ratio:
            surrogate = -advantages * logprobs
        elif config.use_cispo:  # MiniMax, 2025, "MiniMax-M1"
            bounded = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
            surrogate = -advantages * bounded.detach() * logprobs
        else:
            bounded = self._clip(ratio, advantages)
            surrogate = -advantages * bounded
        if config.use_importance_sampling_correction:
            surrogate = surrogate * self._importance(previous - sampler, batch)
        terms = [loss_mean(surrogate)]

        kl = Sum(logprobs.new_zeros(()), "tokens")
        if config.reference_policy_kl_penalty:
            estimates = self._kl(trained(outputs["unfiltered_logprobs"]), trained(batch.tokens["reference_logprobs"]))
            if config.use_on_policy_kl_approximation:
                estimates = estimates * (logprobs.detach() - sampler).exp().nan_to_num(nan=0, posinf=0)
            kl = loss_mean(estimates)
        if self._kl_in_loss:
            terms.append(Sum(config.reference_policy_kl_penalty * kl.total, kl.per))
        if config.entropy_bonus:
            terms.append(loss_mean(-config.entropy_bonus * trained(outputs["entropy"])))

        with torch.no_grad():
            metrics = {
                "kl_penalty": Sum(kl.total.detach(), kl.per),
                "approx_entropy": token_mean(-(logprobs - sampler).exp() * logprobs),
                **sampler_errors(logprobs, batch),
                "gen_kl_error": token_mean(KL_ESTIMATORS[config.reference_policy_kl_type](previous - sampler)),
                "probs_ratio": token_mean(ratio),
            }
            if not config.loss_function:
                metrics["clipped_share"] = token_mean((bounded != ratio) & (advantages != 0))
            metrics |= {"entropy": token_mean(outputs["entropy"])} if self.head.entropy else {}
        return LossOutput(terms, metrics)

    def reward_penalty(self, batch: Batch) -> Tensor:
        """Return the [tokens] KL penalty of `use_kl_in_reward`. It needs `prev_unfiltered_logprobs` in the batch."""
        weight = self.config.reference_policy_kl_penalty * self.config.use_kl_in_reward
        if not weight:
            return torch.zeros(len(batch.mask))
        return weight * self._kl(batch.tokens["prev_unfiltered_logprobs"], batch.tokens["reference_logprobs"])

    def needs_gradient(self, batch: Batch) -> Tensor:
        if self.config.loss_function:  # it may learn from a sample whose advantage is 0
            return super().needs_gradient(batch)
        if "advantages" in batch.tokens:
            moved = batch.per_sample((batch.tokens["advantages"] != 0).long()) > 0
        else:
            moved = (batch.samples["advantages"] != 0) & (batch.trained > 0)
        return moved | self._kl_in_loss | (self.config.entropy_bonus > 0)

    def _importance(self, log_weights: Tensor, batch: Batch) -> Tensor:
        """Return [tokens] weights: the trainer's probability over the sampler's, truncated (Yao et al., 2025)."""
        config, kind = self.config, self.config.truncated_importance_sampling_type
        whole = config.sequence_level_importance_ratios
        weights = (batch.per_token(batch.per_sample(log_weights)) if whole else log_weights).exp()
        if high := config.truncated_importance_sampling_ratio:
            low = config.truncated_importance_sampling_ratio_min or 0.0
            judged = _sample_mean(log_weights, batch).exp() if kind == "seq-mask-tis" else weights
            within = (low <= judged) & (judged <= high)
            weights = weights.clamp(low, high) if kind in ("tis", None) else weights.where(within, 0)
        return weights.nan_to_num(nan=0, posinf=0)

    def _clip(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Apply PPO's clipping, which stops the ratio once it has moved far enough in the advantage's direction."""
        config = self.config
        return torch.where(
            advantages >= 0,
            ratio.clamp(max=1 + config.ratio_clip_max),
            ratio.clamp(min=1 - config.ratio_clip_min, max=config.ratio_clip_c),
        )

    def _kl(self, logprobs: Tensor, reference: Tensor) -> Tensor:
        """Return [tokens] estimates of KL(policy || reference). A clamped token gives no gradient."""
        config = self.config
        # The weight is 1. Its gradient is the part that comes from the tokens being drawn from the policy itself;
        # without it, k3 would descend KL(reference || policy) and k1 nothing at all.
        weight = (logprobs - logprobs.detach()).exp()
        log_ratio = reference - logprobs
        if bound := config.kl_input_clamp_value:
            weight = weight.where(log_ratio.abs() <= bound, 1)
            log_ratio = log_ratio.clamp(-bound, bound)
        kl = weight * KL_ESTIMATORS[config.reference_policy_kl_type](log_ratio)
        return kl.clamp(-bound, bound) if (bound := config.kl_output_clamp_value) else kl


def sampler_errors(logprobs: Tensor, batch: Batch) -> dict[str, Sum]:
    """Measure the gap between the engine's log-probs and the policy's: `prev_logprobs`, or else `logprobs`."""
    previous = batch.tokens.get("prev_logprobs", logprobs).detach().float()
    gap = (previous - batch.tokens["generation_logprobs"]).abs()
    return {"token_mult_prob_error": Sum.over_tokens(gap.exp(), batch), "logprob_drift": Sum.over_tokens(gap, batch)}


def _advantages(batch: Batch) -> Tensor:
    return batch.tokens["advantages"] if "advantages" in batch.tokens else batch.per_token(batch.samples["advantages"])


def _lengths(batch: Batch) -> Tensor:
    return batch.trained.clamp(min=1)


def _sample_mean(values: Tensor, batch: Batch) -> Tensor:
    """Replace each of the [tokens] values by the mean over its sample's trained tokens."""
    return batch.per_token(batch.per_sample(values) / _lengths(batch))
