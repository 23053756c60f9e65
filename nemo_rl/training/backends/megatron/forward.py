"""The forward pass of a Megatron model, whose hidden states are [tokens, 1, hidden]."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.models.hook import spec_of
from nemo_rl.training.backends.megatron.balance import LoadBalancingLoss
from nemo_rl.training.backends.megatron.build import ModelChunk
from nemo_rl.training.backends.megatron.layers import CARRIER, PackedContext, as_column
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.forward import DeviceMicroBatch, Forward
from nemo_rl.training.spec import ModelSpec


class MegatronForward(Forward):
    def __init__(self, part: ModelChunk, spec: ModelSpec, mesh: MegatronMesh, device: torch.device) -> None:
        super().__init__(spec, mesh, device)
        self._model, self._spec, self._token_group = part.model, spec, mesh.groups.tp_cp
        self.balancing = 0.0  # the weight of each sample's load-balancing loss; 0 in inference
        self.imbalances: list[Tensor] = []  # that loss for each layer and micro-batch of the current step
        self._specs = [spec_of(layer.self_attn) for layer in part.twin.model.layers]
        self._padding: int | None = part.twin.get_input_embeddings().padding_idx
        self._rotary = part.twin.model.rotary_emb.to(device)
        # Gemma has other frequencies in its windowed layers.
        by_kind = hasattr(self._rotary, "layer_types")
        self._kinds = [(spec.config.layer_types[at],) if by_kind else () for at in range(len(self._specs))]

    def decode(self, work: DeviceMicroBatch, received: Tensor | None) -> Tensor:
        packed, indices = work.attender.packed, work.attender.local_token_indices
        positions = packed.positions[None, indices]
        if received is None:
            hidden = as_column(self._model.embedding(packed.token_ids[None, indices], positions))
            if self._padding is not None:  # Hugging Face's embedding gives that row no gradient
                ids = packed.token_ids[self.offsets(work.attender), None, None]
                hidden = hidden.where(ids != self._padding, hidden.detach())
            if torch.is_grad_enabled() and not hidden.requires_grad:
                hidden.requires_grad_()  # or Megatron's recomputation would never reach the adapters
        else:
            hidden = as_column(received)
            self._model.set_input_tensor(hidden)
        rotations = {kind: self._rotary(hidden, positions, *kind) for kind in set(self._kinds)}
        balance = None
        if self.balancing:
            balance = LoadBalancingLoss(work, self.offsets(work.attender), self._token_group, self.balancing)
        context = PackedContext(work.attender, self._specs, [rotations[kind] for kind in self._kinds], balance)
        hidden = self._model.decoder(hidden, attention_mask=None, **{CARRIER: context})
        self.imbalances += balance.losses.values() if balance else ()
        self._model.set_input_tensor(None)
        return hidden.transpose(0, 1)

    def head_weights(self) -> tuple[Tensor, Tensor | None, bool]:
        model, tp = self._model, self.mesh.tp
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        if self._spec.scalar_head or not tp:
            return weight, None, False
        return weight[: self._spec.config.vocab_size - tp.rank() * len(weight)], None, True  # without the padding

    def fingerprints(self, work: DeviceMicroBatch, outputs: dict[str, Any]) -> list[tuple[str, Tensor, Tensor]]:
        states = {name: output[0] if isinstance(output, tuple) else output for name, output in outputs.items()}
        return super().fingerprints(work, {name: hidden.transpose(0, 1) for name, hidden in states.items()})
