"""Exports a live trainer or a checkpoint to a folder that transformers or PEFT can load.

Weights are streamed in buckets, which are dicts of tensors of limited total size, so the model is never all in memory.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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
from nemo_rl.config.schema.recipe import Recipe
from nemo_rl.data.chat.tokenizer import processor_of, read_tokenizer
from nemo_rl.errors import RunError, UserError
from nemo_rl.models import files, lora, mtp, peft, quantization
from nemo_rl.models.loading import skeleton
from nemo_rl.models.source import Checkpoint, ModelSource, require_unchanged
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
    temporary = folder.with_name(f".tmp_{folder.name}")
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        temporary.mkdir(parents=True)
        yield temporary
        durable.publish(temporary, folder)
    except (UserError, RunError):
        raise
    except Exception as error:  # safetensors and tokenizers each have their own exception for a full disk
        raise RunError(f"the model could not be written to {folder}: {error}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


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


@dataclass(frozen=True)
class TrainedModel:
    """What an export needs to know of a model, whether a checkpoint or a trainer has it.

    Attributes:
        model: the architecture of `config`, on the meta device.
        overrides: the recipe's `hf_config_overrides`.
        base_name: the name of the model that it stands on.
        base: finds that model, and raises if it no longer has the weights that training started from.
        trained: reads all the trained tensors at once. This is meant for LoRA, where they are small.
    """

    config: PreTrainedConfig
    model: Any
    scalar_head: bool
    overrides: dict[str, Any]
    base_name: str
    base: Callable[[], ModelSource]
    trained: Callable[[], dict[str, Tensor]]

    def base_folder(self) -> Path:
        """Return the folder of the Hugging Face model under this one."""
        return self.base().original().weights_folder

    def merged(self, adapters: LoRAConfig) -> Iterator[dict[str, Tensor]]:
        """Yield the base's own weights in buckets, with the adapter added in fp32, however the trainer stored them."""
        base, trained = self.base(), self.trained()
        tensors = _source_tensors(base, self.model, trained)
        return _in_buckets((name, lora.merged(name, value, trained.get, adapters)) for name, value in tensors)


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
    policy, base, dtype = recipe.policy, start.whole(), _dtype(recipe.checkpointing.export_precision)
    model, adapters = skeleton(config, scalar_head=recipe.scalar_head), policy.parallelism.lora_cfg
    checked = partial(require_unchanged, base, digest)
    live = TrainedModel(
        config, model, recipe.scalar_head, policy.hf_config_overrides, base.name, checked, trainer.trained
    )
    with _atomic_folder(folder) as target:
        if recipe.checkpointing.export_adapter_only:
            _write_adapter(target, live, adapters, dtype)
        elif adapters.enabled and (buckets := _merged_if_possible(live, adapters)):
            write_model(target, model, config, buckets, live.base_folder, dtype)
        else:
            trainer.export(target, dtype)
        write_companions(target, tokenizer, start.companions, policy.tokenizer.chat_template_kwargs)


def _merged_if_possible(live: TrainedModel, adapters: LoRAConfig) -> Iterator[dict[str, Tensor]] | None:
    try:
        return live.merged(adapters)
    except UserError as error:  # the run's result must not be lost over this
        logger.warning("The adapter is merged into the base as the trainer stores it, because %s", error)
        return None


def _dtype(precision: str | None) -> torch.dtype | None:
    if precision not in (None, *(known := get_args(ExportPrecision))):
        raise UserError(f"precision={precision} is not known; use one of {', '.join(known)}")
    return getattr(torch, precision) if precision else None


def export_checkpoint(
    checkpoint: Path, folder: Path, *, merge: bool = False, precision: str | None = None, model: Any = None
) -> None:
    """Export a checkpoint to a new folder. A LoRA one becomes a PEFT adapter or, with `merge`, a whole model.

    `model` is its architecture on the meta device, and is built if it is not given. A model's own code is run if the
    checkpoint's recipe has `trust_remote_code`.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is already there and not empty; name a new folder")
    dtype = _dtype(precision)
    if not (checkpoint / MANIFEST).exists():
        inside = sorted(path.name for path in checkpoint.glob("step_*"))
        advice = f"name one of {', '.join(inside)} in it" if inside else "name a step_N folder"
        raise UserError(f"{checkpoint} is not a checkpoint, as it has no {MANIFEST}; {advice}")
    policy, source = open_checkpoint(checkpoint).recipe["policy"], Checkpoint(str(checkpoint), "checkpoint", checkpoint)
    config, weights, companions = source.read_config(trusted=True), source.weights_folder, Path(source.tokenizer)
    quantization.forget(config)  # the saved tensors are plain, whatever an earlier version copied here
    model, stored = model or skeleton(config, scalar_head=source.scalar_head), shards.stored(weights)
    model = mtp.with_mtp_layers(model, len(mtp.prefixes(stored)))
    read = partial(shards.read_whole, weights, stored)
    base = source.recorded_base[0], source.checked_base
    saved = TrainedModel(config, model, source.scalar_head, policy["hf_config_overrides"], *base, partial(read, stored))
    with _atomic_folder(folder.absolute()) as target:
        if source.lora and not merge:
            _write_adapter(target, saved, source.lora, dtype)
        else:
            groups = shards.bucketed({name: tensor.nbytes for name, tensor in stored.items()}, BUCKET_BYTES)
            buckets = saved.merged(source.lora) if source.lora else map(read, groups)
            write_model(target, model, config, buckets, saved.base_folder, dtype)
        for file in filter(Path.is_file, companions.rglob("*")):
            (copy := target / file.relative_to(companions)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        # A checkpoint of an earlier version has its base's generation config as it was.
        tokenizer = read_tokenizer(companions, offline=True, trusted=policy["trust_remote_code"])
        add_end_tokens(target, weights, tokenizer, policy["tokenizer"]["chat_template_kwargs"])


def _write_adapter(folder: Path, saved: TrainedModel, adapters: LoRAConfig, dtype: torch.dtype | None) -> None:
    if saved.overrides:
        logger.warning("An adapter cannot hold policy.hf_config_overrides; load its base with %s", saved.overrides)
    if (Path(saved.base_name).expanduser() / MANIFEST).exists():
        logger.warning(
            "The adapter's base is the checkpoint %s, which PEFT can load only once it is exported.", saved.base_name
        )
    trained = in_dtype(saved.trained(), dtype)
    if refused := sorted(filter(None, {lora.why_unfit(saved.model, layer) for layer in lora.adapted(trained)})):
        logger.warning("This checkpoint adapts layers that are unfit for LoRA: %s.", "; ".join(refused))
    towered = saved.model.config.model_type != saved.config.model_type
    tensors, config = peft.as_stored(saved.model, trained, adapters, may_have_tower=towered)
    save_tensors(tensors, folder / "adapter_model.safetensors")
    config |= {"task_type": "SEQ_CLS" if saved.scalar_head else "CAUSAL_LM", "base_model_name_or_path": saved.base_name}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
