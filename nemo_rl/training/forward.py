"""One micro-batch through this rank's part of the model, from token ids to a head's outputs."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_rl.batch import Batch, to_device
from nemo_rl.models import quirks
from nemo_rl.models.attention.row import Row, RowAttender
from nemo_rl.models.loading import compute_dtype
from nemo_rl.models.parallel import collectives
from nemo_rl.objectives.interface import Head, Reader, TokenLogprobs, Values
from nemo_rl.training import fast_paths, fused_head, heads, reading
from nemo_rl.training.layout import uses_ulysses
from nemo_rl.training.mesh import Mesh
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec, Route

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """A micro-batch on the device, whole, and the description of this rank's share of it.

    `host_batch` is the same batch in host memory. Whatever decides a shape is read from there, and never from the
    device, for which the host would have to wait.
    """

    batch: Batch
    attender: RowAttender
    host_batch: Batch


class Forward(ABC):
    """A back end supplies the layers and the head's weight. Laying out tokens and reading the head are the same."""

    def __init__(self, spec: ModelSpec, mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.device = mesh, device
        self.dtype = compute_dtype(spec.policy.precision, device)
        self._ulysses = uses_ulysses(spec.policy, spec.config)
        self._hidden_size = quirks.setting(spec.config, "hidden_size")
        self._vocabulary = heads.Vocabulary(
            quirks.setting(spec.config, "vocab_size"),
            *quirks.logit_transform(spec.config),
            spec.policy.logprob_chunk_size,
            chunk_bytes=heads.CHUNK_BYTES if device.type == "cpu" else heads.GPU_CHUNK_BYTES,
        )
        self.fused_head = self._said_not_fused = False
        if fast_paths.apply_on(device) and spec.policy.use_fused_linear_logprobs and not spec.scalar_head:
            passed = fused_head.passes_trial(self._vocabulary, self.dtype, device)
            self.fused_head = fast_paths.all_agree(passed, device)

    @abstractmethod
    def decode(self, work: Pass, received: Tensor | None) -> Tensor:
        """This stage's layers, on the row's ids or on what the previous stage sent. [1, tokens, hidden] in and out."""

    @abstractmethod
    def head_weights(self) -> tuple[Tensor, Tensor | None, bool]:
        """The head's weight and bias as plain tensors, and whether they are this TP rank's rows of the vocabulary."""

    def prepare(self, micro: MicroBatch) -> Pass:
        batch, attender = micro.batch.to(self.device), self.attender(micro)
        if (routes := batch.tokens.get("routed_experts")) is not None:
            attender.routes.update(enumerate(routes[attender.row.owners[self.offsets(attender)]].long().unbind(1)))
        return Pass(batch, attender, micro.batch)

    def attender(self, micro: MicroBatch) -> RowAttender:
        row = Row.of(micro.batch, micro.trees, self.mesh.row_multiple)
        return RowAttender(row, self.mesh.shards(len(row.token_ids)), self.device, self.mesh.cp, self._ulysses)

    def offsets(self, attender: RowAttender) -> Tensor:
        """The row offsets of the hidden states that this rank has between blocks."""
        return self._between_blocks(attender.held)

    def _between_blocks(self, held: Tensor) -> Tensor:
        tp = self.mesh.tp
        return held.chunk(tp.size())[tp.rank()] if tp and self.mesh.sequence_parallel else held

    def routes(self, work: Pass) -> list[Route]:
        """The experts that this rank's routers chose in a pass that replayed nothing. They are still on the device."""
        attender = work.attender
        if not attender.routes or "routed_experts" in work.batch.tokens:
            return []
        tokens, at = _lookup(self._between_blocks(attender.host_held), attender.host_row.offsets)
        at = to_device(at, self.device)
        return [Route(layer, tokens, chosen[at].short()) for layer, chosen in attender.routes.items()]

    def fingerprints(self, work: Pass, outputs: dict[str, Any]) -> list[tuple[str, Tensor, Tensor]]:
        """(module, tokens of the micro-batch, a number for each) for the outputs that are hidden states.

        The number is the state's product with a fixed vector, which is the same in every layout that is right.
        """
        probe = torch.randn(self._hidden_size, generator=torch.Generator().manual_seed(0)).to(self.device)
        by_length = {len(offsets): offsets for offsets in (work.attender.held, self.offsets(work.attender))}
        found = []
        for name, output in outputs.items():
            output = output[0] if isinstance(output, tuple) else output
            output = output.full_tensor() if isinstance(output, DTensor) else output
            if output.shape[::2] == (1, self._hidden_size) and output.shape[1] in by_length:
                tokens, at = _lookup(by_length[output.shape[1]], work.attender.row.offsets)
                found.append((name, tokens.cpu(), (output[0, at].float() @ probe).cpu()))
        return found

    def boundary(self, work: Pass) -> Tensor:
        """An empty tensor like those that pass between pipeline stages."""
        shape = (1, len(self.offsets(work.attender)), self._hidden_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def __call__(self, work: Pass, head: Head, received: Tensor | None) -> dict[str, Tensor]:
        """On the last stage, the head's [tokens] outputs for the whole micro-batch. Before it, `hidden`."""
        hidden = self.decode(work, received)
        if not self.mesh.last_stage:
            return {"hidden": hidden}
        if isinstance(hidden, DTensor):
            hidden = hidden.full_tensor()
        elif self.mesh.tp and hidden.shape[1] < len(work.attender.held):
            hidden = collectives.gather_replicated(hidden, self.mesh.tp, 1)
        return self._read(work, head, hidden[0])

    def _read(self, work: Pass, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        """Apply the head to the states that this rank holds. Only per-token scalars cross between ranks."""
        row, batch = work.attender.host_row, work.host_batch
        tokens = batch.mask.nonzero().squeeze(1)
        here, at = _lookup(work.attender.host_held, row.offsets[tokens if isinstance(head, Values) else tokens - 1])
        plan = torch.stack([tokens[here], batch.tokens["token_ids"][tokens[here]], at])
        tokens, targets, at = to_device(plan, self.device)
        if isinstance(head, Reader):
            head = head.at(batch, plan[0]) if head.plans_on_host else head.at(work.batch, tokens)
        outputs = self.apply_head(head, hidden.index_select(0, at), targets)
        if isinstance(head, Reader) and head.stays_sharded:
            return outputs | {"tokens": tokens}
        whole = torch.stack(list(outputs.values()))
        whole = whole.new_zeros(len(outputs), len(row.offsets)).index_copy(1, tokens, whole)
        if self.mesh.cp:
            whole = collectives.sum_parts(whole, self.mesh.cp)
        # Not views: a loss that changed one in place would drop the hook by which FSDP starts its backward pass.
        return {name: values.clone() for name, values in zip(outputs, whole, strict=True)}

    def apply_head(self, head: Head, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """[tokens, hidden] states and the [tokens] ids that they predict -> the head's [tokens] outputs."""
        weight, bias, by_rows = self.head_weights()
        vocabulary = replace(self._vocabulary, group=self.mesh.tp if by_rows else None)
        if self.fused_head and len(hidden):
            if isinstance(head, TokenLogprobs) and head.top_k is None and head.top_p >= 1:
                return fused_head.token_logprobs(hidden, weight, bias, targets, vocabulary, head)
            if not self._said_not_fused:
                logger.info("Top-k, top-p and distillation need whole rows of logits, so their head is not fused.")
                self._said_not_fused = True
        if isinstance(head, Reader):
            return reading.read(hidden, weight, bias, targets, vocabulary, head)
        if isinstance(head, TokenLogprobs):
            return heads.token_logprobs(hidden, weight, bias, targets, vocabulary, head)
        return {"values": hidden.float() @ weight[0].float() + (0 if bias is None else bias.float())}


def _lookup(held: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Which of `offsets` are among the ascending `held`, and where they stand there."""
    at = torch.searchsorted(held, offsets).clamp(max=len(held) - 1)
    found = (held[at] == offsets).nonzero().squeeze(1)
    return found, at[found]
