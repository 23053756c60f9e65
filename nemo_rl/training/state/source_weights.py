"""Reads the weights that a `ModelSource` stands for, under the names of the model that is built."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.models import files, lora, peft
from nemo_rl.models.loading import decoder_layers
from nemo_rl.models.source import Checkpoint, ModelSource, PeftAdapter
from nemo_rl.models.tensor_files import StoredTensor
from nemo_rl.training.state import shards

_READ_BYTES = 1 << 28
_OTHER_PARTS = re.compile(r"(^|\.)(lm_head|embed_out|score|vision\w*|visual|audio\w*|multi_modal\w*|embed_vision)\.")
"""The parts that a model may be built without: a tower, and the other kind of head."""


class SourceWeights:
    """Reads one tensor at a time. `model` is on the meta device, and has no adapters.

    An `empty` one reads only headers and gives meta tensors, which shows the same faults.
    """

    def __init__(self, source: ModelSource, model: Any, *, empty: bool = False) -> None:
        self._source, self._model, self._empty = source, model, empty
        self._first_names = files.first_names(model)

    def read(self, names: Collection[str], *, merge: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield those of these `state_dict` names that the files hold, a tied tensor under any of its names.

        An adapter is added to its weight or, without `merge`, is among the tensors that can be named.
        """
        copies = {name: original for name, original in self._untied().items() if name in names}
        for name, original in copies.items():
            yield from ((name, value) for _, value in self._read([original], merge))
        yield from self._read({name for name in names if name not in copies}, merge)

    def _untied(self) -> dict[str, str]:
        """If the model has an embedding and a head where the files have one for both, map the other to that one."""
        paths = {module: f"{path}.weight" for path, module in self._model.named_modules()}
        pair = [paths.get(own, "") for own in (self._model.get_input_embeddings(), self._model.get_output_embeddings())]
        if not all(self._first_names.get(name) == name for name in pair) or not self._source.ties_embeddings:
            return {}
        return {name: other for name, other in (pair, pair[::-1]) if name not in self._own and other in self._own}

    def _read(self, names: Collection[str], merge: bool) -> Iterator[tuple[str, Tensor]]:
        source = self._source
        if not isinstance(source, Checkpoint | PeftAdapter):
            yield from files.read_weights(self._stored, self._model, names)
            return
        if source.lora:
            own = [(name, value) for name, value in self.adapter.items() if name in names]
        else:
            own = self._from_shards([name for name in names if name in self._own])
        rest = {name for name in names if name in self._first_names and self._first_names[name] not in self._own}
        if not source.lora:  # it needs its base only for a part that its run did not build, such as a vision tower
            rest = {name for name in rest if not name.startswith("score.")}
            rest = rest if any(name in rest for name, _ in self._model.named_parameters()) else set()
        adapted = source.lora if merge and not self._empty else None
        for name, value in chain(own, self.base.read(rest) if rest else ()):
            yield name, lora.merged(name, value, self.adapter.get, adapted) if adapted else value

    def _from_shards(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for bucket in shards.bucketed({name: self._shards[self._own[name]].nbytes for name in names}, _READ_BYTES):
            keys = [self._own[name] for name in bucket]
            values = self._shards if self._empty else shards.read_whole(self._source.weights_folder, self._shards, keys)
            yield from ((name, values[key]) for name, key in zip(bucket, keys, strict=True))

    @cached_property
    def base(self) -> "SourceWeights":
        return SourceWeights(self._source.checked_base(), self._model, empty=self._empty)

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        """The tensors of a model or of a PEFT adapter, by key."""
        source = self._source
        stored = source.stored if isinstance(source, PeftAdapter) else files.open_weights(source.weights_folder)
        if not self._empty:
            return stored
        return {key: replace(own, read=partial(torch.empty, own.shape, device="meta")) for key, own in stored.items()}

    @cached_property
    def _shards(self) -> dict[str, Tensor]:
        return shards.stored(self._source.weights_folder)

    @cached_property
    def _own(self) -> dict[str, str]:
        """The names of the model's tensors that these files hold whole, each with its key if they are shards."""
        if self._source.lora:
            return {name: "" for name in self.adapter if not lora.is_adapter(name)}
        if isinstance(self._source, Checkpoint):
            return {self._first_names[name]: key for key, name in peft.own_names(self._model, self._shards).items()}
        return {name: "" for group in files.sources(self._model, self._stored) for name in group.names}

    @cached_property
    def _adapter_and_others(self) -> tuple[dict[str, Tensor], list[str]]:
        if isinstance(source := self._source, PeftAdapter):
            stored = {key: tensor.read() for key, tensor in self._stored.items()}
            return peft.as_loaded(self._model, stored, source.settings.get("target_parameters") or ())
        stored = self._shards if self._empty else shards.read_whole(source.weights_folder, self._shards, self._shards)
        return peft.renamed(self._model, stored)

    @cached_property
    def adapter(self) -> dict[str, Tensor]:
        """All that an adapter holds for this model: its matrices, and the tensors that replace those of its base."""
        (tensors, others), source = self._adapter_and_others, self._source
        assert source.lora
        depth = len(decoder_layers(self._model))  # an override may have cut off the later layers
        cut = [key for key in others if (layer := re.search(r"\.(\d+)\.", key)) and int(layer[1]) >= depth]
        foreign = [key for key in others if key not in cut and not _OTHER_PARTS.search(key)]
        if (
            misfit := next(iter(foreign), None)
            or lora.misfit(self._model, tensors, source.lora)
            or (not tensors and "all")
        ):
            raise UserError(
                f"{source.subject} does not fit its base, {source.base.name}, at {misfit}; name the right base in it, "
                "or load it in the current version of PEFT and save it again"
            )
        return tensors

    def unused_keys(self) -> list[str]:
        """Return the keys that the model does not read, other than those of a head that it has replaced."""
        if self._source.lora:
            own = [*self._adapter_and_others[1], *self.base.unused_keys()]
        elif isinstance(self._source, Checkpoint):
            own = [key for key in self._shards if key not in self._own.values()]
        else:
            return files.unused_keys(self._model, self._stored)
        return [key for key in own if not re.search(r"(^|\.)(lm_head|embed_out|score)\.", key)]
