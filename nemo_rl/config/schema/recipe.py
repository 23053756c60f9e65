"""The top-level schema of each training command, with the quantities that a run derives from it."""

from functools import cached_property, reduce
from typing import ClassVar, Literal

from pydantic import Field

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.distillation import (
    CrossTokenizerLossConfig,
    DistillationConfig,
    DistillationLossConfig,
    OffPolicyConfig,
    OPDConfig,
    TeacherConfig,
    WeightedTeacherConfig,
)
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.grpo import (
    AsyncConfig,
    GRPOConfig,
    LoopConfig,
    PolicyLossConfig,
    RolloutConfig,
    SamplingConfig,
)
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.ppo import PPOConfig, ValueLossConfig
from nemo_rl.config.schema.supervised import DPOConfig, RMConfig, SFTConfig
from nemo_rl.plugins import asked_for

SUPERVISED_BATCH_SIZE = 32


class Recipe(Section):
    """The sections that every algorithm has."""

    algorithm: ClassVar[str]
    example_kind: ClassVar[Literal["prompt", "conversation", "pair"]]
    scalar_head: ClassVar[bool] = False
    inherited: ClassVar[tuple[str, ...]] = ()
    """Keys that NeMo-RL's recipes for this command inherit from another command's base. They are ignored."""

    policy: PolicyConfig
    data: DataConfig = DataConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def loop(self) -> LoopConfig:
        """The algorithm's own section, such as `grpo`, which holds the number of steps and the seed."""
        return getattr(self, self.section)

    @property
    def method(self) -> str:
        """The name of the module in `nemo_rl.algorithms` that trains this recipe."""
        return self.algorithm

    @property
    def section(self) -> str:
        """The name of the algorithm's own section in the recipe."""
        return self.algorithm

    @property
    def teacher_models(self) -> dict[str, PolicyConfig]:
        """The full config of each teacher, by its key in the recipe."""
        return {}

    @property
    def examples_per_step(self) -> int:
        """The number of prompts, conversations or pairs that the data loader draws at a time."""
        return self.policy.train_global_batch_size or SUPERVISED_BATCH_SIZE

    @property
    def functions(self) -> dict[str, str]:
        """The user's own loss and advantage functions, by their keys."""
        keys = ("sft.loss_function", "dpo.loss_function", "loss_fn.loss_function", "grpo.adv_estimator.function")
        found = {key: reduce(lambda node, name: getattr(node, name, None), key.split("."), self) for key in keys}
        return {key: name for key, name in found.items() if isinstance(name, str) and name}

    @cached_property
    def _parameters(self) -> dict[str, set[str]]:
        return {key: asked_for(name) for key, name in self.functions.items()}

    def asked_for(self, key: str) -> set[str]:
        """Return the names of the parameters of the function that `key` holds, if any. It imports that function."""
        return self._parameters.get(key, set())

    @property
    def uses_reference(self) -> bool:
        return any("reference_logprobs" in self.asked_for(key) for key in self.functions)

    @property
    def steps_ahead(self) -> int:
        """The number of steps by which generation runs ahead of training in an asynchronous run."""
        return 0

    def steps_ahead_at(self, step: int) -> int:
        """Return the number of later steps whose rollouts are started by this step."""
        return self.steps_ahead

    def policy_steps(self, steps: int) -> int:
        """Return in how many of the run's first `steps` steps the policy is trained."""
        return steps


