"""Writes a model and a tokenizer that a user passed as objects to a folder, from which a run reads them like any other.

Workers, engines, the reference model and exports all read a model's files, so nothing else knows of the objects.
"""

import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from nemo_rl import durable
from nemo_rl.checkpoints.format import TrainingInfo
from nemo_rl.data.chat.tokenizer import read_tokenizer
from nemo_rl.data.hub import first_line, why_unreachable
from nemo_rl.errors import UserError
from nemo_rl.models.download import PROCESSOR_FILES
from nemo_rl.models.source import PASSED_MODEL

logger = logging.getLogger(__name__)

_REBUILT = ("torch", "transformers", "transformers_modules", "timm")
"""The packages whose modules a model gets again when it is built from its config."""
_NOT_IDENTITY = {"_name_or_path", "architectures", "dtype", "transformers_version", "_from_model_config", "use_cache"}
"""Keys of a config that loading or saving changes."""


class PassedModel:
    """The files of a model, a tokenizer or both. With `needs_tokenizer`, a model that comes alone gets its own.

    `trusted` allows that tokenizer to be a class of the model's own repository.
    """

    def __init__(self, model: Any, tokenizer: Any, *, needs_tokenizer: bool, trusted: bool) -> None:
        if model is not None:
            _check(model)
        if tokenizer is None and needs_tokenizer:
            tokenizer = _tokenizer_of(model, trusted)
        if not isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None):
            raise UserError(f"tokenizer is a {type(tokenizer).__name__}; pass a tokenizer or processor of transformers")
        self._model: Any = model
        self._tokenizer: Any = tokenizer

    @contextmanager
    def temporary(self, parent: Path | None) -> Iterator[Path]:
        """Yield the files in a new folder in `parent`, which is removed after the block."""
        with _writing(parent):
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            temporary = tempfile.TemporaryDirectory(prefix=".passed_", dir=parent, ignore_cleanup_errors=True)
        with temporary as folder:
            self._write(Path(folder))
            yield Path(folder)

    @contextmanager
    def lasting(self, root: Path, *, always: bool = False) -> Iterator[Path]:
        """Yield the files in a folder of `root` that is named by their content.

        It stays after the block if a checkpoint in `root` needs it, or `always`.
        """
        folder = root / f"{'tokenizer_' if self._model is None else PASSED_MODEL}{self._digest()}"
        if self._model is not None:
            _require_same_start(folder)
        if is_new := not folder.is_dir():
            with self.temporary(root) as partial, _writing(root):
                partial.chmod(root.stat().st_mode)
                durable.publish(partial, folder)
        try:
            yield folder
        finally:
            needed = any(_base_of(step) == folder.name or self._model is None for step in root.glob("step_*"))
            if is_new and not (always or needed):
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, folder: Path) -> None:
        logger.info("Writing the objects that were passed to %s", folder.parent)
        with _writing(folder.parent):
            for part in (self._model, self._tokenizer):
                if part is not None:
                    part.save_pretrained(folder)
        if hasattr(getattr(self._model, "config", None), "vision_config"):
            _copy_processor(self._model.name_or_path, folder)

    def _digest(self) -> str:
        """Hash all the weights and the settings. A tokenizer's files would not do, as using it changes them."""
        digest, settings = hashlib.sha256(), []
        if (model := self._model) is not None:
            settings += [own.to_dict() for own in (model.config, getattr(model, "generation_config", None)) if own]
            for name, tensor in model.state_dict().items():
                settings.append([name, tensor.shape, tensor.dtype])
                digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        if (whole := self._tokenizer) is not None:
            text, images = getattr(whole, "tokenizer", whole), getattr(whole, "image_processor", None)
            settings += [text.get_vocab(), text.special_tokens_map, whole.chat_template, images and images.to_dict()]
        digest.update(json.dumps([_identifying(part) for part in settings], sort_keys=True, default=str).encode())
        return digest.hexdigest()[:12]


def _identifying(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {str(name): _identifying(value) for name, value in values.items() if name not in _NOT_IDENTITY}


def _check(model: Any) -> None:
    """Refuse a model that its files would not describe, and warn of what a run does not take over."""
    if hasattr(model, "peft_config") and any(type(m).__module__.startswith("peft.") for m in model.modules()):
        raise UserError(
            "model has PEFT adapters. To train new ones, pass its base and set policy.dtensor_cfg.lora_cfg; "
            "to train them further, or to evaluate it, pass the folder that its `save_pretrained` writes; "
            "or pass `model.merge_and_unload()`"
        )
    if not isinstance(model, PreTrainedModel):
        raise UserError(
            f"model is a {type(model).__name__}; pass a model of transformers, without a wrapper such as "
            "`torch.compile`'s, or a Hub name or a folder"
        )
    if getattr(model, "is_quantized", False) or any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("model is quantised, or its weights are not all in memory; pass its Hub name or folder instead")
    for name, module in model.named_modules():
        if type(module).__module__.partition(".")[0] not in _REBUILT:
            raise UserError(
                f"{'.'.join(filter(None, ['model', name]))} is a {type(module).__name__}, which would be lost: workers "
                "build the model from its config and weights. Pass a model with transformers' own modules"
            )
    if 0 < sum(parameter.requires_grad for parameter in model.parameters()) < len(list(model.parameters())):
        logger.warning("Some of the model's parameters have requires_grad=False, which a run does not follow.")
    if model.device.type != "cpu":
        logger.warning("The run has its own copy of the model; `model.cpu()` would free %s for it.", model.device)


def _tokenizer_of(model: Any, trusted: bool) -> PreTrainedTokenizerBase:
    if not (name := model.name_or_path):
        raise UserError("model was not loaded from a folder or the Hub, so its tokenizer is not known; pass tokenizer=")
    try:
        offline = Path(name).is_dir() or bool(why_unreachable(name, "model", "model"))
        return read_tokenizer(name, offline=offline, trusted=trusted)
    except Exception as error:
        raise UserError(f"the tokenizer of {name} cannot be loaded ({first_line(error)}); pass tokenizer=") from error


def _copy_processor(name: str, folder: Path) -> None:
    """Add the image processor of the folder or Hub model `name`, unless `folder` has one."""
    if name and not any((folder / file).exists() for file in PROCESSOR_FILES):
        for file in (*PROCESSOR_FILES, "chat_template.json"):
            with suppress(Exception):  # a model has only some of them, and a run that lacks one says so
                shutil.copyfile(Path(name, file) if Path(name).is_dir() else hf_hub_download(name, file), folder / file)


def _base_of(checkpoint: Path) -> str:
    """Return the last part of the name of the model that a checkpoint's run started from."""
    with suppress(OSError, ValueError, TypeError, KeyError):  # the store reports a damaged one
        return Path(TrainingInfo.read(checkpoint).recipe["policy"]["model_name"]).name
    return ""


def _require_same_start(folder: Path) -> None:
    """A resume compares only samples of the weights, which would miss a small change that was made in memory."""
    for checkpoint in folder.parent.glob("step_*"):
        if (base := _base_of(checkpoint)).startswith(PASSED_MODEL) and base != folder.name:
            raise UserError(
                f"the model or tokenizer that was passed differs from what {checkpoint} started from, which is in "
                f"{folder.with_name(base)}; pass that, or choose another checkpointing.checkpoint_dir"
            )


@contextmanager
def _writing(parent: Path | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # safetensors and tokenizers each have their own exception for a full disk
        why = " ".join(str(error).split())[:400]
        raise UserError(f"the model or tokenizer that was passed could not be written in {parent}: {why}") from error
