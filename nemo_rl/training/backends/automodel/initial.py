"""Fills a rank's part of a model from the Hugging Face files, and makes the weights that they do not hold."""

import zlib
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from nemo_rl.cluster import progress
from nemo_rl.errors import UserError
from nemo_rl.models import files, lora
from nemo_rl.models.loading import skeleton
from nemo_rl.models.parallel.local import local
from nemo_rl.training.backends.automodel.part import Part
from nemo_rl.training.spec import ModelSpec


@torch.no_grad()
def read_initial_weights(
    part: Part, spec: ModelSpec, folder: Path, head_name: str, tied: tuple[str, str] | None
) -> None:
    """Read each tensor whole, and keep this rank's shard of it."""
    aliases = dict(part.model.named_parameters(remove_duplicate=False))
    wanted = {name: [tensor] for name, tensor in (aliases | part.tensors).items()}
    if part.tied:  # a file holds either of the two names
        wanted |= {key: [part.tensors[name] for name in part.tied if name in part.tensors] for key in part.tied}
    filled: set[int] = set()

    def fill(name: str, whole: Tensor) -> None:
        for tensor in wanted[name]:
            if whole.shape != tensor.shape:
                raise UserError(
                    f"{folder}: {name} has the shape {list(whole.shape)}, but the config gives {list(tensor.shape)}; "
                    "check policy.hf_config_overrides"
                )
            if isinstance(tensor, DTensor):
                shard = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
                local(tensor).copy_(local(shard))
            else:
                tensor.copy_(whole)
            filled.add(id(tensor))
        progress.tick()

    first_of_tied = None
    for name, whole in files.read_weights(folder, skeleton(spec.config, scalar_head=spec.scalar_head), wanted):
        if tied and name in tied:
            if first_of_tied is not None and not torch.equal(first_of_tied, whole):
                raise UserError(
                    f"{folder}: the config ties {' and '.join(tied)}, but the files hold different values for them; "
                    "set policy.hf_config_overrides.tie_word_embeddings=false"
                )
            first_of_tied = whole
        fill(name, whole)
    for name, tensor in part.model.named_parameters():
        if id(tensor) not in filled:
            fill(name, _new_weight(name, tensor.shape, spec, folder, head_name))


def _new_weight(name: str, shape: torch.Size, spec: ModelSpec, folder: Path, head_name: str) -> Tensor:
    """A weight that no file holds. Its value depends on the seed and its name, not on the layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{spec.seed} {name}".encode()))
    if lora.is_adapter(name):
        if name.endswith("lora_B") and not spec.random_adapters:
            return torch.zeros(shape)
        return lora.random_value(shape, spec.policy.dtensor_cfg.lora_cfg, generator) * (0.1 if "lora_B" in name else 1)
    if spec.scalar_head and name.startswith(f"{head_name}."):
        return torch.randn(shape, generator=generator) / (shape[-1] + 1)
    raise UserError(f"policy.model_name={spec.policy.model_name}: the files in {folder} lack {name}")
