"""Scores episodes with a reward model: a frozen model with a scalar head, which runs on a trainer's workers."""

import logging
import math
import threading
from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from nemo_rl.batch import Batch
from nemo_rl.checkpoints.format import verify_source
from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.env import EnvConfig, RewardModelKeys
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.conversations import Chat
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import as_tools
from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import RunError, UserError
from nemo_rl.models import quirks
from nemo_rl.models.loading import load_config, skeleton
from nemo_rl.models.source import source_of, with_tokenizer
from nemo_rl.objectives.interface import Values
from nemo_rl.training import layout
from nemo_rl.training.interface import Trainer
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.initial import check_weights
from nemo_rl.training.state.source_weights import SourceWeights
from nemo_rl.training.trainer import build_trainer

logger = logging.getLogger(__name__)

_POLICY_KEYS = {"model_name", "hf_config_overrides", "tokenizer", "precision", "sequence_packing", "dynamic_batching"}
_POLICY_KEYS |= {"trust_remote_code", "dtensor_cfg", "megatron_cfg"}
"""The keys of a reward model that mean what they mean under `policy`."""
_AGGREGATIONS = {"min": torch.min, "mean": torch.mean, "product": torch.prod}


def reward_token(token_ids: Sequence[int], config: PreTrainedConfig) -> int:
    """Return the position at which transformers reads a sample's reward: that of its last token that is not padding.

    So if a model's EOS is also its padding token, the reward is read before the closing EOS.
    """
    padding = getattr(quirks.text_config(config), "pad_token_id", None)
    return next((at for at in range(len(token_ids) - 1, 0, -1) if token_ids[at] != padding), len(token_ids) - 1)


def head_label(config: PreTrainedConfig) -> str:
    """Return the name of the model's first output, which is `process` or `cost` if `nemo-rl rm` trained it as one."""
    return str(next(iter((config.id2label or {}).values()), ""))


def start_environments(configs: dict[str, EnvConfig], names: set[str], workers: WorkerGroup) -> Environments:
    """Start the environments in `names`. Their reward models load on `workers`, beside the models already there."""
    return Environments(configs, names, lambda key, config: RewardModel(key, config).start(workers))


class RewardModel:
    """A reward model's checked settings, and how it encodes a sample. No weights load until `start`."""

    def __init__(self, key: str, settings: RewardModelKeys) -> None:
        self.key, self.settings = key, settings
        self.policy = _as_policy(key, settings)
        self._config = config = _trained_config(self.policy)
        tokenizer = load_tokenizer(with_tokenizer(self.policy))
        positions = quirks.fixed_rope_limit(config) or quirks.setting(config, "max_position_embeddings")
        self._limit: int = min(settings.max_model_len, positions or settings.max_model_len)
        self.policy.max_total_sequence_length = self._limit
        data = DataConfig(add_bos=settings.add_bos, add_eos=settings.add_eos)
        self._chat = Chat(tokenizer, settings.tokenizer.chat_template_kwargs, data)

        trained_as, asked = head_label(config), settings.reward_model_cfg.reward_model_type
        if trained_as in ("process", "cost") and asked not in (None, trained_as):
            raise UserError(
                f"{key}.reward_model_cfg.reward_model_type={asked}, but {settings.model_name} was trained with "
                f"rm.objective={trained_as}; set it to {trained_as}"
            )
        self.by_steps = (asked or trained_as) == "process"
        for name in () if self.by_steps else ("step_separator", "step_aggregation"):
            if getattr(settings, name) != RewardModelKeys.model_fields[name].default:
                raise UserError(f"{key}.{name} is for a process reward model, which this is not; remove it")

    def check(self, workers: int, device_type: str, *, on_megatron: bool = False) -> None:
        """Raise if the model's back end or parallel sizes do not fit the workers that it will share."""
        if self.policy.megatron_cfg.enabled != on_megatron:
            raise UserError(
                "a reward model has the back end of the workers that it shares; "
                f"override with {self.key}.megatron_cfg.enabled={str(on_megatron).lower()}"
            )
        if problems := layout.problems(self.policy, workers, self._config, device_type):
            raise UserError("\n".join(problems))

    def start(self, workers: WorkerGroup) -> Scorer:
        """Load the weights on `workers`."""
        _require_head(self.policy, self._config)
        logger.info("Scoring %s with %s%s", self.key, self.policy.model_name, ", step by step" * self.by_steps)
        return _ModelScorer(self, build_trainer(self.policy, workers, scalar_head=True, frozen=True))

    def encode(self, episode: Episode) -> tuple[list[int], list[bool]]:
        """Return the episode's ids as the model saw them in training, and a mask of where its head is read.

        Raises `Unusable` if the sample cannot be scored.
        """
        tools = episode.read(lambda row: as_tools(row.get("tools") or row.get("functions"), "tools"))
        pieces = episode.reply.split(self.settings.step_separator) if self.by_steps else []
        ids, ends = self._chat.scored(episode.messages, tools, self._limit, [*filter(None, map(str.strip, pieces))])
        if len(ids) > self._limit:
            fix = f"raise {self.key}.max_model_len" if self._limit == self.settings.max_model_len else "its positions"
            raise Unusable(f"the sample is longer than the model's {self._limit:,} tokens", fix)
        if len(ids) < 2:
            raise Unusable("the sample has fewer than two tokens")
        read = set(ends) if self.by_steps else {reward_token(ids, self._config)}
        return ids, [at > 0 and at in read for at in range(len(ids))]

    def reward(self, values: torch.Tensor) -> float:
        """Turn the head's outputs for one sample into its reward.

        A process reward model's are logits, one for each step, and a reply with no steps gets 0.
        """
        if not self.by_steps:
            return float(values)
        return float(_AGGREGATIONS[self.settings.step_aggregation](values.double().sigmoid())) if len(values) else 0.0


