"""`grpo` and `loss_fn`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_rl.config.schema.base import Section


class LoopConfig(Section):
    """The keys that every algorithm's section has."""

    max_num_steps: int = Field(default=1_000_000, ge=-1)
    """Stop after this many steps; -1 sets no limit."""
    max_num_epochs: int = 1
    """Stop after this many passes over the data; -1 sets no limit."""
    val_period: int = 10
    """Validate every this many steps; 0 or -1 never does."""
    val_at_start: bool = False
    """Validate before the first step, as step 0."""
    val_at_end: bool = False
    """Validate after the last step."""
    seed: NonNegativeInt = 42
    """Seeds the data order and the sampler."""

    @field_validator("max_num_epochs")
    @classmethod
    def _trains(cls, epochs: int) -> int:
        if epochs == 0 or epochs < -1:
            raise ValueError("use 1 or more, or -1 for no limit")
        return epochs


class AsyncConfig(Section):
    enabled: bool = False
    """Generate and score later steps' rollouts while the trainer works. Generation needs workers of its own."""
    max_trajectory_age_steps: NonNegativeInt = 1
    """The most steps by which a sample's weights lag behind those that it is trained with. 0 is synchronous."""
    in_flight_weight_updates: bool = False
    """Refit without waiting for the samples under way, which go on with the new weights."""
    recompute_kv_cache_after_weight_updates: bool = False
    """After such a refit, read those samples again with the new weights."""


class GRPOConfig(LoopConfig):
    num_prompts_per_step: PositiveInt = 32
    """Prompts in a rollout."""
    num_generations_per_prompt: PositiveInt = 16
    """Samples in each prompt's group."""
    use_leave_one_out_baseline: bool = True
    """Leave a sample out of its own baseline and standard deviation."""
    normalize_rewards: bool = True
    """Divide advantages by the group's standard deviation."""
    max_val_samples: PositiveInt | None = 256
    """The most validation prompts; null takes all."""
    val_num_generations_per_prompt: PositiveInt = 1
    """Samples for each validation prompt."""
    max_rollout_turns: PositiveInt = 1
    """The most replies in an episode. Above 1, a `class_path` environment's observations continue the conversation."""
    async_grpo: AsyncConfig = AsyncConfig()


class PolicyLossConfig(Section):
    reference_policy_kl_penalty: NonNegativeFloat = 0.01
    """The weight of the KL term. At 0 no reference model is built."""
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """The KL estimator."""
    kl_input_clamp_value: PositiveFloat | None = 20.0
    """Bounds the log-ratio that enters the KL estimator."""
    kl_output_clamp_value: PositiveFloat | None = 10.0
    """Bounds each token's KL estimate."""
    ratio_clip_min: float = Field(default=0.2, ge=0, le=1)
    """The ratio is clipped below at 1 minus this."""
    ratio_clip_max: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 plus this."""
    ratio_clip_c: float | None = Field(default=None, gt=1)
    """Dual clipping: bounds the ratio where the advantage is negative."""
    token_level_loss: bool = True
    """Average over all tokens. If false, average within each sample and then over samples."""
    use_importance_sampling_correction: bool = False
    """Weight each token by the trainer's probability over the sampler's."""
