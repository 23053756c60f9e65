"""The weights that training starts from: those in the Hugging Face files, and new ones for what they do not hold."""

import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from nemo_rl.cluster import progress
from nemo_rl.errors import UserError
from nemo_rl.models import files, lora
from nemo_rl.models.loading import model_folder, skeleton
from nemo_rl.training.spec import ModelSpec


class InitialWeights:
    """Reads a model's starting weights one tensor at a time, so that no process holds them all."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._folder = spec, model_folder(spec.policy.model_name)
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
        aliases = {alias for name in wanted for alias in self._tied.get(name, [name])}  # a file holds any of them
        missing, first_of_tied = dict(wanted), {}
        for stored, whole in files.read_weights(self._folder, self._model, aliases):
            names = self._tied.get(stored, [stored])
            if len(names) > 1 and not torch.equal(first_of_tied.setdefault(names[0], whole), whole):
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
            if name.endswith("lora_B") and not spec.random_adapters:
                return torch.zeros(shape)
            value = lora.random_value(shape, spec.policy.parallelism.lora_cfg, generator)
            return value * (0.1 if "lora_B" in name else 1)
        if spec.scalar_head and name.startswith("score."):
            return torch.randn(shape, generator=generator) / (shape[-1] + 1)
        raise UserError(f"{spec.policy.key('model_name')}={spec.policy.model_name}: {self._folder} lacks {name}")
