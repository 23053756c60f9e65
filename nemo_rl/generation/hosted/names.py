"""Gives a refit's tensors the names and form that an engine expects, which are those of the model's published files."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedConfig

from nemo_rl.models import files


class PublishedNames:
    """Converts tensors of `trained`, the model that the trainer builds from `config`.

    That may be only the language model of what `config` describes, as for Qwen3.5 without images. An engine builds the
    whole, in which `model.layers` is `model.language_model.layers`.
    """

    def __init__(self, config: PreTrainedConfig, trained: Any) -> None:
        self._model, self._prefixes = trained, {}
        if type(trained.config) is not type(config):
            with torch.device("meta"):
                self._model = AutoModelForImageTextToText.from_config(copy.deepcopy(config), trust_remote_code=False)
            self._prefixes = dict(zip(_parts(trained), _parts(self._model), strict=True))
        with torch.no_grad():
            keys = files.as_stored(self._model, files.stored_tensors(self._model))
        self._joined = {name: group.names for group in files.sources(self._model, keys) for name in group.names}
        self._held: dict[str, Tensor] = {}

    def begin(self) -> None:
        """Forget what an abandoned refit has left."""
        self._held = {}

    def convert(self, bucket: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a bucket. Tensors that the files store as one are held back until the last of them has come."""
        self._held |= {self._in_whole(name): tensor for name, tensor in bucket.items()}
        ready = [name for name in self._held if all(other in self._held for other in self._joined.get(name, ()))]
        return files.as_stored(self._model, {name: self._held.pop(name) for name in ready})

    def _in_whole(self, name: str) -> str:
        moved = (new + name.removeprefix(old) for old, new in self._prefixes.items() if name.startswith(old))
        return next(moved, name)


def _parts(model: Any) -> list[str]:
    """The prefixes of the names in the model's decoder, which holds its embedding, and in its head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()].rpartition(".")[0] + ".", names[model.get_output_embeddings()] + "."]
