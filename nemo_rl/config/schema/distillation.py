"""The sections of on-policy and cross-tokenizer distillation: `distillation`, `loss_fn` and the teachers."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.grpo import LoopConfig, SamplingConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError


class DistillationConfig(SamplingConfig):
    num_generations_per_prompt: PositiveInt = 1
    """Samples for each prompt."""
    topk_logits_k: int = Field(default=64, ge=2)
    """How many of the teacher's likeliest tokens the two models are compared on, at each position."""


class OffPolicyConfig(LoopConfig):
    """The `distillation` section of cross-tokenizer distillation, which trains on fixed text."""

    num_prompts_per_step: PositiveInt = 32
    """Texts or conversations in a step."""
    max_val_samples: PositiveInt | None = 256
    """The most validation examples; null takes all."""


class DistillationLossConfig(Section):
    kl_type: Literal["forward", "reverse", "mixed"] = "mixed"
    """`forward` is KL(teacher ‖ student), `reverse` is KL(student ‖ teacher), and `mixed` a weighted mean of them."""
    mixed_kl_weight: float = Field(default=0.5, ge=0, le=1)
    """The forward KL's share of the mixed one."""
    zero_outside_topk: bool = False
    """Take the teacher to give other tokens nothing, and penalise the student's mass there. If false, it is ignored."""


class CrossTokenizerLossConfig(Section):
    temperature: PositiveFloat = 1.0
    """Divides both models' logits in the distillation term, which is then multiplied by its square."""
    vocab_topk: int = Field(default=64, ge=2)
    """How many of a teacher's likeliest tokens the two models are compared on, at each position."""
    reverse_kl: bool = False
    """Use KL(student ‖ teacher) in place of KL(teacher ‖ student)."""
    exact_token_match_only: bool = False
    """Compare only where the two models' next tokens cover the same text, not wherever they begin together."""
    kl_loss_weight: NonNegativeFloat = 1.0
    """The weight of the distillation term."""
    ce_loss_scale: NonNegativeFloat = 0.1
    """The weight of the student's negative log-likelihood of the text."""
    dynamic_loss_scaling: bool = False
    """In training, replace those weights: scale the distillation term to the likelihood term's size in each step."""
    normalize_teacher_by_vocab: bool = False
    """Multiply a teacher's weight by the log of its vocabulary's size, over that of the smallest teacher's."""


class OPDConfig(Section):
    """The teachers of GRPO's `opd` estimator. They run on the policy's workers, in its layout."""

    enabled: bool = False
    """Load the teachers. It goes with `grpo.adv_estimator.name: opd`."""
    teacher_model_by_agent_name: dict[str, str] = Field(default_factory=dict)
    """Each teacher's Hub name or folder, by a row's `agent_ref.name` or, if it has none, by its environment's name."""
    default_teacher_alias: str | None = None
    """The key of the teacher for any other row. With a single teacher, it is that one by default."""
    strict_agent_name_match: bool = False
    """Refuse a row that has no teacher of its own."""

    def teacher_of(self, env_name: str, row: Mapping[str, Any]) -> str:
        """Return the `model_name` of a row's teacher."""
        models, agent = self.teacher_model_by_agent_name, row.get("agent_ref")
        name = str((agent.get("name") if isinstance(agent, Mapping) else agent) or env_name)
        default = self.default_teacher_alias or (next(iter(models)) if len(models) == 1 else None)
        if name in models:
            return models[name]
        if default in models and not self.strict_agent_name_match:
            return models[default]
        fix = "strict_agent_name_match=false" if self.strict_agent_name_match else "default_teacher_alias"
        raise UserError(
            f"on_policy_distillation.teacher_model_by_agent_name has no teacher for `{name}`; "
            f"add one, or set on_policy_distillation.{fix}"
        )


class TeacherConfig(PolicyConfig):
    """A teacher has the keys of `policy`, and inherits their values but for `tokenizer` and `hf_config_overrides`."""

    def beside(self, policy: PolicyConfig) -> PolicyConfig:
        """Return the teacher's full config, with the keys that it leaves out filled in from `policy`."""
        names = (self.model_fields_set | {"tokenizer", "hf_config_overrides"}) & PolicyConfig.model_fields.keys()
        teacher = policy.model_copy(update={name: getattr(self, name) for name in names}).model_copy(deep=True)
        teacher.dtensor_cfg.lora_cfg.enabled = teacher.megatron_cfg.peft.enabled = False  # a new adapter adds nothing
        teacher.megatron_cfg.mtp_num_layers = 0
        if teacher.model_name != policy.model_name:  # trust in one repository says nothing of another
            teacher.trust_remote_code = self.trust_remote_code
        teacher.router_replay.enabled = False
        return teacher


class WeightedTeacherConfig(TeacherConfig):
    """One item of `teachers` in cross-tokenizer distillation."""

    weight: PositiveFloat = 1.0
    """Multiplies this teacher's term of the loss."""
    projection_matrix_path: str | None = None
    """A file from `tools/build_projection.py`. By default, the projection is built when the run starts."""
