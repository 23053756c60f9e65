"""The weights that training starts from: those in the Hugging Face files, and new ones for what they do not hold."""

import logging
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.cluster import progress
from nemo_rl.errors import UserError
from nemo_rl.models import files, lora, quantization
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.loading import model_folder, require_weights_on_hub, skeleton
from nemo_rl.models.tensor_files import StoredTensor
from nemo_rl.training.spec import ModelSpec

logger = logging.getLogger(__name__)

# Buffers that older versions of transformers stored, and that a model now computes.
_COMPUTED = r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"
_TOWERS = r"^(model\.)?(vision|visual|audio|multi_modal|vqmodel)"


def check_weights(spec: ModelSpec) -> None:
    """Raise if the model's files cannot be loaded, as far as that shows without downloading or reading a tensor."""
    policy = spec.policy
    if Path(policy.model_name).expanduser().is_dir():
        InitialWeights(spec).check()
    else:
        require_weights_on_hub(policy.model_name, policy.key("model_name"))


def fetch_weights(spec: ModelSpec) -> None:
    """Download a model from the Hub, and make the checks for which `check_weights` did not have its files."""
    if not Path(spec.policy.model_name).expanduser().is_dir():
        InitialWeights(spec).check()


class InitialWeights:
    """Reads a model's starting weights one tensor at a time, so that no process holds them all."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._folder = spec, model_folder(spec.policy.model_name, spec.policy.key("model_name"))
        self._stored = files.open_weights(self._folder)
        self._model = skeleton(spec.config, scalar_head=spec.scalar_head)
        self._buffers = dict(self._model.named_buffers())
        by_tensor: dict[int, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            by_tensor.setdefault(id(parameter), []).append(name)
        self._tied = {name: names for names in by_tensor.values() for name in names}

    def read(self, wanted: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield (name, full tensor) for each name in `wanted`, whose values give the expected shapes.

        A buffer that no file holds is left out.
        """
        return self._read(self._stored, wanted)

    def check(self) -> None:
        """Load the model on the meta device, to raise as `read` would. Warn of what is not used as it is stored."""
        empty = {k: replace(t, read=partial(torch.empty, t.shape, device="meta")) for k, t in self._stored.items()}
        list(self._read(empty, files.stored_tensors(self._model)))
        subject = f"{self._spec.policy.key('model_name')}={self._spec.policy.model_name}"
        policy = self._spec.policy
        if (formats := quantization.formats(self._folder)) and not policy.dequantize_base_checkpoint:
            adapted = policy.parallelism.lora_cfg.enabled
            if not (adapted and BaseStorage.of(policy, self._spec.config, torch.float32).prequantized):
                logger.warning(
                    "%s is quantised (%s). It is dequantised as it is read; %s=true asks for that, with no warning.",
                    *(subject, min(formats), policy.key("dequantize_base_checkpoint")),
                )
        towers = [_TOWERS] * (type(self._model.config) is not type(self._spec.config))
        expected = "|".join([_COMPUTED, *towers, *(self._model._keys_to_ignore_on_load_unexpected or ())])
        if unused := [key for key in files.unused_keys(self._model, self._stored) if not re.search(expected, key)]:
            logger.warning(
                "%s has %d tensor(s) that a `%s` of its config does not use, such as %s. They have no effect here; if "
                "they should, mend its config.json.",
                *(subject, len(unused), type(self._model).__name__, ", ".join(sorted(unused)[:3])),
            )
        if (self._folder / "adapter_config.json").exists():
            logger.warning("%s also has a PEFT adapter, which is not applied; merge it first to use it.", subject)

    def _read(self, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        aliases = {alias for name in wanted for alias in self._tied.get(name, [name])}  # a file holds any of them
        missing, first_of_tied = dict(wanted), {}
        for stored, whole in files.read_weights(tensors, self._model, aliases):
            names = self._tied.get(stored, [stored])
            first = first_of_tied.setdefault(names[0], stored)  # read again if need be, so that it does not stay mapped
            compared = first != stored and not whole.is_meta
            if compared and not torch.equal(next(files.read_weights(tensors, self._model, [first]))[1], whole):
                raise UserError(
                    f"{self._folder}: the config ties {' and '.join(names)}, but the files hold different values for "
                    f"them; set {self._spec.policy.key('hf_config_overrides')}.tie_word_embeddings=false"
                )
            for name in filter(missing.__contains__, names):
                if whole.shape != (shape := missing.pop(name).shape):
                    raise UserError(
                        f"{self._folder}: {stored} has the shape {list(whole.shape)}, but the config gives "
                        f"{list(shape)}; check {self._spec.policy.key('hf_config_overrides')}"
                    )
                yield name, whole
            progress.tick()
        for name, tensor in missing.items():
            if name not in self._buffers:
                yield name, self._new(name, tensor.shape)

    def _new(self, name: str, shape: torch.Size) -> Tensor:
        """Initialise an adapter or a scalar head. The value depends on the seed and name, not on the layout."""
        spec = self._spec
        generator = torch.Generator().manual_seed(zlib.crc32(f"{spec.seed} {name}".encode()))
        if lora.is_adapter(name):
            config = spec.policy.parallelism.lora_cfg
            return lora.initial_value(self._model, name, shape, config, generator, nonzero=spec.random_adapters)
        if spec.scalar_head and name.startswith("score."):
            return torch.randn(shape, generator=generator) / (shape[-1] + 1)
        raise UserError(f"{spec.policy.key('model_name')}={spec.policy.model_name}: its files lack {name}")
