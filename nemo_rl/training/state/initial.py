"""The weights that training starts from: those in the model's files, and new ones for what they do not hold."""

import logging
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nemo_rl.cluster import progress
from nemo_rl.errors import UserError
from nemo_rl.models import files, lora, mtp, quantization
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.loading import require_weights_on_hub, skeleton
from nemo_rl.models.source import PeftAdapter, source_of
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.source_weights import SourceWeights

logger = logging.getLogger(__name__)

# Buffers that older versions of transformers stored, and that a model now computes.
_COMPUTED = r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"
_TOWERS = r"^(model\.)?(vision|visual|audio|multi_modal|vqmodel)"


def check_weights(spec: ModelSpec) -> None:
    """Raise if the model's files cannot be loaded, as far as that shows without downloading a model or reading one."""
    source = source_of(spec.policy)
    if (whole := source.whole()).is_local:
        return InitialWeights(spec).check()
    require_weights_on_hub(whole.name, whole.key)
    if source.lora:
        _ = SourceWeights(source, skeleton(spec.config, scalar_head=spec.scalar_head), empty=True).adapter


def fetch_weights(spec: ModelSpec) -> None:
    """Download a model from the Hub, and make the checks for which `check_weights` did not have its files."""
    if not source_of(spec.policy).whole().is_local:
        InitialWeights(spec).check()


def _architecture(spec: ModelSpec) -> Any:
    if spec.scalar_head and spec.mtp_layers:
        raise UserError(f"{spec.policy.key('megatron_cfg')}.mtp_num_layers: this model predicts no tokens; set it to 0")
    return mtp.with_mtp_layers(skeleton(spec.config, scalar_head=spec.scalar_head), spec.mtp_layers)


class InitialWeights:
    """Reads a model's starting weights one tensor at a time, so that no process holds them all.

    An adapter that the model starts from is merged into its base, unless it is to be trained further.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._source = spec, source_of(spec.policy)
        self._folder = self._source.whole().weights_folder
        self._model = _architecture(spec)
        self._weights = SourceWeights(self._source, self._model)
        self._merge = spec.frozen or not spec.policy.parallelism.lora_cfg.enabled
        self._buffers = dict(self._model.named_buffers())
        by_tensor: dict[int, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            by_tensor.setdefault(id(parameter), []).append(name)
        self._tied = {name: names for names in by_tensor.values() for name in names}

    def read(self, wanted: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield (name, full tensor) for each name in `wanted`, whose values give the expected shapes.

        A buffer that no file holds is left out.
        """
        return self._read(self._weights, wanted)

    def check(self) -> None:
        """Load the model on the meta device, to raise as `read` would. Warn of what is not used as it is stored."""
        empty = SourceWeights(self._source, self._model, empty=True)
        list(self._read(empty, files.stored_tensors(self._model)))
        subject = f"{self._spec.policy.key('model_name')}={self._spec.policy.model_name}"
        policy = self._spec.policy
        if (formats := quantization.formats(self._folder)) and not policy.dequantize_base_checkpoint:
            adapted = policy.parallelism.lora_cfg.enabled
            if not (adapted and BaseStorage.of(policy, self._spec.config, torch.float32).prequantized):
                logger.warning("%s is quantised (%s). It is dequantised as it is read.", subject, min(formats))
        towers = [_TOWERS] * (type(self._model.config) is not type(self._spec.config))
        expected = "|".join([_COMPUTED, *towers, *(self._model._keys_to_ignore_on_load_unexpected or ())])
        unused = empty.unused_keys()
        predictors = mtp.prefixes([*unused, *self._model.state_dict()])
        if unused := [key for key in unused if not (re.search(expected, key) or key.startswith(predictors))]:
            logger.warning(
                "%s has %d tensor(s) that a `%s` of its config does not use, such as %s. They have no effect here; if "
                "they should, mend its config.json.",
                *(subject, len(unused), type(self._model).__name__, ", ".join(sorted(unused)[:3])),
            )
        if (self._folder / "adapter_config.json").exists() and not self._source.lora:
            logger.warning("%s also has a PEFT adapter, which is not applied; move it to a folder of its own.", subject)
        if isinstance(self._source, PeftAdapter) and (revision := self._source.settings.get("revision")):
            logger.warning("%s was trained on the revision %s of its base, and gets the newest.", subject, revision)

    def _read(self, weights: SourceWeights, wanted: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        aliases = {alias for name in wanted for alias in self._tied.get(name, [name])}  # a file holds any of them
        missing, first_of_tied = dict(wanted), {}
        for stored, whole in weights.read(aliases, merge=self._merge):
            names = self._tied.get(stored, [stored])
            first = first_of_tied.setdefault(names[0], stored)  # read again if need be, so that it does not stay mapped
            compared = first != stored and not whole.is_meta
            if compared and not torch.equal(next(weights.read([first], merge=self._merge))[1], whole):
                raise UserError(
                    f"{self._folder}: the config ties {' and '.join(names)}, but the files hold different values for "
                    f"them; set {self._spec.policy.key('hf_config_overrides')}.tie_word_embeddings=false"
                )
            for name in filter(missing.__contains__, names):
                if whole.shape != (shape := missing.pop(name).shape):
                    raise UserError(
                        f"{self._source.folder}: {stored} has the shape {list(whole.shape)}, but the config gives "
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
        lack = f"{spec.policy.key('model_name')}={spec.policy.model_name}: its files lack {name}"
        if name.startswith(mtp.prefixes(self._model.state_dict())):
            lack += f", of an MTP layer; set {spec.policy.key('megatron_cfg')}.mtp_num_layers=0"
        raise UserError(lack)