class _ModelScorer(Scorer):
    """A loaded reward model. A sample that it cannot score is a failure, with one warning for each reason."""

    def __init__(self, model: RewardModel, trainer: Trainer) -> None:
        self._model = model
        self._trainer: Trainer | None = trainer
        self._lock = threading.Lock()  # neither a tokenizer nor a model in this process can serve two threads
        self._warned: set[str] = set()

    def score(self, episodes: list[Episode]) -> list[float | None]:
        with self._lock:
            if (trainer := self._trainer) is None:
                raise RunError(f"{self._model.key} has been closed")
            samples = {}
            for index, episode in enumerate(episodes):
                try:
                    samples[index] = self._model.encode(episode)
                except Unusable as error:
                    self._warn_once(episode, *error.args)
            rewards: list[float | None] = [None] * len(episodes)
            if not samples:
                return rewards
            prompts: dict[str, int] = {}  # a group's prompt is computed once
            groups = [prompts.setdefault(episodes[index].source, len(prompts)) for index in samples]
            batch = Batch.from_lists(*zip(*samples.values(), strict=True), group=groups)
            batch.tokens["values"] = trainer.infer(batch, Values())["values"]
            for index, values, read in zip(samples, batch.rows("values"), batch.rows("token_loss_mask"), strict=True):
                if math.isfinite(reward := self._model.reward(values[read])):
                    rewards[index] = reward
                else:
                    self._warn_once(episodes[index], "the model's score is not finite")
            return rewards

    def close(self) -> None:
        self._trainer = None  # which frees the model on the workers

    def _warn_once(self, episode: Episode, reason: str, detail: str = "") -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            logger.warning(
                "%s cannot score a reply to %s: %s; it and more like it are counted as failures",
                *(self._model.key, episode.source, f"{reason} ({detail})" if detail else reason),
            )


def _as_policy(key: str, settings: RewardModelKeys) -> PolicyConfig:
    """Translate a reward model's keys into the config that a trainer takes."""
    if not (settings.dtensor_cfg.enabled or settings.megatron_cfg.enabled):
        raise UserError(f"{key}.dtensor_cfg.enabled=false leaves no back end; set it to true")
    sized = {"train_micro_batch_size": settings.batch_size} if "batch_size" in settings.model_fields_set else {}
    policy = PolicyConfig.model_validate({name: getattr(settings, name) for name in _POLICY_KEYS} | sized)
    policy.under(key, max_total_sequence_length=f"{key}.max_model_len")
    if policy.parallelism.lora_cfg.enabled:
        raise UserError(f"{policy.key('lora_cfg')}.enabled=true, but a reward model is not trained here; remove it")
    return policy


def _trained_config(policy: PolicyConfig) -> PreTrainedConfig:
    """Load the model's config, and raise unless it has one trained scalar output."""
    name, source = f"{policy.key('model_name')}={policy.model_name}", source_of(policy)
    verify_source(source)
    config = load_config(policy)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise _no_head_error(policy)
    if config.num_labels != 1:
        raise UserError(f"{name} has {config.num_labels} labels; name a model that gives one score")
    if source.whole().is_local:  # the files of a model on the Hub are not fetched before a run starts
        _require_head(policy, config)
    check_weights(ModelSpec(policy, config, scalar_head=True))
    return config


def _require_head(policy: PolicyConfig, config: PreTrainedConfig) -> None:
    """Raise if the model's files have no scalar head, which a trainer would otherwise initialise at random."""
    weights = SourceWeights(source_of(policy), skeleton(config, scalar_head=True), empty=True)
    if not list(weights.read(["score.weight"])):
        raise _no_head_error(policy)


def _no_head_error(policy: PolicyConfig) -> UserError:
    return UserError(
        f"{policy.key('model_name')}={policy.model_name} has no trained reward head, so its scores would be random; "
        "name a model for AutoModelForSequenceClassification, or train one with `nemo-rl rm`"
    )
