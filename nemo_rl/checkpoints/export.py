"""Exports a live trainer or a checkpoint to a folder that transformers or PEFT can load.

Weights are streamed in buckets, which are dicts of tensors of limited total size, so the model is never all in memory.
"""

import json
import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl import durable
from nemo_rl.checkpoints.format import MANIFEST, open_checkpoint
from nemo_rl.checkpoints.generation_config import add_end_tokens
from nemo_rl.config.schema.checkpointing import ExportPrecision
from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.config.schema.recipe import RECIPES, Recipe
from nemo_rl.data.chat.tokenizer import processor_of, read_tokenizer
from nemo_rl.errors import RunError, UserError
from nemo_rl.models import files, lora, peft, quantization
from nemo_rl.models.loading import skeleton
from nemo_rl.models.source import Checkpoint, ModelSource, locate, require_unchanged
from nemo_rl.models.tensor_files import save_tensors
from nemo_rl.models.writing import copy_processor_files, in_dtype, write_model
from nemo_rl.training.interface import Trainer
from nemo_rl.training.state import shards
from nemo_rl.training.state.source_weights import SourceWeights

logger = logging.getLogger(__name__)

BUCKET_BYTES = 1 << 27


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


def _source_tensors(source: ModelSource, model: Any, replaced: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor of `model`, one at a time, read from `source` unless it is in `replaced`."""
    missing, aliases = files.stored_tensors(model), files.first_names(model)

    def absent(name: str) -> UserError:
        return UserError(
            f"{source.folder} has no {name} of the shape {list(missing[name].shape)}, which its config.json calls "
            "for; download or save the model again"
        )

    yield from ((name, value) for name, value in replaced.items() if missing.pop(name, None) is not None)
    wanted = {alias for alias, name in aliases.items() if name in missing}  # a file holds a tied tensor under either
    for alias, value in SourceWeights(source, model).read(wanted):
        if (name := aliases[alias]) in missing:
            if value.shape != missing[name].shape:
                raise absent(name)
            del missing[name]
            yield name, value
    for name, value in missing.items():  # a file may leave buffers out
        if value.is_meta:
            raise absent(name)
        yield name, value


def _in_buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Group tensors, closing each bucket with the one that takes its size in fp32 to `BUCKET_BYTES`."""
    remaining = iter(tensors)

    def fill() -> dict[str, Tensor]:
        bucket, size = {}, 0
        for name, value in remaining:
            bucket[name], size = value, size + 4 * value.numel()
            if size >= BUCKET_BYTES:
                break
        return bucket

    return iter(fill, {})


def source_buckets(source: ModelSource, model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield every tensor of `model` in buckets, with any adapter merged in. `model` gives only names and shapes."""
    return _in_buckets(_source_tensors(source, model, {}))


class TrainedModel(ABC):
    """What an export needs to know of a model, whether a checkpoint or a trainer has it.

    Attributes:
        model: the architecture of `config`, on the meta device.
        base: the name of the model that it stands on, whose weights then had the hash `digest`.
        overrides: the recipe's `hf_config_overrides`.
    """

    config: PreTrainedConfig
    model: Any
    lora: LoRAConfig
    scalar_head: bool
    base: str
    digest: str
    overrides: dict[str, Any]

    @abstractmethod
    def trained(self) -> dict[str, Tensor]:
        """Read all the trained tensors at once. This is meant for LoRA, where they are small."""

    def base_folder(self) -> Path:
        """Return the folder of the Hugging Face model under this one, after checking that it is still that model."""
        return require_unchanged(self.find_base(), self.digest).original().weights_folder

    def find_base(self) -> ModelSource:
        return locate(self.base)

    def merged(self) -> Iterator[dict[str, Tensor]]:
        """Yield the base's own weights in buckets, with the adapter added in fp32, however the trainer stored them."""
        base, trained = require_unchanged(self.find_base(), self.digest), self.trained()
        tensors = _source_tensors(base, self.model, trained)
        return _in_buckets((name, lora.merged(name, value, trained.get, self.lora)) for name, value in tensors)


class LiveModel(TrainedModel):
    """The model that a trainer holds. `base` is what its frozen weights were loaded from."""

    def __init__(
        self, trainer: Trainer, recipe: Recipe, config: PreTrainedConfig, base: ModelSource, digest: str
    ) -> None:
        self.trainer, self.config, self._base, self.base, self.digest = trainer, config, base, base.name, digest
        self.lora, self.overrides = recipe.policy.parallelism.lora_cfg, recipe.policy.hf_config_overrides
        self.scalar_head = recipe.scalar_head
        self.model = skeleton(config, scalar_head=self.scalar_head)

    def trained(self) -> dict[str, Tensor]:
        return self.trainer.trained()

    def find_base(self) -> ModelSource:
        return self._base


def export_trainer(
    trainer: Trainer,
    recipe: Recipe,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    start: ModelSource,
    digest: str,
    folder: Path,
) -> None:
    """Write a trainer's current model, with its tokenizer, in the form that the recipe's `checkpointing` asks for.

    The run began from `start`, and the base under its adapter, if it has one, then had the hash `digest`.
    """
    live = LiveModel(trainer, recipe, config, start.whole(), digest)
    dtype = _dtype(recipe.checkpointing.export_precision)
    with _atomic_folder(folder) as partial:
        if recipe.checkpointing.export_adapter_only:
            _write_adapter(partial, live, dtype)
        elif live.lora.enabled and (buckets := _merged_if_possible(live)):
            write_model(partial, live.model, config, buckets, live.base_folder, dtype)
        else:
            trainer.export(partial, dtype)
        write_companions(partial, tokenizer, start.companions, recipe.policy.tokenizer.chat_template_kwargs)


def _merged_if_possible(live: LiveModel) -> Iterator[dict[str, Tensor]] | None:
    try:
        return live.merged()
    except UserError as error:  # the run's result must not be lost over this
        logger.warning("The adapter is merged into the base as the trainer stores it, because %s", error)
        return None


def _dtype(precision: str | None) -> torch.dtype | None:
    if precision not in (None, *(known := get_args(ExportPrecision))):
        raise UserError(f"precision={precision} is not known; use one of {', '.join(known)}")
    return getattr(torch, precision) if precision else None


class SavedModel(TrainedModel):
    """Reads the model in a checkpoint, after checking the files against the manifest.

    `model` is the same architecture on the meta device, and is built if it is not given. `companions` is the folder
    with the tokenizer and the generation config. A model's own code in the checkpoint is `trusted` only if the caller
    and the checkpoint's recipe both have `trust_remote_code`.
    """

    def __init__(self, checkpoint: Path, model: Any = None, *, trust_remote_code: bool = False) -> None:
        if not (checkpoint / MANIFEST).exists():
            inside = sorted(path.name for path in checkpoint.glob("step_*"))
            advice = f"name one of {', '.join(inside)} in it" if inside else "name a step_N folder"
            raise UserError(f"{checkpoint} is not a checkpoint, as it has no {MANIFEST}; {advice}")
        info = open_checkpoint(checkpoint)
        self.companions, self._weights = checkpoint / "policy" / "tokenizer", checkpoint / "policy" / "weights"
        source = Checkpoint(str(checkpoint), "checkpoint", checkpoint)
        self.base, self.digest = source.recorded_base
        self.overrides: dict[str, Any] = info.recipe["policy"]["hf_config_overrides"]
        self.template_kwargs: dict[str, Any] | None = info.recipe["policy"]["tokenizer"]["chat_template_kwargs"]
        self.lora = LoRAConfig.model_validate(info.recipe["policy"]["dtensor_cfg"]["lora_cfg"])
        self.scalar_head = RECIPES[info.algorithm].scalar_head
        self.trusted: bool = info.recipe["policy"]["trust_remote_code"] and trust_remote_code
        self.config = source.read_config(trusted=self.trusted)
        quantization.forget(self.config)  # the saved tensors are plain, whatever an earlier version copied here
        self.model = model or skeleton(self.config, scalar_head=self.scalar_head)
        self._stored = shards.stored(self._weights)

    def trained(self) -> dict[str, Tensor]:
        return shards.read_whole(self._weights, self._stored, self._stored)

    def buckets(self) -> Iterator[dict[str, Tensor]]:
        """Yield every tensor of the model, in buckets, with any LoRA adapter merged in."""
        if self.lora.enabled:
            return self.merged()
        groups = shards.bucketed({name: tensor.nbytes for name, tensor in self._stored.items()}, BUCKET_BYTES)
        return (shards.read_whole(self._weights, self._stored, names) for names in groups)


def export_checkpoint(
    checkpoint: Path, folder: Path, *, merge: bool = False, precision: str | None = None, model: Any = None
) -> None:
    """Export a checkpoint to a new folder. A LoRA one becomes a PEFT adapter or, with `merge`, a whole model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is already there and not empty; name a new folder")
    dtype, saved = _dtype(precision), SavedModel(checkpoint, model, trust_remote_code=True)
    with _atomic_folder(folder.absolute()) as partial:
        if saved.lora.enabled and not merge:
            _write_adapter(partial, saved, dtype)
        else:
            write_model(partial, saved.model, saved.config, saved.buckets(), saved.base_folder, dtype)
        for file in saved.companions.rglob("*"):
            if file.is_file():
                (target := partial / file.relative_to(saved.companions)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)
        # A checkpoint of an earlier version has its base's generation config as it was.
        tokenizer = read_tokenizer(saved.companions, offline=True, trusted=saved.trusted)
        add_end_tokens(partial, checkpoint / "policy" / "weights", tokenizer, saved.template_kwargs)


def _write_adapter(folder: Path, saved: TrainedModel, dtype: torch.dtype | None) -> None:
    if saved.overrides:
        logger.warning("An adapter cannot hold policy.hf_config_overrides; load its base with %s", saved.overrides)
    if (Path(saved.base).expanduser() / MANIFEST).exists():
        logger.warning(
            "The adapter's base is the checkpoint %s, which PEFT can load only once it is exported.", saved.base
        )
    trained = in_dtype(saved.trained(), dtype)
    if refused := sorted(filter(None, {lora.why_unfit(saved.model, layer) for layer in lora.adapted(trained)})):
        logger.warning("This checkpoint adapts layers that are unfit for LoRA: %s.", "; ".join(refused))
    towered = saved.model.config.model_type != saved.config.model_type
    tensors, config = peft.as_stored(saved.model, trained, saved.lora, may_have_tower=towered)
    save_tensors(tensors, folder / "adapter_model.safetensors")
    config |= {"task_type": "SEQ_CLS" if saved.scalar_head else "CAUSAL_LM", "base_model_name_or_path": saved.base}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
