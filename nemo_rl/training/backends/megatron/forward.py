# pyright: reportMissingImports=false
"""The forward pass of a Megatron model, whose hidden states are [tokens, 1, hidden]."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from nemo_rl.batch import to_device
from nemo_rl.models.hook import spec_of
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.parallel import collectives
from nemo_rl.training import prefix_tree
from nemo_rl.training.backends.megatron.balance import LoadBalancingLoss
from nemo_rl.training.backends.megatron.build import ModelChunk
from nemo_rl.training.backends.megatron.families.routing import counting_loads
from nemo_rl.training.backends.megatron.layers import CARRIER, PackedContext, as_column
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.forward import DeviceMicroBatch, Forward
from nemo_rl.training.packed_sequence import PackedAttender
from nemo_rl.training.spec import ModelSpec


class MegatronForward(Forward):
    def __init__(self, part: ModelChunk, spec: ModelSpec, mesh: MegatronMesh, device: torch.device) -> None:
        super().__init__(spec, mesh, device)
        self._model, self._spec, self._token_group = part.model, spec, mesh.groups.tp_cp
        self.fuses_rope = False
        self.balancing = 0.0  # the weight of each sample's load-balancing loss; 0 in inference
        self.imbalances: list[Tensor] = []  # that loss for each layer and micro-batch of the current step
        self.mtp_weight: float | None = None  # that of each token's MTP loss at each depth; None in inference
        self.mtp_losses: list[Tensor] = []  # the [depths] sums for each micro-batch of the current step
        self._detached_head = False
        self._specs = {own.layer_idx: spec_of(own) for own in part.twin.modules() if hasattr(own, "o_proj")}
        self._padding: int | None = part.twin.get_input_embeddings().padding_idx
        self._rotary: Any = getattr(part.twin.model, "rotary_emb", None)  # Nemotron-H's attention has no positions
        # Gemma has other frequencies in its windowed layers.
        by_kind = hasattr(self._rotary, "layer_types")
        self._kinds = [(spec.config.layer_types[at],) if by_kind else () for at in self._specs if self._rotary]
        if self._rotary:
            self._rotary.to(device)

    def end_step(self) -> None:
        """Drop the weights and the values of a step's auxiliary losses, so that later passes compute none."""
        self.balancing, self.imbalances, self.mtp_weight, self.mtp_losses = 0.0, [], None, []

    def decode(self, work: DeviceMicroBatch, received: Tensor | None) -> Tensor:
        if received is None:
            hidden = self._embed(work.attender)
            if torch.is_grad_enabled() and not hidden.requires_grad:
                hidden.requires_grad_()  # or Megatron's recomputation would never reach the adapters
        else:
            hidden = as_column(received)
            self._model.set_input_tensor(hidden)
        balance = None
        if self.balancing:
            balance = LoadBalancingLoss(work, self.offsets(work.attender), self._token_group, self.balancing)
        context = self._context(work.attender, hidden, balance)
        with counting_loads(self._model.decoder, self._occurrences(work)):
            hidden = self._model.decoder(hidden, attention_mask=None, **{CARRIER: context})
        self.imbalances += balance.losses.values() if balance else ()
        self._model.set_input_tensor(None)
        if self.mtp_weight is not None and self.mesh.last_stage:
            losses = torch.stack(list(self._mtp_losses(work, hidden)))
            self.mtp_losses.append(losses.detach())
            hidden = MoEAuxLossAutoScaler.apply(hidden, losses.sum() * self.mtp_weight)
        return hidden.transpose(0, 1)

    def _embed(self, attender: PackedAttender) -> Tensor:
        ids = attender.packed.token_ids
        hidden = as_column(self._model.embedding(ids[None, attender.local_token_indices], None))
        if self._padding is None:
            return hidden
        # Hugging Face's embedding gives that row no gradient.
        return hidden.where(ids[self.offsets(attender), None, None] != self._padding, hidden.detach())

    def _context(self, attender: PackedAttender, hidden: Tensor, balance: LoadBalancingLoss | None) -> PackedContext:
        positions = attender.packed.positions[None, attender.local_token_indices]
        rotations = {kind: self._rotary(hidden, positions, *kind) for kind in set(self._kinds)}
        return PackedContext(attender, self._specs, [rotations[kind] for kind in self._kinds], balance, self.fuses_rope)

    def _occurrences(self, work: DeviceMicroBatch, first: int = 0) -> Tensor | None:
        """If this pass moves the routers' biases, count the trained samples that have each of this rank's tokens.

        Only tokens from the position `first` on are counted.
        """
        if not (self._spec.policy.megatron_cfg.moe_router_bias_update_rate and torch.is_grad_enabled()):
            return None
        batch, packed = work.host_batch, work.attender.host_packed
        counted = packed.offsets[batch.per_token(batch.trained > 0) & (batch.positions >= first)]
        return to_device(counted.bincount(minlength=len(packed.token_ids)), self.device)[self.offsets(work.attender)]

    def _mtp_losses(self, work: DeviceMicroBatch, hidden: Tensor) -> Iterator[Tensor]:
        """Yield the summed cross-entropy of the micro-batch's trained tokens at each depth of MTP."""
        cfg, attender, layers = self._spec.policy.megatron_cfg, work.attender, self._model.mtp_layers
        tp, embedded = self.mesh.tp, self._embed(attender)
        if cfg.mtp_detach_heads:
            hidden, embedded = hidden.detach(), embedded.detach()
        parents = to_device(prefix_tree.parents(attender.host_packed.positions).clamp(min=0), self.device)
        for depth in range(1, (cfg.mtp_num_layers or 0) + 1):
            layer = layers[0 if cfg.mtp_use_repeated_layer else depth - 1]
            hidden = collectives.gather_from_sequence_parallel_region(hidden, tp, 0) if tp else hidden
            hidden = attender.gather(hidden, 0).index_select(0, parents[self.offsets(attender)])
            with counting_loads(layer, self._occurrences(work, depth)):
                hidden = layer(embedded, hidden, self._context(attender.shifted(depth), hidden, None))
            states = collectives.gather_from_parallel_region(hidden, tp, 0) if tp else hidden
            self._detached_head = cfg.mtp_detach_heads
            try:
                logprobs = self._read(work, TokenLogprobs(), states[:, 0])["logprobs"]
            finally:
                self._detached_head = False
            yield -logprobs.where(work.batch.positions > depth, 0).sum()

    def head_weights(self) -> tuple[Tensor, Tensor | None, bool]:
        model, tp = self._model, self.mesh.tp
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        if self._detached_head:
            weight = weight.detach()
        if self._spec.scalar_head or not tp:
            return weight, None, False
        return weight[: self._spec.config.vocab_size - tp.rank() * len(weight)], None, True  # without the padding

    def fingerprints(self, work: DeviceMicroBatch, outputs: dict[str, Any]) -> list[tuple[str, Tensor, Tensor]]:
        def joined(hidden: Tensor, bias: Tensor | None) -> Tensor:  # a block leaves its last bias for the layer to add
            return hidden if bias is None else hidden + bias

        states = {name: joined(*output) if isinstance(output, tuple) else output for name, output in outputs.items()}
        return super().fingerprints(work, {name: hidden.transpose(0, 1) for name, hidden in states.items()})
