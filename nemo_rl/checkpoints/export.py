"""Exports a live trainer or a checkpoint to a folder that transformers or PEFT can load.

Weights are streamed in buckets, which are dicts of tensors of limited total size, so the model is never all in memory.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl import durable
from nemo_rl.checkpoints.changes import model_digest
from nemo_rl.checkpoints.format import MANIFEST, open_checkpoint
from nemo_rl.checkpoints.generation_config import add_end_tokens
from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.data.chat.tokenizer import processor_of, read_tokenizer
from nemo_rl.errors import RunError, UserError
from nemo_rl.models import files, lora, peft, quantization
from nemo_rl.models.loading import model_folder, skeleton
from nemo_rl.models.tensor_files import save_tensors
from nemo_rl.models.writing import copy_processor_files, write_model
from nemo_rl.training.interface import Trainer
from nemo_rl.training.state import shards

logger = logging.getLogger(__name__)

BUCKET_BYTES = 1 << 30


def write_companions(
    folder: Path, tokenizer: PreTrainedTokenizerBase, base: Path, template_kwargs: dict[str, Any] | None = None
) -> None:
    """Save the tokenizer with its chat template, any image processor, and the generation config of `base`."""
    tokenizer.save_pretrained(folder)
    if processor := processor_of(tokenizer):
        processor.save(folder)
    copy_processor_files(base, folder)
    if (file := base / "generation_config.json").exists():
        shutil.copyfile(file, folder / file.name)
    add_end_tokens(folder, base, tokenizer, template_kwargs)


@contextmanager
def _atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder that is renamed to `folder` on success, and removed on failure."""
    partial = folder.with_name(f".tmp_{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        durable.publish(partial, folder)
    except (UserError, RunError):
        raise
    except Exception as error:  # safetensors and tokenizers each have their own exception for a full disk
        raise RunError(f"the model could not be written to {folder}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def export_trainer(
    trainer: Trainer,
    tokenizer: PreTrainedTokenizerBase,
    base: Path,
    folder: Path,
    template_kwargs: dict[str, Any] | None,
) -> None:
    """Write a trainer's current model, with its tokenizer, as a Hugging Face folder."""
    with _atomic_folder(folder) as partial:
        trainer.export(partial)
        write_companions(partial, tokenizer, base, template_kwargs)


def folder_buckets(folder: Path, model: Any, replaced: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yield every tensor of `model`, in buckets, read from a Hugging Face folder unless it is in `replaced`.

    `model` is on the meta device, and gives only the names and the shapes.
    """
    stored, tensors, aliases = files.open_weights(folder), files.stored_tensors(model), files.first_names(model)
    for names in shards.bucketed({name: tensor.nbytes for name, tensor in tensors.items()}, BUCKET_BYTES):
        bucket = {name: tensors[name] for name in names if not tensors[name].is_meta}  # a file may leave buffers out
        wanted = [alias for alias, name in aliases.items() if name in names]  # and holds a tied tensor under either
        bucket |= {aliases[alias]: value for alias, value in files.read_weights(stored, model, wanted)}
        bucket |= {name: replaced[name] for name in names if name in replaced}
        for name in names:
            if name not in bucket or bucket[name].shape != tensors[name].shape:
                raise UserError(
                    f"{folder} has no {name} of the shape {list(tensors[name].shape)}, which its config.json calls "
                    "for; download or save the model again"
                )
        yield bucket


class SavedModel:
    """Reads the model in a checkpoint, after checking the files against the manifest.

    `model` is the same architecture on the meta device, and is built if it is not given. `companions` is the folder
    with the tokenizer and the generation config.
    """

    def __init__(self, checkpoint: Path, model: Any = None) -> None:
        if not (checkpoint / MANIFEST).exists():
            inside = sorted(path.name for path in checkpoint.glob("step_*"))
            advice = f"name one of {', '.join(inside)} in it" if inside else "name a step_N folder"
            raise UserError(f"{checkpoint} is not a checkpoint, as it has no {MANIFEST}; {advice}")
        info = open_checkpoint(checkpoint)
        self.companions, self._weights = checkpoint / "policy" / "tokenizer", checkpoint / "policy" / "weights"
        self.base: str = info.recipe["policy"]["model_name"]
        self.overrides: dict[str, Any] = info.recipe["policy"]["hf_config_overrides"]
        self.template_kwargs: dict[str, Any] | None = info.recipe["policy"]["tokenizer"]["chat_template_kwargs"]
        self._digest = info.model_digest
        self.lora = LoRAConfig.model_validate(info.recipe["policy"]["dtensor_cfg"]["lora_cfg"])
        self.scalar_head = RECIPES[info.algorithm].scalar_head
        self.config: PreTrainedConfig = AutoConfig.from_pretrained(self._weights, trust_remote_code=False)
        quantization.forget(self.config)  # the saved tensors are plain, whatever an earlier version copied here
        self.model = model or skeleton(self.config, scalar_head=self.scalar_head)
        self._stored = shards.stored(self._weights)

    def trained(self) -> dict[str, Tensor]:
        """Read all the saved tensors at once. This is meant for LoRA checkpoints, which are small."""
        return shards.read_whole(self._weights, self._stored, self._stored)

    def base_folder(self) -> Path:
        """Return the folder of the model that training started from, after checking that it is still that model."""
        if model_digest(base := model_folder(self.base)) != self._digest:
            raise UserError(f"{self.base} no longer has the weights that training started from; restore them")
        return base

    def buckets(self) -> Iterator[dict[str, Tensor]]:
        """Yield every tensor of the model in fp32, in buckets, with any LoRA adapter merged in."""
        if not self.lora.enabled:
            for names in shards.bucketed({name: t.nbytes for name, t in self._stored.items()}, BUCKET_BYTES):
                yield shards.read_whole(self._weights, self._stored, names)
            return
        trained = self.trained()
        for bucket in folder_buckets(self.base_folder(), self.model, trained):
            yield {name: lora.merged(name, value, trained.get, self.lora) for name, value in bucket.items()}


def export_checkpoint(checkpoint: Path, folder: Path, *, merge: bool = False, model: Any = None) -> None:
    """Export a checkpoint to a new folder. A LoRA one becomes a PEFT adapter or, with `merge`, a whole model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is already there and not empty; name a new folder")
    saved = SavedModel(checkpoint, model)
    with _atomic_folder(folder.absolute()) as partial:
        if saved.lora.enabled and not merge:
            _write_adapter(partial, saved)
        else:
            if saved.lora.enabled:
                saved.base_folder()  # a merge cannot do without it
            write_model(partial, saved.model, saved.config, saved.buckets(), saved.base_folder)
        for file in saved.companions.rglob("*"):
            if file.is_file():
                (target := partial / file.relative_to(saved.companions)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)
        # A checkpoint of an earlier version has its base's generation config as it was.
        tokenizer = read_tokenizer(saved.companions, offline=True)
        add_end_tokens(partial, checkpoint / "policy" / "weights", tokenizer, saved.template_kwargs)


def _write_adapter(folder: Path, saved: SavedModel) -> None:
    if saved.overrides:
        logger.warning("An adapter cannot hold policy.hf_config_overrides; load its base with %s", saved.overrides)
    trained = saved.trained()
    if refused := sorted(filter(None, {lora.why_unfit(saved.model, layer) for layer in lora.adapted(trained)})):
        logger.warning("This checkpoint adapts layers that are unfit for LoRA: %s.", "; ".join(refused))
    towered = type(saved.model.config) is not type(saved.config)
    tensors, config = peft.as_stored(saved.model, trained, saved.lora, may_have_tower=towered)
    save_tensors(tensors, folder / "adapter_model.safetensors")
    config |= {"task_type": "SEQ_CLS" if saved.scalar_head else "CAUSAL_LM", "base_model_name_or_path": saved.base}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
