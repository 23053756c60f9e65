"""The recipe of `nemo-rl eval`. As in NeMo-RL, its sections differ from those of a training recipe."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.data import DataConfig, DatasetConfig, RowsConfig
from nemo_rl.config.schema.engines import Precision, VllmConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.generation import EngineConfig, GenerationConfig
from nemo_rl.config.schema.policy import PolicyConfig, TokenizerConfig


class EvalConfig(Section):
    metric: Literal["pass@k"] = "pass@k"
    """What is reported beside accuracy."""
    num_tests_per_prompt: PositiveInt = 1
    """Samples for each prompt."""
    k_value: PositiveInt = 1
    """The k of pass@k. At most the samples for each prompt."""
    pass_threshold: float = 1.0
    """A sample is correct if its reward is at least this."""
    max_rollout_turns: PositiveInt = 1
    """The most replies in an episode with an environment class, as `grpo.max_rollout_turns` is in training."""
    seed: NonNegativeInt = 42
    """Seeds the sampler."""
    save_path: str | None = None
    """A folder for `results.json` and `samples.jsonl`. By default, nothing is saved."""


class EvalVllmConfig(VllmConfig):
    """NeMo-RL's eval recipes give the length limit and precision only here, so these apply to every engine."""

    max_model_len: int = Field(default=2048, ge=2)  # pyright: ignore[reportIncompatibleVariableOverride]
    """The default of `generation.max_total_sequence_length`, under any engine."""
    precision: Precision | Literal["fp8"] = "auto"  # pyright: ignore[reportIncompatibleVariableOverride]
    """The default of `generation.precision`, under any engine. `fp8` is for vLLM, which then has the rest in bf16."""


class EvalGenerationConfig(EngineConfig):
    model_name: str | list[str] = Field(min_length=1)
    """A Hub name, a model's folder or a checkpoint's `step_N` folder, or a list of them to compare with the first. The
    one key that has no default."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits; 0 is greedy."""
    max_total_sequence_length: int | None = Field(default=None, ge=2)
    """The most tokens in a sample, prompt included. By default, `vllm_cfg.max_model_len`."""
    precision: Precision | None = None
    """What the model computes in. `auto` is bfloat16 on a GPU that has it. By default, `vllm_cfg.precision`."""
    trust_remote_code: bool = False
    """Run the Python files of the model's own repository, for its config, its model class and its tokenizer."""
    is_vlm: bool = False
    """Show the model the rows' images. A model that was trained with `policy.is_vlm` needs no such key."""
    num_prompts_per_step: PositiveInt | None = None
    """Prompts between two lines of progress. By default, or at -1, as many as fill each worker's batch."""
    vllm_cfg: EvalVllmConfig = EvalVllmConfig()  # pyright: ignore[reportIncompatibleVariableOverride]


class _OneDataset(DataConfig):
    """An eval recipe's dataset in a training recipe's shape. Its key is `data`, which is what messages then name."""

    def datasets(self, role: str) -> dict[str, DatasetConfig]:
        return {"data": config} if (config := getattr(self, role)) else {}


class EvalDataConfig(RowsConfig):
    split: str | None = None
    """The split of a folder or a Hub dataset. By default `validation` or `test`; with held-out rows, `train`."""
    seed: int | None = None
    """Decides which rows are held out. By default 42, as in training, whatever `eval.seed` is."""
    split_validation_size: NonNegativeFloat = 0
    """Score only the rows that a training run with this value and the same seed held out."""
    repeat: PositiveInt = 1
    """Multiplies `eval.num_tests_per_prompt`. The row stays one prompt."""
    problem_key: str | None = None
    """Another name for `input_key`."""
    solution_key: str | None = None
    """Another name for `output_key`."""
    file_format: Literal["csv", "json"] | None = None
    """Marks `dataset_name` as the path of a file. The file's name tells its format."""
    max_input_seq_length: PositiveInt | None = None
    """The longest prompt, in tokens."""
    add_bos: bool | None = None
    """Begin with the BOS token unless the template does. By default, as the tokenizer does if there is no template."""

    def as_training_data(self) -> DataConfig:
        """Convert to a training recipe's `data`: a training set if rows are held out, else a validation set."""
        values = _shared(self, DatasetConfig) | {
            "input_key": self.input_key or self.problem_key,
            "output_key": self.output_key or self.solution_key,
            "repeat": 1,
        }
        if self.file_format and not self.data_path:
            values |= {"dataset_name": None, "data_path": self.dataset_name}
        role = "train" if self.split_validation_size else "validation"
        return _OneDataset.model_validate({"train": [], role: values} | _shared(self, DataConfig))


class EvalRecipe(Section):
    algorithm: ClassVar[str] = "eval"

    eval: EvalConfig = EvalConfig()
    generation: EvalGenerationConfig
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: EvalDataConfig = EvalDataConfig()
    env: dict[str, EnvConfig] = Field(default_factory=dict)
    cluster: ClusterConfig = ClusterConfig()

    @property
    def samples_per_prompt(self) -> int:
        return self.eval.num_tests_per_prompt * self.data.repeat

    def prompts_per_step(self, workers: int) -> int:
        """Return the prompts in one step, by default as many as fill every worker's batch."""
        full = workers * max(1, self.generation.builtin_cfg.max_batch_size // self.samples_per_prompt)
        return self.generation.num_prompts_per_step or full

    @property
    def model_names(self) -> list[str]:
        names = self.generation.model_name
        return names if isinstance(names, list) else [names]

    def each_model(self) -> list[Self]:
        """Return a recipe for each of the models, which names that one alone."""
        sections = (self.generation.model_copy(update={"model_name": name}) for name in self.model_names)
        return [self.model_copy(update={"generation": section}) for section in sections]

    def as_policy(self) -> PolicyConfig:
        """Convert the first model's settings to a `PolicyConfig`, which the tokenizer, data and engines read."""
        generation, asked = self.generation, self.generation.vllm_cfg.precision
        precision, own = ("bfloat16", asked) if asked == "fp8" else (asked, None)
        vllm = _shared(generation.vllm_cfg, VllmConfig) | {"max_model_len": None, "precision": own}
        vllm = {name: value for name, value in vllm.items() if name in generation.vllm_cfg.model_fields_set}
        return PolicyConfig(
            model_name=self.model_names[0],
            trust_remote_code=generation.trust_remote_code,
            is_vlm=generation.is_vlm,
            tokenizer=self.tokenizer.model_copy(),
            precision=generation.precision or precision,
            max_total_sequence_length=generation.max_total_sequence_length or generation.vllm_cfg.max_model_len,
            generation=GenerationConfig.model_validate(_shared(generation, EngineConfig) | {"vllm_cfg": vllm}),
        ).under("generation", generation="generation", tokenizer="tokenizer")


def _shared(section: Section, other: type[Section]) -> dict[str, Any]:
    return {name: value for name, value in section if name in other.model_fields}
