"""The forward pass of a Hugging Face model under FSDP2."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from nemo_rl.batch import to_device
from nemo_rl.errors import UserError
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.models import quirks
from nemo_rl.models.loading import decoder
from nemo_rl.models.vision import ImageInputs
from nemo_rl.objectives.interface import Head
from nemo_rl.parallel.dtensor import local
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.training.backends.automodel.part import ModelPart
from nemo_rl.training.compiled.flex_attention import FlexAttender
from nemo_rl.training.forward import DeviceMicroBatch, Forward
from nemo_rl.training.packed_sequence import PackedAttender
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec


class AutomodelForward(Forward):
    """Runs a `ModelPart` on ids and positions that Automodel's `ContextParallelSharder` has sharded."""

    def __init__(self, part: ModelPart, spec: ModelSpec, mesh: Mesh, device: torch.device) -> None:
        super().__init__(spec, mesh, device)
        self._part, self._decoder = part, decoder(part.model)
        self._config = spec.config
        self._flat = quirks.supports_packing(spec.config)
        self._unpadded = quirks.setting(spec.config, "unpadded_vocab_size")
        self.compiled: Mapping[nn.Module, AttentionSpec] = {}
        """The layers that run under `torch.compile`, which needs `flex`."""
        # FSDP gathers a module's weights only around the methods that it knows of.
        for module in filter(None, (part.model, part.head)):
            module.gathered = MethodType(lambda _, function, *inputs: function(*inputs), module)
            register_fsdp_forward_method(module, "gathered")

    def __call__(self, work: DeviceMicroBatch, head: Head, received: Tensor | None) -> dict[str, Tensor]:
        run = super().__call__
        return self._part.model.gathered(lambda received: run(work, head, received), received)

    def attender(self, micro: MicroBatch) -> PackedAttender:
        if isinstance(attender := super().attender(micro), FlexAttender):
            attender.compiled = self.compiled
        return attender

    def decode(self, work: DeviceMicroBatch, received: Tensor | None) -> Tensor:
        if work.batch.images and not quirks.takes_images(self._config):
            raise UserError("a batch has images, but one of the run's models was built for text; set its is_vlm=true")
        if not self._flat:
            return self._decode_padded(work.attender)
        attender, packed, host = work.attender, work.attender.packed, work.attender.host_packed
        ids, positions = (to_device(self.mesh.shard_tokens(x), self.device) for x in (host.token_ids, host.positions))
        attender.received = received
        inputs: dict[str, Any] = {"position_ids": positions[None]}
        inputs |= {"input_ids": ids[None]} if received is None else {"inputs_embeds": received}
        if quirks.takes_images(self._config):
            samples = zip(work.batch.images, packed.offsets.split(packed.lengths), strict=False)
            shares = attender.local_token_indices, self.offsets(attender)
            pixels = ImageInputs(packed.token_ids, samples, *shares, positions=host.positions)
            attender.extend(pixels.ahead(self._config))
            inputs |= {"image_inputs": pixels} if received is None else pixels.positions
        return self._decoder(**inputs, attender=attender, use_cache=False)[0]

    def _decode_padded(self, attender: PackedAttender) -> Tensor:
        """Run the model's own attention on a right-padded batch of paths, in which no real token attends to padding."""
        paths = attender.paths
        rows = attender.packed.token_ids[paths.offsets].split(paths.lengths)
        hidden = self._decoder(input_ids=nn.utils.rnn.pad_sequence(list(rows), batch_first=True), use_cache=False)[0]
        return torch.cat([row[:length] for row, length in zip(hidden, paths.lengths, strict=True)])[None, paths.copies]

    def apply_head(self, head: Head, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        run = super().apply_head
        return self._part.head.gathered(lambda hidden: run(head, hidden, targets), hidden)

    def head_weights(self) -> tuple[Tensor, Tensor | None, bool]:
        layer = self._part.head
        by_rows = getattr(layer.weight, "placements", None) == (Shard(0),)
        weight, bias = (
            (local(p) if by_rows else p.full_tensor()) if isinstance(p, DTensor) else p
            for p in (layer.weight, layer.bias)
        )
        if rows := self._unpadded:  # the model drops the logits of the other rows
            weight, bias = weight[:rows], None if bias is None else bias[:rows]
        return weight, bias, by_rows
