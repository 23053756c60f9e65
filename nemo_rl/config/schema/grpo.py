"""The `grpo` and `loss_fn` sections, and the base classes that the other algorithms' sections share with them."""

from typing import ClassVar, Literal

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
    KEY: ClassVar[str] = "grpo.async_grpo"

    enabled: bool = False
    """Generate and score later steps' rollouts while the trainer works. Generation needs workers of its own."""
    max_trajectory_age_steps: NonNegativeInt = 1
    """The most steps by which a sample's weights lag behind those that it is trained with. 0 is synchronous."""
    in_flight_weight_updates: bool = False
    """Refit without waiting for the samples under way, which go on with the new weights."""
    recompute_kv_cache_after_weight_updates: bool = False
    """After such a refit, read those samples again with the new weights."""


class PartialRolloutConfig(Section):
    enabled: bool = False
    """Do not wait for a step's longest samples, but carry their groups into later steps. It needs
    `loss_fn.use_importance_sampling_correction`."""
    token_budget: PositiveInt | None = None
    """The most tokens that a sample draws before it may be carried. By default, a quarter of the longest completion."""


class RewardScalingConfig(Section):
    enabled: bool = False
    """Clamp rewards to the source range, and map that onto the target range."""
    source_min: float = 0.0
    """The reward that becomes `target_min`."""
    source_max: float = 1.0
    """The reward that becomes `target_max`."""
    target_min: float = 0.0
    """The lowest scaled reward."""
    target_max: float = 1.0
    """The highest scaled reward."""


class RewardShapingConfig(Section):
    enabled: bool = False
    """Penalise long completions, as DAPO does."""
    max_response_length: PositiveInt | None = None
    """The length that costs the whole penalty."""
    overlong_buffer_length: PositiveInt = 128
    """The penalty grows from nothing over this many tokens before that length."""
    overlong_buffer_penalty: NonNegativeFloat = 1.0
    """The whole penalty."""
    stop_properly_penalty_coef: float | None = Field(default=None, ge=0, le=1)
    """In place of that penalty, multiply the reward of a sample that was cut off by this. For rewards of 0 or more."""


class SamplingConfig(LoopConfig):
    """The keys of every algorithm that generates samples, including on-policy distillation."""

    num_prompts_per_step: PositiveInt = 32
    """Prompts in a rollout."""
    num_generations_per_prompt: PositiveInt = 16
    """Samples in each prompt's group."""
    max_val_samples: PositiveInt | None = 256
    """The most validation prompts; null takes all."""
    val_num_generations_per_prompt: PositiveInt = 1
    """Samples for each validation prompt."""
    max_rollout_turns: PositiveInt = 1
    """The most replies in an episode. Above 1, a `class_path` environment's observations continue the conversation."""


class RolloutConfig(SamplingConfig):
    """The keys of the algorithms that learn from their samples' rewards: GRPO, its relatives and PPO."""

    use_dynamic_sampling: bool = False
    """Leave out groups whose rewards are all equal before shaping, and sample more prompts in their place."""
    dynamic_sampling_max_gen_batches: PositiveInt = 10
    """The most rounds of that in a step, which then trains on the groups that it has."""
    batch_multiplier: float = Field(default=1, ge=1)
    """With dynamic sampling, each round samples this many times `num_prompts_per_step` prompts."""
    overlong_filtering: bool = False
    """Do not train on samples that were cut off. Their rewards still enter the baseline."""
    seq_logprob_error_threshold: float | None = Field(default=None, gt=1)
    """Do not train on a sample whose mean `exp|trainer's log-prob − sampler's|` is above this."""
    advantage_clip_low: float | None = Field(default=None, le=0)
    """The lowest advantage."""
    advantage_clip_high: NonNegativeFloat | None = None
    """The highest advantage."""
    ppo_epochs: PositiveInt = 1
    """Passes of training over each rollout. The ratio's old log-probs are those from before the first."""
    partial_rollout: PartialRolloutConfig = PartialRolloutConfig()
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    reward_shaping: RewardShapingConfig = RewardShapingConfig()


class EstimatorConfig(Section):
    name: Literal["grpo", "reinforce_plus_plus", "remax", "online_dpo", "safe_rlhf", "gdpo", "opd"] = "grpo"
    """How rewards become an update."""
    function: str | None = None
    """`fn(rewards, group, ...) -> advantages` in place of GRPO's estimator, by dotted path or `file.py:name`."""
    reward_weights: list[float] | None = None
    """In GDPO, a weight for each part of the reward, in the alphabetical order of their names. By default, the
    parts' own."""
    minus_baseline: bool = True
    """In REINFORCE++, first subtract the group's mean reward."""


class SafeRLHFConfig(Section):
    cost_env_name: str = "cost"
    """The environment whose score is a sample's cost, such as a cost model."""
    cost_limit: float = 0.0
    """The highest mean cost that is allowed."""
    lambda_init: PositiveFloat = 1.0
    """The Lagrange multiplier's first value."""
    lambda_lr: NonNegativeFloat = 0.1
    """The learning rate of its logarithm."""
    lambda_max: PositiveFloat = 5.0
    """Its highest value."""


class GRPOConfig(RolloutConfig):
    use_leave_one_out_baseline: bool = True
    """Leave a sample out of its own baseline and standard deviation. For `grpo`, `gdpo` and `safe_rlhf`."""
    normalize_rewards: bool = True
    """Divide advantages by the group's standard deviation. For `grpo`, `gdpo` and `safe_rlhf`."""
    adv_estimator: EstimatorConfig = EstimatorConfig()
    safe_rlhf: SafeRLHFConfig = SafeRLHFConfig()
    async_grpo: AsyncConfig = AsyncConfig()


class PolicyLossConfig(Section):
    loss_function: str | None = None
    """`fn(logprobs, advantages, ...) -> each token's loss` in place of the clipped one, by dotted path or
    `file.py:name`."""
    reference_policy_kl_penalty: NonNegativeFloat = 0.01
    """The weight of the KL term. At 0 no reference model is built. With a `loss_function` it is 0 by default."""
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
    truncated_importance_sampling_ratio: PositiveFloat | None = None
    """The upper bound on that weight."""
    truncated_importance_sampling_ratio_min: NonNegativeFloat | None = None
    """Its lower bound."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = "tis"
    """Outside the bounds `tis` clamps, `icepop` drops the token, and `seq-mask-tis` a sample, by its geometric mean."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio for a sample, the geometric mean of its tokens'. It needs `token_level_loss: false`."""
    use_cispo: bool = False
    """CISPO: clip the ratio as a weight without a gradient, so that no token's gradient is cut off."""
    disable_ppo_ratio: bool = False
    """REINFORCE: the loss is −advantage × log-prob, with no ratio."""
    force_on_policy_ratio: bool = False
    """Refuse a recipe with more than one optimizer step for each rollout, so that the ratio is exactly 1."""
    length_normalizer: PositiveFloat | None = None
    """Dr. GRPO: divide a sample's sum by this in place of its length. It needs `token_level_loss: false`."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The weight of a bonus for the entropy of each token's whole distribution."""
    use_on_policy_kl_approximation: bool = False
    """Weight the KL estimate by the policy's probability over the sampler's."""
    use_kl_in_reward: bool = False
    """In PPO and REINFORCE++, take the KL term out of the loss and off each token's reward."""

    def model_post_init(self, _: object) -> None:
        if self.loss_function and "reference_policy_kl_penalty" not in self.model_fields_set:
            self.reference_policy_kl_penalty = 0.0
