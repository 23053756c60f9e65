"""Runs one micro-batch through this rank's part of the model, from token ids to a head's outputs."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_rl.batch import Batch, to_device
from nemo_rl.kernels.attention.tree_mask import BLOCK
from nemo_rl.models import quirks
from nemo_rl.models.loading import compute_dtype
from nemo_rl.objectives.interface import DistributionHead, Head, TokenLogprobs, Values
from nemo_rl.parallel import collectives
from nemo_rl.parallel.dims import uses_ulysses
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.training import fast_paths, prefix_tree
from nemo_rl.training.compiled.flex_attention import SHORTEST, FlexAttender
from nemo_rl.training.heads import distribution, fused, logprobs
from nemo_rl.training.packed_sequence import PackedAttender, PackedSequence
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec, Route

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceMicroBatch:
    """A full micro-batch on the device, with the attender that describes this rank's share of its tokens.

    `host_batch` is the same batch in host memory. Whatever decides a shape is read from there, because reading it from
    the device would make the host wait.
    """

    batch: Batch
    attender: PackedAttender
    host_batch: Batch


class Forward(ABC):
    """The forward pass that all back ends share. It packs the tokens and applies the head.

    A back end supplies the layers, in `decode`, and the head's weights, in `head_weights`.
    """

    def __init__(self, spec: ModelSpec, mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.device = mesh, device
        self.dtype = compute_dtype(spec.policy.precision, device)
        self._ulysses = uses_ulysses(spec.policy, spec.config)
        self._attention = spec.policy.parallelism.automodel_kwargs.attn_implementation
        self._hidden_size = quirks.setting(spec.config, "hidden_size")
        self._vocabulary = logprobs.Vocabulary(
            quirks.setting(spec.config, "vocab_size"),
            *quirks.logit_transform(spec.config),
            spec.policy.logprob_chunk_size,
            on_gpus=device.type != "cpu",
        )
        self.flex = False
        """Whether attention runs in flex attention."""
        self.fused_head = self._said_not_fused = False
        if fast_paths.apply_on(device) and spec.policy.use_fused_linear_logprobs and not spec.scalar_head:
            passed = fused.passes_trial(self._vocabulary, self.dtype, device)
            self.fused_head = fast_paths.all_agree(passed, device)

    @abstractmethod
    def decode(self, work: DeviceMicroBatch, received: Tensor | None) -> Tensor:
        """Run this stage's layers on the packed ids, or on the hidden states `received` from the previous stage.

        `received` and the result are [1, local tokens, hidden].
        """

    @abstractmethod
    def head_weights(self) -> tuple[Tensor, Tensor | None, bool]:
        """Return the head's weight and bias as plain tensors, and whether TP has sharded them by vocabulary."""

    def prepare(self, micro: MicroBatch) -> DeviceMicroBatch:
        """Pack a micro-batch and start copying it to the device, with any routing that is to be replayed."""
        batch, attender = micro.batch.to(self.device), self.attender(micro)
        if (routes := batch.tokens.get("routed_experts")) is not None:
            attender.routes.update(enumerate(routes[attender.packed.owners[self.offsets(attender)]].long().unbind(1)))
        return DeviceMicroBatch(batch, attender, micro.batch)

    def attender(self, micro: MicroBatch) -> PackedAttender:
        """Pack a micro-batch on the host, and return the attender for it."""
        if self.flex:
            return self.padded_attender(FlexAttender, micro)
        packed = PackedSequence.of(micro.batch, micro.trees, self.mesh.pad_multiple)
        shards = self.mesh.shards(len(packed.token_ids))
        return PackedAttender(packed, shards, self.device, self.mesh.cp, self._ulysses, self._attention)

    def padded_attender[T: FlexAttender](self, kind: type[T], micro: MicroBatch) -> T:
        """Pack a micro-batch with flex attention's padding. Under CP, no block straddles two chunks of a rank."""
        cp = self.mesh.cp
        multiple = math.lcm(self.mesh.pad_multiple, 2 * cp.size() * BLOCK if cp else BLOCK)
        packed = PackedSequence.of(micro.batch, micro.trees, multiple, -(-SHORTEST // multiple) * multiple)
        return kind(packed, self.mesh.shards(len(packed.token_ids)), self.device, cp, self._ulysses)

    def offsets(self, attender: PackedAttender) -> Tensor:
        """Return the packed offsets of the hidden states that this rank has between blocks, after CP and SP."""
        return self._between_blocks(attender.local_token_indices)

    def _between_blocks(self, indices: Tensor) -> Tensor:
        tp = self.mesh.tp
        return indices.chunk(tp.size())[tp.rank()] if tp and self.mesh.sequence_parallel else indices

    def routes(self, work: DeviceMicroBatch) -> list[Route]:
        """Return the experts that this rank's routers chose, still on the device, unless the pass replayed them."""
        attender = work.attender
        if not attender.routes or "routed_experts" in work.batch.tokens:
            return []
        tokens, at = _lookup(self._between_blocks(attender.host_token_indices), attender.host_packed.offsets)
        at = to_device(at, self.device)
        return [Route(layer, tokens, chosen[at].short()) for layer, chosen in attender.routes.items()]

    def fingerprints(self, work: DeviceMicroBatch, outputs: dict[str, Any]) -> list[tuple[str, Tensor, Tensor]]:
        """Summarise those of the modules' `outputs` that are hidden states, so that `verify` can compare layouts.

        Each entry is (module name, indices of tokens in the micro-batch, one number for each token). The number is the
        state's dot product with a fixed vector, and so is the same in every correct layout.
        """
        probe = torch.randn(self._hidden_size, generator=torch.Generator().manual_seed(0)).to(self.device)
        by_length = {len(each): each for each in (work.attender.local_token_indices, self.offsets(work.attender))}
        found = []
        for name, output in outputs.items():
            output = output[0] if isinstance(output, tuple) else output
            output = output.full_tensor() if isinstance(output, DTensor) else output
            if output.shape[::2] == (1, self._hidden_size) and output.shape[1] in by_length:
                tokens, at = _lookup(by_length[output.shape[1]], work.attender.packed.offsets)
                found.append((name, tokens.cpu(), (output[0, at].float() @ probe).cpu()))
        return found

    def boundary(self, work: DeviceMicroBatch) -> Tensor:
        """Return an empty tensor with the shape and dtype of those that pass between pipeline stages."""
        shape = (1, len(self.offsets(work.attender)), self._hidden_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def __call__(self, work: DeviceMicroBatch, head: Head, received: Tensor | None) -> dict[str, Tensor]:
        """Return the head's [tokens] outputs for the full micro-batch or, before the last stage, `hidden`."""
        hidden = self.decode(work, received)
        if not self.mesh.last_stage:
            return {"hidden": hidden}
        if isinstance(hidden, DTensor):
            hidden = hidden.full_tensor()
        elif self.mesh.tp and hidden.shape[1] < len(work.attender.local_token_indices):
            hidden = collectives.gather_from_parallel_region(hidden, self.mesh.tp, 1)
        return self._read(work, head, hidden[0])

    def _read(self, work: DeviceMicroBatch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        """Apply the head to this rank's hidden states. Only per-token scalars are exchanged between CP ranks."""
        packed, batch = work.attender.host_packed, work.host_batch
        plan = self._local_targets(packed, batch, from_parent=not isinstance(head, Values) or head.before)
        tokens, targets, at = to_device(plan, self.device)
        if isinstance(head, DistributionHead):
            head = head.at(batch, plan[0]) if head.plans_on_host else head.at(work.batch, tokens)
        outputs = self.apply_head(head, hidden.index_select(0, at), targets)
        if isinstance(head, DistributionHead) and head.stays_sharded:
            return outputs | {"tokens": tokens}
        full = torch.stack(list(outputs.values()))
        full = full.new_zeros(len(outputs), len(packed.offsets)).index_copy(1, tokens, full)
        if self.mesh.cp:
            full = collectives.reduce_from_parallel_region(full, self.mesh.cp)
        # Not views: a loss that changed one in place would drop the hook by which FSDP starts its backward pass.
        return {name: values.clone() for name, values in zip(outputs, full, strict=True)}

    def _local_targets(self, packed: PackedSequence, batch: Batch, from_parent: bool) -> Tensor:
        """Shard the targets like the inputs, on the host. A target is read from its own state or from its parent's.

        Returns [3, local targets]: each one's index in the batch (ascending), its id, and its state's local index.
        """
        tokens = batch.mask.nonzero().squeeze(1)
        states = packed.offsets[tokens]
        states, order = (prefix_tree.parents(packed.positions)[states] if from_parent else states).sort(stable=True)
        # The state before a branching has a target in each branch, so a state has several slots for them.
        targets = tokens.new_full((len(packed.token_ids), int(states.bincount(minlength=1).max()), 2), -1)
        slots = torch.arange(len(states)) - torch.searchsorted(states, states)
        targets[states, slots] = torch.stack([tokens, batch.tokens["token_ids"][tokens]], dim=1)[order]
        targets = self.mesh.shard_tokens(targets)
        at, slots = (targets[..., 0] >= 0).nonzero().unbind(1)
        plan = torch.cat([targets[at, slots].T, at[None]])
        return plan[:, plan[0].argsort()]

    def apply_head(self, head: Head, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Compute the head's [tokens] outputs from [tokens, hidden] states and the [tokens] ids that they predict."""
        weight, bias, by_rows = self.head_weights()
        vocabulary = replace(self._vocabulary, group=self.mesh.tp if by_rows else None)
        if self.fused_head and len(hidden):
            if isinstance(head, TokenLogprobs) and head.top_k is None and head.top_p >= 1:
                return fused.token_logprobs(hidden, weight, bias, targets, vocabulary, head)
            if not self._said_not_fused:
                logger.info("Top-k, top-p and distillation need whole rows of logits, so their head is not fused.")
                self._said_not_fused = True
        if isinstance(head, DistributionHead):
            return distribution.read(hidden, weight, bias, targets, vocabulary, head)
        if isinstance(head, TokenLogprobs):
            return logprobs.token_logprobs(hidden, weight, bias, targets, vocabulary, head)
        return {"values": hidden.float() @ weight[0].float() + (0 if bias is None else bias.float())}


def _lookup(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return which of `offsets` are among the ascending `indices`, and where in `indices` they are."""
    at = torch.searchsorted(indices, offsets).clamp(max=len(indices) - 1)
    found = (indices[at] == offsets).nonzero().squeeze(1)
    return found, at[found]
