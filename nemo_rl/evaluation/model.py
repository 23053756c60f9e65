"""Opens the model to evaluate. Its weights stream from its files into the engines, and no trainer is built."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.checkpoints.export import source_buckets
from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.models.loading import load_config, skeleton
from nemo_rl.models.source import Checkpoint, source_of, with_tokenizer
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.initial import fetch_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """A Hugging Face model, an adapter or a checkpoint. It implements `Weights`, so an engine can load from it."""

    policy: PolicyConfig
    config: PreTrainedConfig
    model: None = None

    def buckets(self, workers: WorkerGroup) -> Iterator[dict[str, Tensor]]:
        fetch_weights(ModelSpec(self.policy, self.config))
        return source_buckets(source_of(self.policy), skeleton(self.config))

    def offload(self, *, keep_weights: bool) -> None:
        """Do nothing, because files take no device memory."""


def open_model(policy: PolicyConfig) -> StoredModel:
    """Read a model's config and find its tokenizer, without loading any weights."""
    if isinstance(source := source_of(policy), Checkpoint):
        policy = _policy_of(source, policy)
    if PreTrainedConfig.get_config_dict(source.config_folder)[0].get("is_vlm"):
        policy = policy.model_copy(update={"is_vlm": True})  # as it was trained
    config = load_config(policy)
    if any("SequenceClassification" in kind for kind in config.architectures or ()):
        raise UserError(f"{source.subject} is a reward model, which writes no replies; name another")
    return StoredModel(with_tokenizer(policy), config)


def _policy_of(checkpoint: Checkpoint, asked: PolicyConfig) -> PolicyConfig:
    """Take a checkpoint's template arguments, and keep the engines from its base, which only LoRA needs."""
    policy = asked.model_copy(deep=True)
    tokenizer, generation = policy.tokenizer, policy.generation
    generation.vllm_cfg.load_format = generation.sglang_cfg.load_format = "dummy"
    generation.trtllm_kwargs["load_format"] = "dummy"
    trained_with = checkpoint.recipe["policy"]["tokenizer"]["chat_template_kwargs"]
    if trained_with and tokenizer.name in (None, asked.model_name) and tokenizer.chat_template_kwargs is None:
        logger.info("Using the checkpoint's tokenizer.chat_template_kwargs, %s", json.dumps(trained_with))
        tokenizer.chat_template_kwargs = trained_with
    return policy
