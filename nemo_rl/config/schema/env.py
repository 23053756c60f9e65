"""The `env.<name>` sections, each of which configures one environment and its rewards."""

import re
import string
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.engines import Precision
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.policy import DTensorConfig, PackingConfig, TokenBudgetConfig, TokenizerConfig
from nemo_rl.config.schema.supervised import Objective
from nemo_rl.plugins import ObjectName

_WEEK = 7 * 24 * 3600
_ADDRESS = r"https?://[^\s/@?#]+(/[!-~]*)?"


class SandboxConfig(Section):
    backend: str = "bubblewrap"
    """`bubblewrap`, `sandbox_fusion`, `none` for no isolation, or a `Sandbox` by dotted path or `file.py:name`."""
    url: str | None = None
    """The address of a SandboxFusion server."""
    memory_mb: int = Field(default=1024, gt=0, le=2**20)
    """The address space of each of a program's processes."""
    max_processes: int = Field(default=8, ge=2, le=4096)
    """The most processes and threads of one program."""
    max_output_mb: int = Field(default=16, gt=0, le=1024)
    """The size of a program's output, and of each file that it writes."""
    scratch_mb: int = Field(default=64, gt=0, le=2**20)
    """The size of the one folder that a program can write to, which is held in memory."""
    cfg: dict[str, Any] = Field(default_factory=dict)
    """Settings for a `Sandbox` of your own."""

    @field_validator("url")
    @classmethod
    def _http(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(_ADDRESS, url):
            raise ValueError("must be an address such as http://host:8080")
        return url


class JudgeConfig(Section):
    """A model behind an OpenAI-compatible address, whose verdict on a sample is its reward."""

    base_url: str
    """The address of the Chat Completions API, such as `http://localhost:8000/v1`."""
    model: str = Field(min_length=1)
    """The name that the server knows the judge by."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. Without it, no key is sent."""
    rubric: str = Field(min_length=1)
    """What the judge is asked. It may name `{reply}`, `{conversation}` and any `{column}` of the row."""
    scale: list[float] = Field(default=[0, 10], min_length=2, max_length=2)
    """The worst and the best score, which become rewards of 0 and 1."""
    max_concurrency: int = Field(default=16, ge=1, le=1000)
    """The most requests in flight."""
    timeout_seconds: float = Field(default=120, gt=0, le=_WEEK)
    """How long one request may wait for its answer."""
    max_retries: int = Field(default=2, ge=0, le=100)
    """How often a request is repeated after a time-out, a 429 or a server's error, or an answer without a verdict."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as `temperature` or `max_completion_tokens`."""

    @field_validator("base_url")
    @classmethod
    def _http(cls, url: str) -> str:
        if not re.fullmatch(_ADDRESS, url):
            raise ValueError("must be an address such as http://localhost:8000/v1")
        return url

    @field_validator("rubric")
    @classmethod
    def _names_columns(cls, rubric: str) -> str:
        try:
            pieces = list(string.Formatter().parse(rubric))
        except ValueError:
            pieces = None
        if pieces is None or any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
            raise ValueError("has braces that name no column; write {{ and }} for braces that are text")
        return rubric

    @field_validator("scale")
    @classmethod
    def _rises(cls, scale: list[float]) -> list[float]:
        if scale[0] >= scale[1]:
            raise ValueError("must be the lowest score and then the highest, such as [0, 10]")
        return scale

    @field_validator("extra_body")
    @classmethod
    def _leaves_the_request(cls, body: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(body.keys() & {"model", "messages", "stream"}):
            raise ValueError(f"may not set `{taken[0]}`; remove it")
        return body


class RewardHeadConfig(Section):
    enabled: Literal[True] = True
    """`model_name` decides that there is a reward model, so the key may only agree with it."""
    reward_model_type: Objective | None = None
    """`process` scores each step, and the others the whole reply. By default, what the model was trained as."""


class RewardModelKeys(Section):
    """The keys of an environment that scores with a reward model."""

    model_name: str | None = None
    """A reward or cost model, by Hub name or folder. The keys from here to `megatron_cfg` are for it."""
    hf_config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those of the model's `config.json`."""
    trust_remote_code: bool = False
    """Run the Python files of the model's own repository, for its config, its model class and its tokenizer."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    add_bos: bool | None = None
    """`data.add_bos`, if the model was trained with it."""
    add_eos: bool | None = None
    """`data.add_eos`, if the model was trained with it."""
    precision: Precision = "auto"
    """What the model computes in. `auto` is bfloat16 on a GPU that has it."""
    max_model_len: int = Field(default=2048, ge=2)
    """A sample with more of the model's tokens than this, or than the model has positions, is a failure."""
    batch_size: PositiveInt = 1
    """Samples in a worker's micro-batch, or with a token budget, the number of longest samples that fit. On a GPU,
    the budget comes from free memory unless the recipe sets this."""
    step_separator: str = Field(default="\n", min_length=1)
    """Where a process reward model cuts a reply into steps. By default, at each line break."""
    step_aggregation: Literal["min", "mean", "product"] = "min"
    """How it makes one reward of the steps' probabilities of being right."""
    reward_model_cfg: RewardHeadConfig = RewardHeadConfig()
    sequence_packing: PackingConfig = PackingConfig()
    dynamic_batching: TokenBudgetConfig = TokenBudgetConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()


class ScorerConfig(RewardModelKeys):
    """The keys that an environment shares with each item of its `reward_functions`."""

    reward_function: str | None = None
    """`fn(prompts, completions, **columns) -> list[float | None]`, by dotted path or `file.py:name`."""
    reward_input: Literal["messages", "text", "auto"] = "messages"
    """Whether `reward_function` gets each prompt and completion as a list of messages or as a string. `auto` does as
    TRL does, and is the default for a function that is passed as an object."""
    class_path: str | None = None
    """An `EnvironmentInterface`, by dotted path or `file.py:name`."""
    cfg: dict[str, Any] = Field(default_factory=dict)
    """The argument of that class's constructor."""
    judge: JudgeConfig | None = None
    """A language model that scores each sample by a rubric."""
    num_workers: PositiveInt | None = None
    """The most scorer processes. By default, 8 for `math` and `code`, 2 for `reasoning_gym` and 1 for a user's code."""
    timeout_seconds: float | None = Field(default=None, gt=0, le=_WEEK)
    """By default, 10 for one reply, or in `code` for one test, and 600 for one call of a user's code. An
    agent's episode is one call, less the time for which it waits for the model."""
    startup_timeout_seconds: float = Field(default=300, gt=0, le=_WEEK)
    """How long a scorer process may take to import and construct its scorer."""
    verifier_type: Literal["math", "english_multichoice", "multilingual_multichoice"] | None = "math"
    """Whether `math` compares mathematics, or the letter after `Answer:`."""
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] | None = "hf_math_verify"
    """Whether `math` compares by math-verify, or compares the last `Answer:` line as text, as DAPO does."""
    max_tests: PositiveInt | None = None
    """Has `code` run only this many of each problem's tests, from the start."""
    sandbox: SandboxConfig = SandboxConfig()

    @property
    def input_form(self) -> str:
        """`reward_input`, with the default that fits the way in which the function was given."""
        is_object = isinstance(self.reward_function, ObjectName)
        return "auto" if is_object and "reward_input" not in self.model_fields_set else self.reward_input

    @property
    def runs_in_driver(self) -> bool:
        """Whether `reward_function` is an object, and no key asks for scorer processes."""
        keys = {"num_workers", "timeout_seconds", "startup_timeout_seconds"}
        return isinstance(self.reward_function, ObjectName) and not self.model_dump(include=keys, exclude_defaults=True)


class RewardPart(ScorerConfig):
    """One item of `reward_functions`: a reward with its weight."""

    name: str = Field(pattern=r"^[\w.-]+$")
    """A built-in reward, or any name beside `reward_function`, `class_path`, `judge` or `model_name`."""
    weight: float = 1.0
    """Weights are divided by their sum, unless `reduction` is `sum`. At 0, the part is only logged."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of the built-in reward or the `reward_function`."""


class McpServerConfig(Section):
    """One item of `mcp_servers`. A string stands for its `url` if it starts with `http`, and else for its `command`."""

    command: str | None = None
    """The program that speaks MCP on its standard input and output. Without `args`, it is a whole command line."""
    args: list[str] = Field(default_factory=list)
    """That program's arguments."""
    env: dict[str, str] | None = None
    """Environment variables for that program, which otherwise gets only a few, such as `PATH` and `HOME`."""
    url: str | None = None
    """The address of a server that speaks Streamable HTTP."""
    headers: dict[str, str] | None = None
    """Headers for that server, such as `Authorization`."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"url" if re.match("https?://", given) else "command": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if not (self.command or self.url) or ((self.command or self.args or self.env) and (self.url or self.headers)):
            raise ValueError("needs either `command`, with any `args` and `env`, or `url`, with any `headers`")
        return self


class OpenEnvConfig(Section):
    """An environment that was written for OpenEnv."""

    path: str | None = None
    """The folder with its `openenv.yaml`, from which its server is started."""
    url: str | None = Field(default=None, pattern=rf"^{_ADDRESS}$")
    """The address of a server that is already running."""
    headers: dict[str, str] | None = None
    """Headers for that server, such as `Authorization`."""
    reset: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the environment's `reset`, to which each row's columns are added."""
    system_prompt: str | None = None
    """Tells the model what the task is. The form of an action is described after it."""
    reward: Literal["sum", "last"] = "sum"
    """Whether an episode's reward is the sum of its steps' rewards, or the last of them."""
    invalid_action_reward: float = 0
    """The reward of a step whose action does not fit the environment's schema."""

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if bool(self.path) == bool(self.url):
            raise ValueError("needs either `path`, the environment's folder, or `url`, the address of its server")
        return self


class EnvConfig(ScorerConfig):
    agent: str | None = None
    """`fn(row, base_url, api_key, model) -> reward`, plain or async, by dotted path or `file.py:name`."""
    agent_command: str | list[str] | None = None
    """A program that plays one episode, and prints its reward last: a shell's command line, or a list of words."""
    verifiers: dict[str, Any] | None = None
    """An environment of the verifiers package, as in the `[env]` block of its own configs: `{taskset: {id: …}}`."""
    openenv: OpenEnvConfig | None = None
    """An environment of the OpenEnv package."""
    nemo_gym: dict[str, Any] | None = None
    """NeMo Gym's config: `config_paths`, and any overrides. As in NeMo-RL, `env.nemo_gym` may hold these itself."""
    packages: list[str] = Field(default_factory=list)
    """Requirements, or paths of projects' folders, to install in the worker environment of one of those three."""
    tools: list[str] = Field(default_factory=list)
    """Python functions that the model may call, each by dotted path or `file.py:name`."""
    mcp_servers: list[McpServerConfig] = Field(default_factory=list)
    """MCP servers whose tools the model may call."""
    max_agent_calls: PositiveInt = 100
    """The most calls of the model in one episode with an agent or tools."""
    max_concurrency: int | None = Field(default=None, gt=0, le=4096)
    """The most episodes under way at once. By default 1024, but 32 for `agent_command` and 128 for `verifiers`. For a
    `class_path` it is the most steps at once, each on a thread; by default a process takes one at a time."""
    score_by_group: bool | None = None
    """Score each prompt's samples as soon as they are complete, while others still generate. That is the default,
    except for a reward model, and for a function or class of your own, which may expect a whole step's samples."""
    reward_functions: list[RewardPart] | None = None
    """Several rewards, to combine by weight."""
    skip_none: bool = False
    """As in TRL, a `None` from one of `reward_functions` adds nothing to the reward. Otherwise it is a failure."""
    reduction: Literal["mean", "sum"] = "mean"
    """Whether the reward is the weighted mean of `reward_functions`, as in NeMo-RL, or their sum, as in TRL."""
