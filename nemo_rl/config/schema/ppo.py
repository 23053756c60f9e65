"""The `ppo` and `value_loss_fn` sections."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.grpo import AsyncConfig, RolloutConfig


class GAEConfig(Section):
    name: Literal["gae"] = "gae"
    """Generalised advantage estimation."""
    gae_gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each token."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """1 trusts the rewards alone, and 0 the next token's value alone."""
    gae_lambda_policy: float | None = Field(default=None, ge=0, le=1)
    """Replaces `gae_lambda` in the advantages."""
    gae_lambda_value: float | None = Field(default=None, ge=0, le=1)
    """Replaces `gae_lambda` in the value model's targets."""
    length_adaptive_alpha: NonNegativeFloat = 0.0
    """Above 0, the advantages' λ is 1 − 1 / (this × the sample's trained tokens)."""
    normalize_advantages: bool = True
    """Give the rollout's advantages a mean of 0 and a standard deviation of 1."""


class AsyncPPOConfig(AsyncConfig):
    KEY = "ppo.async_ppo"

    warmup_generation_lead_steps: PositiveInt | None = None
    """How many steps generation may run ahead while only the value model trains. By default, as many as later."""


class PPOConfig(RolloutConfig):
    num_generations_per_prompt: PositiveInt = 1
    """Samples for each prompt."""
    ppo_epochs: PositiveInt = 1
    """Passes of both models over each rollout."""
    policy_training_start_step: NonNegativeInt = 0
    """The number of steps in which the value model trains alone. The policy's LR schedule starts after them."""
    adv_estimator: GAEConfig = GAEConfig()
    async_ppo: AsyncPPOConfig = AsyncPPOConfig()


class ValueLossConfig(Section):
    cliprange: PositiveFloat | None = 0.5
    """A value gains nothing by moving further than this from the one that the advantages used."""
    scale: PositiveFloat = 1.0
    """The weight of half the squared error."""
