"""One rank of a Trainer. With one worker it lives in the driver, and is simply the smallest mesh."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from nemo_rl.cluster import progress, transfer
from nemo_rl.cluster.interface import Rank
from nemo_rl.durable import Fingerprint
from nemo_rl.models import lora
from nemo_rl.models.loading import compute_dtype, decoder, decoder_layers
from nemo_rl.objectives.interface import Denominator, Head, Loss
from nemo_rl.training.backends.automodel import state
from nemo_rl.training.backends.automodel.build import build
from nemo_rl.training.backends.automodel.forward import Forward, Pass
from nemo_rl.training.backends.automodel.gradients import clip_gradients, finish_gradients, whole
from nemo_rl.training.backends.automodel.mesh import Mesh
from nemo_rl.training.backends.automodel.probe import probe
from nemo_rl.training.backends.automodel.schedule import run_schedule
from nemo_rl.training.offload import Offload
from nemo_rl.training.optimizer import build_optimizer, build_scheduler, step_scheduler
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import Inference, ModelSpec, TensorKind


class AutomodelWorker:
    def __init__(self, rank: Rank, spec: ModelSpec) -> None:
        self._policy, self._device = spec.policy, rank.device
        self._lora = spec.policy.dtensor_cfg.lora_cfg
        self._weights_away, self._state_away = Offload(rank.device), Offload(rank.device)
        self._frozen = spec.frozen
        self._mesh = Mesh(spec.policy.dtensor_cfg)
        self._part = build(spec, self._mesh, rank.device)
        self._forward = Forward(self._part, spec, self._mesh, rank.device)
        self.model = self._part.model
        if not (spec.frozen or spec.scalar_head or self._mesh.tp or self._mesh.cp or self._mesh.pp):
            probe(self.model, self._forward)
            self._reshard()
        self._trained: dict[str, Any] = {name: t for name, t in self._part.tensors.items() if t.requires_grad}
        if not spec.frozen:
            self._optimizer = build_optimizer(spec.policy.optimizer, self._trained.values())
            self._scheduler = build_scheduler(spec.policy, self._optimizer)

    def infer(self, micro_batches: list[MicroBatch], head: Head, adapter: bool) -> list[Inference]:
        results = [Inference({}, []) for _ in micro_batches]

        def keep(index: int, work: Pass, outputs: dict[str, Tensor]) -> None:
            if self._mesh.reports:
                results[index].outputs.update({name: values.cpu() for name, values in outputs.items()})
            results[index].routes.extend(self._forward.routes(work))

        with nullcontext() if adapter else lora.switched_off(self.model):
            self._run(micro_batches, head, keep, backward=False)
        return results

    def trace(self, micro_batches: list[MicroBatch], head: Head) -> list[list[tuple[str, Tensor, Tensor]]]:
        """For each micro-batch, `Forward.fingerprints` of the output of each block and norm."""
        seen: dict[str, Any] = {}
        traces = []
        blocks = {module for layer in decoder_layers(self.model) for module in layer.children()}
        blocks |= {module for module in decoder(self.model).children() if any(True for _ in module.parameters())}
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if module in blocks:
                    hooks.enter_context(
                        module.register_forward_hook(lambda *call, name=name: seen.update({name: call[2]}))
                    )
            self._run(
                micro_batches, head, lambda _, work, __: traces.append(self._forward.fingerprints(work, seen)), False
            )
        return traces

    def sums(
        self, forward_only: list[MicroBatch], trained: list[MicroBatch], loss: Loss, counts: dict[Denominator, int]
    ) -> dict[tuple[str, Denominator], float]:
        """Sum the loss and its metrics, and add the gradient over `trained` to the parameters'."""
        totals: dict[tuple[str, Denominator], Tensor] = {}

        def objective(micro: MicroBatch, work: Pass, outputs: dict[str, Tensor]) -> Tensor | None:
            if not self._mesh.last_stage:
                return None
            if not micro.indices:  # a filler goes through every collective, and adds nothing
                return torch.stack(list(outputs.values())).sum() * 0
            result = loss(outputs, work.batch)
            for name, part in [*(("loss", term) for term in result.terms), *result.metrics.items()]:
                totals[name, part.per] = totals.get((name, part.per), 0) + part.total.detach().double()
            return (
                torch.stack([term.total / max(counts[term.per], 1) for term in result.terms]).sum()
                * self._mesh.averaged
            )

        self._run(forward_only, loss.head, lambda i, *rest: objective(forward_only[i], *rest), backward=False)
        self._run(trained, loss.head, lambda i, *rest: objective(trained[i], *rest), backward=True)
        return {key: total.item() for key, total in totals.items()} if self._mesh.reports else {}

    def _run(
        self,
        micro_batches: list[MicroBatch],
        head: Head,
        finish: Callable[[int, Pass, dict[str, Tensor]], Tensor | None],
        backward: bool,
    ) -> None:
        self._weights_away.come_back()
        prepare = cache(lambda index: self._forward.prepare(micro_batches[index]))

        def forward(index: int, received: Tensor | None) -> Any:
            work = prepare(index)
            prepare.cache_clear()
            outputs = self._forward(work, head, received)
            objective = finish(index, work, outputs)
            return objective if self._mesh.last_stage else outputs["hidden"]

        with torch.set_grad_enabled(backward):
            run_schedule(
                self._mesh, len(micro_batches), lambda i: self._forward.boundary(prepare(i)), forward, backward
            )
        self._reshard()

    def _reshard(self) -> None:
        """Drop gathered copies, which FSDP keeps after a forward pass and would go on using after an update."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def finish_gradients(self) -> None:
        finish_gradients(self._part, self._mesh, self._device)

    def clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    def step(self) -> tuple[float, float]:
        """Clip and update, unless the gradient is not finite. Returns its norm before clipping, and the rate."""
        norm = clip_gradients(self._part, self._mesh, self._device, self._policy.max_grad_norm)
        if math.isfinite(norm):
            self._come_back()
            self._optimizer.step()
        self.clear_gradients()
        return norm, float(self._optimizer.param_groups[0]["lr"])

    def step_scheduler(self) -> None:
        if self._scheduler:
            step_scheduler(self._scheduler)

    def offload(self, keep_weights: bool) -> None:
        self._reshard()  # the built-in engine may have gathered them
        if not self._frozen:
            values = [value for own in self._optimizer.state.values() for value in own.values()]
            self._state_away.leave(value for value in values if isinstance(value, Tensor))
        if not keep_weights:
            self._weights_away.leave(self.model.parameters())

    def _come_back(self) -> None:
        self._weights_away.come_back()
        self._state_away.come_back()

    def begin_save(self, folder: Path) -> None:
        self._come_back()
        self._saving = state.begin_save(self._part, self._optimizer, self._mesh, folder, self._lora.enabled)

    def saved(self) -> dict[str, Fingerprint] | OSError | None:
        """This rank's files, the reason why it could not write them, or None while it is still writing."""
        if not self._saving.done():
            return None
        return error if isinstance(error := self._saving.exception(), OSError) else self._saving.result()

    def load(self, folder: Path, steps: int) -> None:
        """The scheduler is replayed rather than stored, so a changed rate or schedule takes effect."""
        self._come_back()
        state.load(self._part, self._optimizer, folder, self._lora.enabled)
        with warnings.catch_warnings(action="ignore"):  # that it is stepped without the optimizer
            for _ in range(steps):
                self.step_scheduler()

    def sizes(self, kind: TensorKind) -> dict[str, int]:
        """The bytes of each whole tensor of this stage, from one of its ranks."""
        tensors = self._tensors(kind) if self._mesh.leads_stage else {}
        return {name: tensor.numel() * self._dtype(kind, tensor).itemsize for name, tensor in tensors.items()}

    def gather(self, kind: TensorKind, names: list[str]) -> dict[str, Tensor]:
        """The named tensors, whole, from the first rank of the stage that has them."""
        return self._gather(kind, names, torch.device("cpu"))

    def send(self, names: list[str], link: transfer.Link) -> transfer.Bucket | None:
        """Start the named tensors on their way to an engine."""
        tensors = self._gather("refit", names, self._device)
        return transfer.send(link, tensors, self._device) if torch.distributed.get_rank() == link.source else None

    def _gather(self, kind: TensorKind, names: list[str], device: torch.device) -> dict[str, Tensor]:
        self._weights_away.come_back()

        def fetch(name: str) -> Tensor | None:
            return whole(self._part.tensors[name], self._device) if name in self._part.tensors else None

        tensors, gathered = self._tensors(kind), {}
        for name in filter(tensors.__contains__, names):
            value = whole(tensors[name], self._device)
            if kind in ("refit", "export"):
                value = lora.merged(name, value, fetch, self._lora)
            if self._mesh.leads_stage:
                gathered[name] = value.to(device, self._dtype(kind, tensors[name]), copy=True)
            progress.tick()
        return gathered

    def _dtype(self, kind: TensorKind, tensor: Tensor) -> torch.dtype:
        """Buffers keep theirs: FSDP does not cast them, so the engine must not get a router's bias rounded."""
        cast = kind == "refit" and isinstance(tensor, torch.nn.Parameter)
        return compute_dtype(self._policy.precision, self._device) if cast else tensor.dtype

    def _tensors(self, kind: TensorKind) -> dict[str, Tensor]:
        own = self._part.own
        if kind == "gradients":
            return {name: tensor.grad for name, tensor in own.items() if tensor.grad is not None}
        return {name: tensor for name, tensor in own.items() if kind == "masters" or not lora.is_adapter(name)}
