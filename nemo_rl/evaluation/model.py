"""Opens the model to evaluate. Its weights stream from its files into the engines, and no trainer is built."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.checkpoints.export import SavedModel, folder_buckets
from nemo_rl.checkpoints.format import INFO, MANIFEST, TrainingInfo
from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.delimiters import token_list
from nemo_rl.errors import UserError
from nemo_rl.models.loading import load_config, model_folder, skeleton
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.initial import fetch_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """A Hugging Face model or a checkpoint on disk. It implements `Weights`, so an engine can load from it."""

    policy: PolicyConfig
    config: PreTrainedConfig
    checkpoint: SavedModel | None
    model: None = None

    def buckets(self, workers: WorkerGroup) -> Iterator[dict[str, Tensor]]:
        if self.checkpoint:
            return self.checkpoint.buckets()
        fetch_weights(ModelSpec(self.policy, self.config))
        folder = model_folder(self.policy.model_name, self.policy.key("model_name"))
        return folder_buckets(folder, skeleton(self.config), {})

    def offload(self, *, keep_weights: bool) -> None:
        """Do nothing, because files take no device memory."""


def open_model(policy: PolicyConfig) -> StoredModel:
    """Read a model's config, and verify a checkpoint against its manifest, without loading any weights."""
    name, folder, saved = policy.model_name, Path(policy.model_name).expanduser(), None
    if folder.is_dir() and not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise UserError(f"{name} is a PEFT adapter; name its step_N checkpoint, or an export made with --merge")
        if (folder / MANIFEST).exists() or (folder / INFO).exists() or any(folder.glob("step_*")):
            saved = SavedModel(folder, trust_remote_code=policy.trust_remote_code)
            policy = _policy_of(folder, saved, policy)
    config = load_config(policy)
    if PreTrainedConfig.get_config_dict(model_folder(policy.model_name, weights=False))[0].get("is_vlm"):
        config = load_config(policy := policy.model_copy(update={"is_vlm": True}))  # as it was trained
    if (saved and saved.scalar_head) or any("SequenceClassification" in kind for kind in config.architectures or ()):
        raise UserError(f"generation.model_name={name} is a reward model, which writes no replies; name another")
    return StoredModel(policy, config, saved)


def _policy_of(folder: Path, saved: SavedModel, asked: PolicyConfig) -> PolicyConfig:
    """Point the config at a checkpoint's own files, so that only a LoRA checkpoint needs its base model."""
    policy = asked.model_copy(deep=True, update={"model_name": str(folder / "policy" / "weights")})
    policy.trust_remote_code = saved.trusted
    tokenizer, generation = policy.tokenizer, policy.generation
    generation.vllm_cfg.load_format = generation.sglang_cfg.load_format = "dummy"  # no engine can read these files
    generation.trtllm_kwargs["load_format"] = "dummy"
    if tokenizer.name in (None, asked.model_name):
        tokenizer.name = str(saved.companions)
        trained_with = TrainingInfo.read(folder).recipe["policy"]["tokenizer"]["chat_template_kwargs"]
        if trained_with and tokenizer.chat_template_kwargs is None:
            logger.info("Using the checkpoint's tokenizer.chat_template_kwargs, %s", json.dumps(trained_with))
            tokenizer.chat_template_kwargs = trained_with
    # An engine looks for the generation config beside the model's, and a checkpoint keeps it with the tokenizer.
    if not generation.ignore_eos and (file := saved.companions / "generation_config.json").exists():
        ends = token_list(json.loads(file.read_bytes()).get("eos_token_id"))
        generation.stop_token_ids = [*(generation.stop_token_ids or ()), *ends]
    return policy
