"""The clipped policy-gradient loss of PPO, GRPO and DAPO, with a KL term."""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs

# Estimates of KL(p || q) from a token drawn from p, as functions of log(q / p).
KL_ESTIMATORS = {
    "k1": lambda log_ratio: -log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: log_ratio.expm1() - log_ratio,
}


class PolicyGradientLoss(Loss):
    """Reads `advantages` for each sample and `generation_logprobs` for each token.

    With a KL term it also reads `reference_logprobs`, which are unfiltered. `prev_logprobs` are the policy's from
    before the rollout's first optimizer step. With one step for each rollout they equal the current ones, and may
    be left out.
    """

    def __init__(self, config: PolicyLossConfig, head: TokenLogprobs) -> None:
        self.config = config
        self.head = head

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        config = self.config

        def trained(values: Tensor) -> Tensor:
            # Masking the inputs, and not just the result, keeps a stray NaN out of the gradient.
            return values.float().where(batch.mask, 0)

        def token_mean(values: Tensor) -> Sum:
            return Sum(trained(values).sum(), "tokens")

        def loss_mean(values: Tensor) -> Sum:
            if config.token_level_loss:
                return token_mean(values)
            return Sum((batch.per_sample(values) / batch.per_sample(batch.mask.long()).clamp(min=1)).sum(), "samples")

        logprobs = trained(outputs["logprobs"])
        sampler = trained(batch.tokens["generation_logprobs"])
        previous = trained(batch.tokens.get("prev_logprobs", logprobs)).detach()
        advantages = trained(batch.per_token(batch.samples["advantages"]))

        ratio = (logprobs - previous).exp()
        bounded = self._clip(ratio, advantages)
        surrogate = -advantages * bounded
        if config.use_importance_sampling_correction:
            surrogate = surrogate * (previous - sampler).exp().nan_to_num(nan=0, posinf=0)
        terms = [loss_mean(surrogate)]

        kl = Sum(logprobs.new_zeros(()), "tokens")
        if config.reference_policy_kl_penalty:
            kl = loss_mean(
                self._kl(trained(outputs["unfiltered_logprobs"]), trained(batch.tokens["reference_logprobs"]))
            )
            terms.append(Sum(config.reference_policy_kl_penalty * kl.total, kl.per))

        with torch.no_grad():
            metrics = {
                "kl_penalty": Sum(kl.total.detach(), kl.per),
                "approx_entropy": token_mean(-(logprobs - sampler).exp() * logprobs),
                "token_mult_prob_error": token_mean((previous - sampler).abs().exp()),
                "logprob_drift": token_mean((previous - sampler).abs()),
                "gen_kl_error": token_mean(KL_ESTIMATORS[config.reference_policy_kl_type](previous - sampler)),
                "probs_ratio": token_mean(ratio),
                "clipped_share": token_mean((bounded != ratio) & (advantages != 0)),
            }
        return LossOutput(terms, metrics)

    def needs_gradient(self, batch: Batch) -> Tensor:
        return (batch.samples["advantages"] != 0) | (self.config.reference_policy_kl_penalty > 0)

    def _clip(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """PPO's pessimistic bound: the ratio stops once it has moved far enough the way the advantage points."""
        config = self.config
        return torch.where(
            advantages >= 0,
            ratio.clamp(max=1 + config.ratio_clip_max),
            ratio.clamp(min=1 - config.ratio_clip_min, max=config.ratio_clip_c),
        )

    def _kl(self, logprobs: Tensor, reference: Tensor) -> Tensor:
        """[tokens] estimates of KL(policy || reference). A token that a clamp has caught gives no gradient."""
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
