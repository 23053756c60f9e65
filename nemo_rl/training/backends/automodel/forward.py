"""One micro-batch through this rank's part of the model, from token ids to a head's outputs."""

from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from nemo_rl.batch import Batch
from nemo_rl.models import quirks
from nemo_rl.models.attention.row import Row, RowAttender
from nemo_rl.models.loading import compute_dtype, decoder
from nemo_rl.models.parallel import collectives
from nemo_rl.models.parallel.local import local
from nemo_rl.objectives.interface import Head, TokenLogprobs
from nemo_rl.training import heads
from nemo_rl.training.backends.automodel.mesh import Mesh
from nemo_rl.training.backends.automodel.part import Part
from nemo_rl.training.layout import uses_ulysses
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec, Route


@dataclass(frozen=True)
class Pass:
    """A micro-batch on the device, whole, and the description of this rank's share of it."""

    batch: Batch
    attender: RowAttender


class Forward:
    def __init__(self, part: Part, spec: ModelSpec, mesh: Mesh, device: torch.device) -> None:
        self._part, self._mesh, self._device = part, mesh, device
        self._decoder = decoder(part.model)
        self._flat = quirks.takes_flat_rows(spec.config)
        self._ulysses = uses_ulysses(spec.policy, spec.config)
        self.dtype = compute_dtype(spec.policy.precision, device)
        self._hidden_size = quirks.setting(spec.config, "hidden_size")
        self._vocabulary = heads.Vocabulary(
            quirks.setting(spec.config, "vocab_size"),
            *quirks.logit_transform(spec.config),
            spec.policy.logprob_chunk_size,
        )
        # FSDP gathers a module's weights only around the methods that it knows of.
        for module in filter(None, (part.model, part.head)):
            module.gathered = MethodType(lambda _, function, *inputs: function(*inputs), module)
            register_fsdp_forward_method(module, "gathered")

    def prepare(self, micro: MicroBatch) -> Pass:
        batch = micro.batch.to(self._device)
        row = Row.of(batch, micro.trees, self._mesh.row_multiple)
        attender = RowAttender(row, self._mesh.held(len(row.token_ids), self._device), self._mesh.cp, self._ulysses)
        if (routes := batch.tokens.get("routed_experts")) is not None:
            attender.routes.update(enumerate(routes[row.owners[self.offsets(attender)]].long().unbind(1)))
        return Pass(batch, attender)

    def offsets(self, attender: RowAttender) -> Tensor:
        """The row offsets of the hidden states that this rank has between blocks."""
        tp = self._mesh.tp
        return attender.held.chunk(tp.size())[tp.rank()] if tp and self._mesh.sequence_parallel else attender.held

    def routes(self, work: Pass) -> list[Route]:
        """The experts that this rank's routers chose in a pass that replayed nothing."""
        row, offsets = work.attender.row, self.offsets(work.attender)
        if not work.attender.routes or "routed_experts" in work.batch.tokens:
            return []
        tokens, at = _lookup(offsets, row.offsets)
        return [Route(layer, tokens.cpu(), chosen[at].short().cpu()) for layer, chosen in work.attender.routes.items()]

    def fingerprints(self, work: Pass, outputs: dict[str, Any]) -> list[tuple[str, Tensor, Tensor]]:
        """(module, tokens of the micro-batch, a number for each) for the outputs that are hidden states.

        The number is the state's product with a fixed vector, which is the same in every layout that is right.
        """
        probe = torch.randn(self._hidden_size, generator=torch.Generator().manual_seed(0)).to(self._device)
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
        return torch.empty(shape, dtype=self.dtype, device=self._device)

    def __call__(self, work: Pass, head: Head, received: Tensor | None) -> dict[str, Tensor]:
        """On the last stage, the head's [tokens] outputs for the whole micro-batch. Before it, `hidden`."""

        def run(received: Tensor | None) -> dict[str, Tensor]:
            hidden = self._decode(work, received) if self._flat else self._decode_padded(work.batch)
            if not self._mesh.last_stage:
                return {"hidden": hidden}
            if isinstance(hidden, DTensor):
                hidden = hidden.full_tensor()
            elif self._mesh.tp and hidden.shape[1] < len(work.attender.held):
                hidden = collectives.gather_replicated(hidden, self._mesh.tp, 1)
            return self._read(work, head, hidden[0])

        return self._part.model.gathered(run, received)

    def _decode(self, work: Pass, received: Tensor | None) -> Tensor:
        row, held = work.attender.row, work.attender.held
        work.attender.received = received
        inputs = {"input_ids": row.token_ids[None, held]} if received is None else {"inputs_embeds": received}
        return self._decoder(**inputs, position_ids=row.positions[None, held], attender=work.attender, use_cache=False)[
            0
        ]

    def _decode_padded(self, batch: Batch) -> Tensor:
        """With the model's own attention, a row for each sample. Padding comes last, so no token sees it."""
        ids = nn.utils.rnn.pad_sequence(list(batch.rows("token_ids")), batch_first=True)
        real = torch.arange(ids.shape[1], device=ids.device) < batch.lengths[:, None]
        return self._decoder(input_ids=ids, use_cache=False)[0][real][None]

    def _read(self, work: Pass, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        """Apply the head to the states that this rank holds. Only per-token scalars cross between ranks."""
        row, held = work.attender.row, work.attender.held
        tokens = work.batch.mask.nonzero().squeeze(1)
        sources = row.offsets[tokens - 1 if isinstance(head, TokenLogprobs) else tokens]
        here, at = _lookup(held, sources)
        tokens, targets = tokens[here], work.batch.tokens["token_ids"][tokens[here]]
        layer: Any = self._part.head
        outputs = layer.gathered(lambda x: self._apply(layer, head, x, targets), hidden.index_select(0, at))
        whole = torch.stack(list(outputs.values()))
        whole = whole.new_zeros(len(outputs), len(row.offsets)).index_copy(1, tokens, whole)
        if self._mesh.cp:
            whole = collectives.sum_parts(whole, self._mesh.cp)
        # Not views: a loss that changed one in place would drop the hook by which FSDP starts its backward pass.
        return {name: values.clone() for name, values in zip(outputs, whole, strict=True)}

    def _apply(self, layer: nn.Linear, head: Head, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        by_rows = getattr(layer.weight, "placements", None) == (Shard(0),)
        weight, bias = (
            (local(p) if by_rows else p.full_tensor()) if isinstance(p, DTensor) else p
            for p in (layer.weight, layer.bias)
        )
        if isinstance(head, TokenLogprobs):
            vocabulary = replace(self._vocabulary, group=self._mesh.tp if by_rows else None)
            return heads.token_logprobs(hidden, weight, bias, targets, vocabulary, head)
        return {"values": hidden.float() @ weight[0].float() + (0 if bias is None else bias.float())}


def _lookup(held: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Which of `offsets` are among the ascending `held`, and where they stand there."""
    at = torch.searchsorted(held, offsets).clamp(max=len(held) - 1)
    found = (held[at] == offsets).nonzero().squeeze(1)
    return found, at[found]
