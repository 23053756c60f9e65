"""One rank of a trainer on Megatron. The tensors that it takes and returns have Hugging Face's names and shapes."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.cluster import progress
from nemo_rl.cluster.interface import Rank
from nemo_rl.models import mtp
from nemo_rl.objectives.interface import Denominator, Head, Loss
from nemo_rl.parallel.experts import router_of
from nemo_rl.training.backends.megatron import fusions
from nemo_rl.training.backends.megatron.build import build
from nemo_rl.training.backends.megatron.families.routing import biased_routers
from nemo_rl.training.backends.megatron.forward import MegatronForward
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.backends.megatron.optimizer import MegatronOptimizer, MegatronScheduler, OptimizerShard
from nemo_rl.training.forward import DeviceMicroBatch
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec, TensorKind
from nemo_rl.training.state import shards
from nemo_rl.training.state.initial import InitialWeights
from nemo_rl.training.state.saving import Snapshot, read_scalars, read_tensors
from nemo_rl.training.worker import TrainingWorker

# Selects one of a shard's tensors: its master weight, its gradient or a moment.
type _Field = Callable[[OptimizerShard], Any]


def _master(shard: OptimizerShard) -> Tensor:
    return shard.master


def _state(key: str) -> _Field:
    return lambda shard: shard.state[key]


class MegatronWorker(TrainingWorker):
    forward: MegatronForward

    def __init__(self, rank: Rank, spec: ModelSpec) -> None:
        self._mesh = mesh = MegatronMesh(spec.policy.megatron_cfg)
        self._part = part = build(spec, mesh, rank.device)
        own = {name: tensor for name, tensor in part.shapes.items() if name != part.mirror}
        super().__init__(spec, MegatronForward(part, spec, mesh, rank.device), part.model, own)
        self._counted = {piece.parameter for pieces in part.pieces.values() for piece in pieces if piece.counted}
        self._shards: dict[nn.Parameter, OptimizerShard] = {}
        self._updates = 0
        self._ends_step = False  # whether no backward pass follows those of this call
        if not spec.frozen:
            self.optimizer = MegatronOptimizer(spec.policy, part.model, mesh, part.fusions)
            self.scheduler = MegatronScheduler(spec.policy, self.optimizer)
            self._shards = self.optimizer.shards
        self._initial = InitialWeights(spec)
        self._set_weights(self._initial.read(part.shapes))
        self.forward.flex = fusions.takes_flex_attention(self.forward, spec)
        if "apply_rope_fusion" in part.fusions:
            self.forward.fuses_rope = fusions.rotation_passes_trial(self.forward, spec)

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: self._part.pieces[name][0].parameter for name in super().trained_parameters()}

    def blocks(self) -> dict[str, nn.Module]:
        blocks = self._part.family.blocks(self._part.model)
        return {name: module for name, module in blocks.items() if module is not None}

    def run(
        self,
        micro_batches: list[MicroBatch],
        head: Head,
        finish: Callable[[int, DeviceMicroBatch, dict[str, Tensor]], Tensor | None],
        backward: bool,
    ) -> None:
        def marked(index: int, work: DeviceMicroBatch, outputs: dict[str, Tensor]) -> Tensor | None:
            objective, last = finish(index, work, outputs), self._ends_step and index == len(micro_batches) - 1
            start = outputs["hidden"] if objective is None else objective  # of the micro-batch's backward pass
            start.register_hook(lambda _: self.optimizer.overlap.begin_backward(last))
            return objective

        self._drop_fp8_weights()
        super().run(micro_batches, head, marked if backward else finish, backward)

    def _drop_fp8_weights(self) -> None:
        """Drop Transformer Engine's FP8 copies of the weights. It makes them again from the current ones."""
        for module in self.module.modules() if self._part.model.config.fp8 else ():
            getattr(module, "_fp8_workspaces", {}).clear()

    def _wait_for_weights(self) -> None:
        if self.optimizer:
            self.optimizer.overlap.wait_for_weights()

    def _as_at_the_start(self) -> AbstractContextManager[None]:
        self._wait_for_weights()
        return super()._as_at_the_start()

    def forward_backward(
        self,
        forward_only: list[MicroBatch],
        trained: list[MicroBatch],
        loss: Loss,
        counts: dict[Denominator, int],
        last: bool = True,
    ) -> dict[tuple[str, Denominator], float]:
        forward, config, cfg = self.forward, self.spec.config, self.spec.policy.megatron_cfg
        self._ends_step = last
        forward.balancing = cfg.balancing_weight(config) / max(counts["samples"], 1)
        if self.spec.mtp_layers and cfg.mtp_num_layers:
            forward.mtp_weight = cfg.mtp_loss_scaling_factor / cfg.mtp_num_layers / max(counts["tokens"], 1)
        totals = super().forward_backward(forward_only, trained, loss, counts)
        if forward.imbalances:  # every rank has a part of its own, and the driver adds them up
            routed = list(filter(router_of, self._part.twin.model.layers[: config.num_hidden_layers]))
            totals["load_balancing_loss", "samples"] = float(sum(forward.imbalances)) / len(routed)
        if forward.mtp_losses and self.mesh.reports:
            for depth, total in enumerate(torch.stack(forward.mtp_losses).double().sum(0).tolist(), 1):
                totals[f"mtp_{depth}_loss", "tokens"] = total
        forward.end_step()
        return totals

    def abandon_pass(self) -> bool:
        self.forward.end_step()
        self.module.zero_grad()  # what had not yet been added to Megatron's buffers
        return True

    # Updates.

    def finish_gradients(self) -> None:
        self.optimizer.finish_gradients()

    def can_rescale(self) -> bool:
        return not (self.spec.policy.megatron_cfg.balancing_weight(self.spec.config) or self.spec.mtp_layers)

    def rescale_gradients(self, factor: float) -> None:
        for shard in self._shards.values():  # those on the host are in none of the optimizer's groups
            shard.gradient.mul_(factor)

    def clip_gradients(self) -> float:
        """Detached MTP layers are clipped on their own, so that they change no update of the model."""
        counted, everything = self._counted.__contains__, set(self._shards)
        if not (self.spec.mtp_layers and self.spec.policy.megatron_cfg.mtp_detach_heads):
            return self.optimizer.clip_gradients(everything, counted, self.device)
        detached = set(self._part.model.mtp_layers.parameters() if self.mesh.last_stage else ())
        own = self.optimizer.clip_gradients(detached, counted, self.device)
        norm = self.optimizer.clip_gradients(everything - detached, counted, self.device)
        return norm if math.isfinite(own) else own

    def clear_gradients(self) -> None:
        self.come_back()  # the masters are about to be handed their gradients
        super().clear_gradients()
        for router in biased_routers(self.module):  # a pass that ran out of memory has left its counts
            router.local_tokens_per_expert.zero_()

    def step(self) -> tuple[float, float]:
        norm, lr = super().step()
        self._updates += norm < float("inf")
        return norm, lr

    def optimizer_state(self) -> Iterable[Tensor]:
        for shard in self._shards.values():
            yield from (value for value in shard.state.values() if isinstance(value, Tensor))
            if self.forward.dtype != torch.float32:  # or else it is the weight itself
                yield shard.master

    def offload(self, keep_weights: bool) -> None:
        self._wait_for_weights()
        if self.optimizer:
            self.optimizer.overlap.abandon_reduction()
            self.optimizer.buffered.offload_grad_buffers()  # dropped, not copied
        self._drop_fp8_weights()
        super().offload(keep_weights)

    # Between Hugging Face's tensors and Megatron's.

    def gathers_on(self) -> Literal["any"]:
        return "any"

    def _tensors(self, kind: TensorKind) -> dict[str, Tensor]:
        """No engine drafts with MTP layers, so a refit leaves them out."""
        unused = mtp.prefixes(self.own) if kind == "refit" else ()
        return {name: tensor for name, tensor in super()._tensors(kind).items() if not name.startswith(unused)}

    def full_tensor(self, kind: TensorKind, name: str) -> Tensor:
        return self.full_tensor_on(kind, name, 0)

    def full_tensor_on(self, kind: TensorKind, name: str, to: int) -> Tensor:
        if kind != "refit" and self.own[name].requires_grad:
            self.come_back()
            return self._join(name, (lambda shard: shard.gradient) if kind == "gradients" else _master, to)
        whole = self._join(name, None, to)
        if kind != "refit" and whole.dtype != torch.float32 and self._mesh.stage_group.rank() == to:
            ((_, whole),) = self._initial.read({name: self.own[name]})  # a frozen weight, as it was before rounding
        return whole.to(self.device)

    @torch.no_grad()
    def _join(self, name: str, field: _Field | None, to: int = 0) -> Tensor:
        """Gather a full tensor on the stage's rank `to`: an optimizer `field`, or with None the model's weight."""
        self._wait_for_weights()
        dtype = self.forward.dtype if not field and isinstance(self._part.shapes[name], nn.Parameter) else torch.float32
        whole = torch.zeros_like(self._part.shapes[name], dtype=dtype, device=self.device)
        for piece in filter(lambda piece: piece.counted, self._part.pieces[name]):
            shard = self._shards.get(piece.parameter)
            if field is None and self._mesh.leads_copies(piece.parameter):
                piece.give(piece.parameter, whole)
            elif field and shard and shard.first:
                piece.give(_spread(piece.parameter, shard, field), whole)
        if self.mesh.stage_size > 1:
            # Each number comes from one rank and is zero on the others, so a sum of bytes keeps every bit.
            dist.reduce(whole.view(-1).view(torch.uint8), group=self._mesh.stage_group, group_dst=to)
        return whole

    @torch.no_grad()
    def _set(self, name: str, whole: Tensor, field: _Field) -> None:
        for piece in self._part.pieces[name]:
            if shard := self._shards.get(piece.parameter):
                piece.take(whole, local := _spread(piece.parameter, shard, field))
                field(shard).view(-1).copy_(local.view(-1)[shard.span])

    @torch.no_grad()
    def _set_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._wait_for_weights()
        for name, whole in tensors:
            for piece in self._part.pieces[name]:
                piece.take(whole, piece.parameter.data)
            if self.forward.dtype != torch.float32 or self.spec.policy.offloaded_fraction:
                self._set(name, whole, _master)

    # Checkpoints.

    def snapshot(self) -> Snapshot:
        """The stage's ranks take turns to keep a full tensor, so that they share the host memory and the writing."""
        snapshot, turns = Snapshot(), cycle(range(self.mesh.stage_size))

        def keep(into: dict[str, Tensor], key: str, name: str, field: _Field) -> None:
            whole = self._join(name, field, to := next(turns))
            if self._mesh.stage_group.rank() == to:
                into[key] = whole.cpu()
            progress.tick()

        for name, tensor in self.own.items():
            if tensor.requires_grad:
                keep(snapshot.weights, name, name, _master)
                for key in self.optimizer.state_keys if self._updates and self.spec.save_optimizer else ():
                    keep(snapshot.optimizer, f"{name}.{key}", name, _state(key))
                    snapshot.scalars[f"{name}.step"] = float(self._updates)
            elif not self.lora.enabled:  # a frozen router, or a router's bias
                whole = self.full_tensor("masters", name)
                snapshot.weights |= {name: whole.float().cpu()} if self.mesh.leads_stage else {}
        return snapshot

    def restore(self, folder: Path) -> None:
        shapes = self._part.shapes
        trained = {name: tensor for name, tensor in shapes.items() if tensor.requires_grad}
        steps = [value for key, value in read_scalars(folder).items() if key.endswith(".step")]
        # Automodel's SGD has state and no step.
        self._updates = int(max(steps, default=bool(shards.stored(folder / "optimizer"))))
        if self._updates:
            self.optimizer.make_state()
            self.optimizer.set_updates(self._updates)
            for key in self.optimizer.state_keys:
                like = {f"{name}.{key}": tensor for name, tensor in trained.items()}
                for stored, whole in read_tensors(folder / "optimizer", like):
                    self._set(stored.removesuffix(f".{key}"), whole, _state(key))
        self._set_weights(read_tensors(folder / "weights", trained if self.lora.enabled else shapes))


def _spread(parameter: nn.Parameter, shard: OptimizerShard, field: _Field) -> Tensor:
    """Expand a shard's `field` to the parameter's shape, with zeros in place of the other ranks' shards."""
    local = torch.zeros_like(parameter, dtype=torch.float32)
    local.view(-1)[shard.span] = field(shard).view(-1)
    return local