class RolloutRecipe(Recipe):
    """The sections of the algorithms that sample."""

    example_kind = "prompt"

    env: dict[str, EnvConfig] = Field(default_factory=dict)

    @property
    def loop(self) -> SamplingConfig:
        return getattr(self, self.section)

    @property
    def asynchrony(self) -> AsyncConfig:
        return AsyncConfig()

    @property
    def needs_rewards(self) -> bool:
        """Whether the update depends on the samples' scores. If not, prompts need no answers."""
        return False

    @property
    def other_environments(self) -> set[str]:
        """The environments that the algorithm uses besides the datasets' own, such as a cost model."""
        return set()

    @property
    def examples_per_step(self) -> int:
        return self.loop.num_prompts_per_step

    @property
    def steps_ahead(self) -> int:
        return self.asynchrony.max_trajectory_age_steps if self.asynchrony.enabled else 0

    @property
    def longest_completion(self) -> int:
        length = self.policy.max_total_sequence_length
        return min(length, self.policy.generation.max_new_tokens or length)

    @property
    def token_budget(self) -> int:
        """With partial rollouts, the most tokens that a sample draws in one round. Otherwise 0."""
        if not (isinstance(cfg := self.loop, RolloutConfig) and cfg.partial_rollout.enabled):
            return 0
        return cfg.partial_rollout.token_budget or -(-self.longest_completion // 4)

    @property
    def samples_per_step(self) -> int:
        return self.loop.num_prompts_per_step * self.loop.num_generations_per_prompt

    @property
    def updates_per_step(self) -> int:
        """The number of optimizer steps that are taken on one rollout."""
        return self.samples_per_step // (self.policy.train_global_batch_size or self.samples_per_step)


class RewardRecipe(RolloutRecipe):
    """The sections of the algorithms that learn from their samples' rewards."""

    loss_fn: PolicyLossConfig = PolicyLossConfig()

    @property
    def loop(self) -> RolloutConfig:
        return getattr(self, self.section)

    @property
    def examples_per_step(self) -> int:
        cfg = self.loop
        return int(cfg.num_prompts_per_step * (cfg.batch_multiplier if cfg.use_dynamic_sampling else 1))

    @property
    def uses_reference(self) -> bool:
        return self.loss_fn.reference_policy_kl_penalty > 0 or super().uses_reference

    @property
    def needs_rewards(self) -> bool:
        return self.method != "opd"

    @property
    def updates_per_step(self) -> int:
        return super().updates_per_step * self.loop.ppo_epochs

    @property
    def needs_prev_logprobs(self) -> bool:
        """Whether the policy's log-probs from before a step's updates take a pass of their own."""
        noisy = self.policy.dropout > 0 and not self.loss_fn.force_on_policy_ratio
        others = self.loss_fn.use_kl_in_reward or self.loop.seq_logprob_error_threshold
        asked = self.asked_for("grpo.adv_estimator.function") & {"logprobs", "prev_logprobs"}
        return bool(self.updates_per_step > 1 or noisy or others or asked or self.method == "opd")


class GRPORecipe(RewardRecipe):
    algorithm = "grpo"

    grpo: GRPOConfig = GRPOConfig()
    on_policy_distillation: OPDConfig = OPDConfig()

    @property
    def method(self) -> str:
        return self.grpo.adv_estimator.name

    @property
    def asynchrony(self) -> AsyncConfig:
        return self.grpo.async_grpo

    @property
    def other_environments(self) -> set[str]:
        return {self.grpo.safe_rlhf.cost_env_name} if self.method == "safe_rlhf" else set()

    @property
    def reward_part_weights(self) -> dict[tuple[str, str], float]:
        """The weight of each of `reward_functions`, by its environment's name and its own."""
        return {(name, part.name): part.weight for name, env in self.env.items() for part in env.reward_functions or ()}

    @property
    def teacher_models(self) -> dict[str, PolicyConfig]:
        cfg, keys = self.on_policy_distillation, {}
        for alias, model in cfg.teacher_model_by_agent_name.items() if cfg.enabled else ():
            keys.setdefault(model, f"on_policy_distillation.teacher_model_by_agent_name.{alias}")  # loaded once
        return {
            key: TeacherConfig.model_validate({"model_name": model}).beside(self.policy).under("policy", model_name=key)
            for model, key in keys.items()
        }


class LoopRecipe(GRPORecipe):
    """The recipe of `nemo_rl.start`, whose loop is the user's own."""


class ValueHeadConfig(Section):
    enabled: bool | None = None
    """Has no effect: a value model always has a scalar head, which is made anew if its files lack one."""
    reward_model_type: Literal["regression"] = "regression"
    """The value model's loss."""


class ValueConfig(PolicyConfig):
    """The value model has the keys of `policy`, and inherits the values of those that it leaves out."""

    model_name: str | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """A Hub name or a folder, with the policy's tokenizer."""
    reward_model_cfg: ValueHeadConfig = ValueHeadConfig()  # pyright: ignore[reportIncompatibleVariableOverride]


class PPORecipe(RewardRecipe):
    algorithm = "ppo"

    ppo: PPOConfig = PPOConfig()
    value: ValueConfig = ValueConfig.model_validate({})
    value_loss_fn: ValueLossConfig = ValueLossConfig()

    def model_post_init(self, _: object) -> None:
        if self.ppo.ppo_epochs > 1:  # the epochs go to the trainers as one batch
            self.policy.train_global_batch_size = self.policy.train_global_batch_size or self.samples_per_step

    @property
    def asynchrony(self) -> AsyncConfig:
        return self.ppo.async_ppo

    def steps_ahead_at(self, step: int) -> int:
        """In the warm-up, go as far ahead as the recipe allows, up to the last step that may use the first weights."""
        last = self.ppo.policy_training_start_step + 1 + self.steps_ahead
        lead = self.ppo.async_ppo.warmup_generation_lead_steps if self.steps_ahead else None
        return max(self.steps_ahead, min(lead or 0, last - step))

    def policy_steps(self, steps: int) -> int:
        return max(0, steps - self.ppo.policy_training_start_step)

    @property
    def value_model(self) -> PolicyConfig:
        """The value model's full config, with the keys that `value` leaves out filled in from `policy`."""
        own = {name: getattr(self.value, name) for name in self.value.model_fields_set - {"reward_model_cfg"}}
        if self.value.model_name not in (None, self.policy.model_name):  # another repository needs its own trust
            own["trust_remote_code"] = self.value.trust_remote_code
        if own.get("megatron_cfg") is None:  # a value model predicts no tokens
            own["megatron_cfg"] = self.policy.megatron_cfg.model_copy(update={"mtp_num_layers": 0})
        return self.policy.model_copy(
            update={name: v for name, v in own.items() if v is not None or name in ("scheduler", "max_grad_norm")}
        ).under("value")


class SFTRecipe(Recipe):
    algorithm = "sft"
    example_kind = "conversation"

    sft: SFTConfig = SFTConfig()


class DPORecipe(Recipe):
    algorithm = "dpo"

    dpo: DPOConfig = DPOConfig()

    @property
    def method(self) -> str:
        return "kto" if self.dpo.unpaired else "dpo"

    @property
    def example_kind(self) -> Literal["pair", "labelled completion"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "labelled completion" if self.dpo.unpaired else "pair"

    @property
    def uses_reference(self) -> bool:
        if self.dpo.loss_function:
            return any(name.startswith(("reference_", "**")) for name in self.asked_for("dpo.loss_function"))
        return not self.dpo.reference_free


class RMRecipe(Recipe):
    algorithm = "rm"
    scalar_head = True

    rm: RMConfig = RMConfig()

    def model_post_init(self, _: object) -> None:
        if self.rm.objective == "process" and "reward_model_type" in self.policy.reward_model_cfg.model_fields_set:
            raise ValueError("rm.objective=process is not Bradley–Terry; override with ~policy.reward_model_cfg")
        # The model's config names its one output, so that a folder says how it is to be read.
        if (label := self.rm.objective) != "bradley_terry":
            self.policy.hf_config_overrides |= {"id2label": {"0": label}, "label2id": {label: 0}}

    @property
    def example_kind(self) -> Literal["pair", "labelled solution", "safety pair"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        if self.rm.objective == "process":
            return "labelled solution"
        return "safety pair" if self.rm.objective == "cost" else "pair"


class DistillationRecipe(RolloutRecipe):
    algorithm = "distillation"

    distillation: DistillationConfig = DistillationConfig()
    loss_fn: DistillationLossConfig = DistillationLossConfig()
    teacher: TeacherConfig

    @property
    def teacher_models(self) -> dict[str, PolicyConfig]:
        return {"teacher": self.teacher.beside(self.policy).under("teacher")}


class CrossTokenizerRecipe(Recipe):
    algorithm = "xtoken_off_policy_distillation"
    example_kind = "conversation"
    inherited = (
        *("env", "distillation.num_generations_per_prompt", "distillation.max_rollout_turns"),
        *("distillation.topk_logits_k", "loss_fn.kl_type", "loss_fn.mixed_kl_weight", "loss_fn.zero_outside_topk"),
    )

    distillation: OffPolicyConfig = OffPolicyConfig()
    loss_fn: CrossTokenizerLossConfig = CrossTokenizerLossConfig()
    teachers: list[WeightedTeacherConfig] = Field(min_length=1)
    """One or more, each with its own tokenizer and layout."""

    @property
    def section(self) -> str:
        return "distillation"

    @property
    def examples_per_step(self) -> int:
        return self.distillation.num_prompts_per_step

    @property
    def teacher_models(self) -> dict[str, PolicyConfig]:
        return {(key := f"teachers.{at}"): own.beside(self.policy).under(key) for at, own in enumerate(self.teachers)}


RECIPES: dict[str, type[Recipe]] = {
    recipe.algorithm: recipe
    for recipe in (GRPORecipe, PPORecipe, SFTRecipe, DPORecipe, RMRecipe, DistillationRecipe, CrossTokenizerRecipe)
}
