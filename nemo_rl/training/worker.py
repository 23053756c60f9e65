"""One rank of a trainer: the methods that `MeshTrainer` calls on it, and the few that a back end implements."""

import gc
import math
import warnings
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.batch import to_device
from nemo_rl.cluster import progress, sizes, transfer
from nemo_rl.cluster.devices import release_cache
from nemo_rl.cluster.handle import Handle
from nemo_rl.cluster.interface import Rank
from nemo_rl.durable import Fingerprint
from nemo_rl.errors import one_line
from nemo_rl.models import frozen, lora
from nemo_rl.objectives.interface import Denominator, DistributionHead, Head, Loss
from nemo_rl.parallel.dtensor import local
from nemo_rl.parallel.pipeline import run_schedule
from nemo_rl.training.forward import DeviceMicroBatch, Forward
from nemo_rl.training.memory_estimate import LASTING, estimate
from nemo_rl.training.optimizer import step_scheduler
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import Inference, ModelSpec, OutOfMemory, TensorKind
from nemo_rl.training.state import shards
from nemo_rl.training.state.offload import Offload
from nemo_rl.training.state.reference import InitialValues
from nemo_rl.training.state.saving import Snapshot, begin_writing, read_scalars

_STORED_BYTES = 4 << 20  # each object costs the driver time, and a rank fetches the whole of any that it needs
_STEPS_TAKEN = "lora_dropout.steps_taken"
_IN_THIS_PROCESS: "weakref.WeakSet[TrainingWorker]" = weakref.WeakSet()  # the models that share this rank's device


class TrainingWorker(ABC):
    """The base class of one rank of a training back end.

    `module` is the part of the model that this rank holds. `own` maps the Hugging Face `state_dict` names of this
    pipeline stage's tensors to tensors with their full, unsharded shapes. A tied tensor appears only on the stage that
    has its first name. The values in `own` are never read, so they may be on the meta device.
    """

    model: nn.Module | None = None
    """The Hugging Face model, if an engine in this process may generate with it directly."""
    optimizer: Any = None
    """Any object with `step`, `zero_grad` and `param_groups`, or None for a frozen model."""
    scheduler: Any = None
    packed: Mapping[str, torch.Size] = {}
    """The true shapes of those of `own` that are packed in NF4."""

    def __init__(self, spec: ModelSpec, forward: Forward, module: nn.Module, own: dict[str, Tensor]) -> None:
        self.spec, self.forward, self.module, self.own = spec, forward, module, own
        self.mesh, self.device = forward.mesh, forward.device
        self.lora = spec.policy.parallelism.lora_cfg
        self._weights_away, self._state_away = Offload(self.device), Offload(self.device)
        self._abandoned_passes = 0
        self._steps_taken = 0  # by the optimizer. It keys dropout.
        _IN_THIS_PROCESS.add(self)

    # What a back end supplies.

    @abstractmethod
    def full_tensor(self, kind: TensorKind, name: str) -> Tensor:
        """One of `own`, or its gradient. All ranks of the stage ask together, and only the first's answer is used."""

    @abstractmethod
    def finish_gradients(self) -> None:
        """Reduce the partial gradients across ranks, so that they equal those of a single device."""

    @abstractmethod
    def clip_gradients(self) -> float:
        """Clip the gradient to the recipe's limit, and return its norm before clipping, the same on every rank."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Copy this rank's share of a checkpoint to the host. With LoRA, only the trained weights are included.

        Without `spec.save_optimizer`, the optimizer's state is not written, and so need not be copied.
        """

    @abstractmethod
    def restore(self, folder: Path) -> None:
        """Read the weights and optimizer state from a checkpoint, whichever parallel layout wrote it.

        If the checkpoint has no optimizer state, the optimizer is left as it was built.
        """

    @abstractmethod
    def blocks(self) -> dict[str, nn.Module]:
        """Return the modules whose outputs `nemo-rl verify` compares, under their Hugging Face names."""

    def gathers_on(self) -> Literal["first", "any", "all"]:
        """Say which ranks of a stage can have a full tensor. Unless it is only the first, they share a refit's sending.

        With "any" that is the rank that `full_tensor_on` is asked for, and with "all" every rank's answer is right.
        """
        return "first"

    def full_tensor_on(self, kind: TensorKind, name: str, to: int) -> Tensor:
        """`full_tensor`, of which only the answer of the stage's rank `to` is used."""
        return self.full_tensor(kind, name)

    def optimizer_state(self) -> Iterable[Tensor]:
        """Return the optimizer's tensors, which can be offloaded between optimizer steps."""
        return [value for own in self.optimizer.state.values() for value in own.values() if isinstance(value, Tensor)]

    def trained_parameters(self) -> dict[str, Tensor]:
        """Under LoRA, return by name the trained tensors that the forward pass reads, as full tensors or DTensors."""
        return {name: tensor for name, tensor in self.own.items() if tensor.requires_grad}

    def abandon_pass(self) -> bool:
        """Discard the state of a pass that ran out of memory, and return whether another pass can run.

        It is called only when there is a single worker.
        """
        return True

    # Memory.

    def device_kind(self) -> str:
        return sizes.device_kind(self.device)

    def compute_dtype(self) -> torch.dtype:
        return self.forward.dtype

    def tokens_that_fit(self, gradient: bool, most: int) -> float:
        """Estimate how many tokens of a micro-batch fit once every model on the device has allocated its state.

        The estimate is made for `most` tokens and scaled. The result is negative if the models alone do not fit.
        """
        parts = self._estimate(most, gradient)
        room = sizes.free_bytes(self.device) - sum(worker._bytes_to_come() for worker in _IN_THIS_PROCESS)
        passing = sum(parts.get(name, 0) for name in ("gathered weights", "converted weights", "head"))
        return most * (room - passing) / parts["activations"]

    def _estimate(self, tokens: int, gradient: bool) -> dict[str, int]:
        spec = self.spec
        arguments = spec.policy, spec.config, dist.get_world_size(), self.forward.dtype, tokens
        return estimate(*arguments, reference=False, scalar_head=spec.scalar_head, on_gpus=True, gradient=gradient)

    def _bytes_to_come(self) -> int:
        """Count what this model has yet to allocate: offloaded tensors, or its gradients and optimizer state."""
        away = self._weights_away.nbytes + self._state_away.nbytes
        if self.optimizer is None or self.spec.policy.parallelism.cpu_offload:
            return away
        weights = list(self.module.parameters())
        tensors = [*weights, *(weight.grad for weight in weights if weight.grad is not None), *self.optimizer_state()]
        storages = [local(tensor.detach()).untyped_storage() for tensor in tensors if tensor.device == self.device]
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        parts = self._estimate(1, gradient=True)
        return max(away, sum(parts.get(name, 0) for name in LASTING) - held)

    # Passes.

    def infer(self, micro_batches: list[MicroBatch], head: Head, adapter: bool) -> list[Inference]:
        """Compute the head's outputs for each micro-batch without a gradient.

        With `adapter=False`, a model with LoRA runs as it was at the start of training.
        """
        results = [Inference({}, []) for _ in micro_batches]

        def keep(index: int, work: DeviceMicroBatch, outputs: dict[str, Tensor]) -> None:
            if self.mesh.reports:
                results[index].outputs.update({name: _to_host(values) for name, values in outputs.items()})
            results[index].routes.extend(replace(r, experts=_to_host(r.experts)) for r in self.forward.routes(work))

        with nullcontext() if adapter else self._as_at_the_start():
            self.run(micro_batches, head, keep, backward=False)
        self._wait_for_copies()
        return results

    def infer_stored(
        self, micro_batches: list[MicroBatch], head: Head, adapter: bool
    ) -> list[tuple[list[int], list[str], Handle[dict[str, Tensor]]]]:
        """Like `infer`, but return (sample indices, the outputs' names, a handle to them) for runs of micro-batches."""
        results = self.infer(micro_batches, head, adapter)
        own = [(micro.indices, result.outputs) for micro, result in zip(micro_batches, results, strict=True)]
        own = [(indices, outputs) for indices, outputs in own if indices and outputs]
        sizes = {str(at): sum(values.nbytes for values in outputs.values()) for at, (_, outputs) in enumerate(own)}
        stored = []
        for run in ([own[int(at)] for at in names] for names in shards.bucketed(sizes, _STORED_BYTES)):
            fields = {name: torch.cat([outputs[name].float() for _, outputs in run]) for name in run[0][1]}
            stored.append(([index for indices, _ in run for index in indices], list(fields), Handle.of(fields)))
        return stored

    def _as_at_the_start(self) -> AbstractContextManager[None]:
        self._weights_away.come_back()
        return self._initial_values.in_place() if self._initial_values else lora.switched_off(self.module)

    @cached_property
    def _initial_values(self) -> InitialValues | None:
        """The starting values of what is trained, unless switching the adapters off already gives that model."""
        needed = self.spec.continues_adapter or self.lora.modules_to_save
        return InitialValues(self.spec, self.trained_parameters()) if needed else None

    def infer_sharded(
        self, micro_batches: list[MicroBatch], head: DistributionHead
    ) -> list[tuple[int, Handle[dict[str, Tensor]]]]:
        """Run a head whose outputs stay on this rank, and return (sample index, handle) for each sample.

        A handle refers to the `positions` of the sample that this rank computed, and to the head's outputs at those.
        """
        kept: list[tuple[MicroBatch, dict[str, Tensor]]] = []

        def keep(index: int, work: DeviceMicroBatch, outputs: dict[str, Tensor]) -> None:
            if self.mesh.last_stage and not (self.mesh.tp and self.mesh.tp.rank()):
                kept.append((micro_batches[index], {name: _to_host(values) for name, values in outputs.items()}))

        self.run(micro_batches, head, keep, backward=False)
        self._wait_for_copies()
        parts = []
        while kept:
            micro, outputs = kept.pop(0)
            tokens, starts = outputs.pop("tokens"), micro.batch.starts
            bounds = [*torch.searchsorted(tokens, starts).tolist(), len(tokens)]
            for at, sample in enumerate(micro.indices):
                if len(positions := tokens[(rows := slice(bounds[at], bounds[at + 1]))] - starts[at]):
                    own = {name: values[rows] for name, values in outputs.items()}
                    parts.append((sample, Handle.of(own | {"positions": positions})))
        return parts

    def trace(self, micro_batches: list[MicroBatch], head: Head) -> list[list[tuple[str, Tensor, Tensor]]]:
        """Return, for each micro-batch, the `Forward.fingerprints` of each block's and each norm's output."""
        seen: dict[str, Any] = {}
        traces = []
        with ExitStack() as hooks:
            for name, module in self.blocks().items():
                hooks.enter_context(module.register_forward_hook(lambda *call, name=name: seen.update({name: call[2]})))
            self.run(
                micro_batches, head, lambda _, work, __: traces.append(self.forward.fingerprints(work, seen)), False
            )
        return traces

    def forward_backward(
        self,
        forward_only: list[MicroBatch],
        trained: list[MicroBatch],
        loss: Loss,
        counts: dict[Denominator, int],
        last: bool = True,
    ) -> dict[tuple[str, Denominator], float]:
        """Run the forward and backward passes of a step, and return the sums of the loss and of its metrics.

        Only the micro-batches in `trained` get a backward pass, which adds to the parameters' gradients. `counts` has
        the whole batch's denominators, by which the loss is divided. `last` is false if more calls follow before
        `finish_gradients`, so that no reduction may start yet. Only a worker that `can_rescale` is ever given it.
        """
        totals: dict[tuple[str, Denominator], Tensor] = {}

        def objective(micro: MicroBatch, work: DeviceMicroBatch, outputs: dict[str, Tensor]) -> Tensor | None:
            if not self.mesh.last_stage:
                return None
            if not micro.indices:  # a dummy micro-batch joins every collective but adds nothing
                return torch.stack(list(outputs.values())).sum() * 0
            result = loss(outputs, work.batch)
            for name, part in [*(("loss", term) for term in result.terms), *result.metrics.items()]:
                totals[name, part.per] = totals.get((name, part.per), 0) + part.total.detach().double()
            terms = [term.total / max(counts[term.per], 1) for term in result.terms]
            return torch.stack(terms).sum() * self.mesh.averaged

        self.run(forward_only, loss.head, lambda i, *rest: objective(forward_only[i], *rest), backward=False)
        self.run(trained, loss.head, lambda i, *rest: objective(trained[i], *rest), backward=True)
        if not (totals and self.mesh.reports):
            return {}
        values = torch.stack([to_device(total, self.device).reshape(()) for total in totals.values()])
        return dict(zip(totals, values.tolist(), strict=True))  # the one place where the host waits

    def _wait_for_copies(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def run(
        self,
        micro_batches: list[MicroBatch],
        head: Head,
        finish: Callable[[int, DeviceMicroBatch, dict[str, Tensor]], Tensor | None],
        backward: bool,
    ) -> None:
        """Run the micro-batches through the pipeline, and pass each one's outputs to `finish`, which gives the loss.

        It raises `OutOfMemory` if a micro-batch does not fit. The step's gradients must then be discarded.
        """
        self._weights_away.come_back()
        begun: list[MicroBatch] = []
        dropout = backward and self.spec.policy.dropout > 0

        @cache
        def prepare(index: int) -> DeviceMicroBatch:
            begun.append(micro_batches[index])
            return self.forward.prepare(micro_batches[index])

        def forward(index: int, received: Tensor | None) -> Any:
            work = prepare(index)
            prepare.cache_clear()
            if dropout:
                self._seed_dropout(index)
            outputs = self.forward(work, head, received)
            objective = finish(index, work, outputs)
            return objective if self.mesh.last_stage else outputs["hidden"]

        def boundary(index: int) -> Tensor:
            return self.forward.boundary(prepare(index))

        try:
            with torch.set_grad_enabled(backward), self._dropping() if dropout else nullcontext():
                return run_schedule(self.mesh, len(micro_batches), boundary, forward, backward)
        except torch.OutOfMemoryError as error:
            report = one_line(str(error), 400)
        # Only now, with the error and its frames gone, can the pass's tensors be freed. Other ranks would be waiting
        # in a collective that this one has left, and NCCL has no way back from that.
        self._abandoned_passes += 1
        recovered = dist.get_world_size() == 1 and self.abandon_pass()
        gc.collect()
        release_cache(self.device)
        micro = max(begun[-self.mesh.stages :], key=lambda micro: micro.tokens)  # a pipeline has several under way
        raise OutOfMemory(micro.tokens, len(micro.batch.units()), backward, recovered, report)

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        """Turn on LoRA's dropout, and afterwards leave the process's random state as it was."""
        kind, rate = self.device.type, self.spec.policy.dropout
        with torch.random.fork_rng([self.device] * (kind != "cpu"), device_type=kind), lora.dropping(self.module, rate):
            yield

    def _seed_dropout(self, index: int) -> None:
        """Key a micro-batch's masks. TP ranks draw the same, since their replicated layers must stay alike."""
        rank = dist.get_global_rank(self.mesh.tp, 0) if self.mesh.tp else self.mesh.rank
        torch.manual_seed(zlib.crc32(f"{self.spec.seed} {self._steps_taken} {rank} {index}".encode()))

    # Updates.

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()

    def abandoned_passes(self) -> int:
        """Count the passes that have run out of memory. Each may have spoilt the gradients."""
        return self._abandoned_passes

    def can_rescale(self) -> bool:
        """Return whether the gradients come from the loss alone, and are the `.grad` of the optimizer's parameters."""
        return False

    @torch.no_grad()
    def rescale_gradients(self, factor: float) -> None:
        for parameter in (own for group in self.optimizer.param_groups for own in group["params"]):
            local(parameter.grad).mul_(factor)

    def step(self) -> tuple[float, float]:
        """Clip the gradient and, if it is finite, update the weights. Returns its unclipped norm and the LR."""
        norm = self.clip_gradients()
        self._steps_taken += 1
        if math.isfinite(norm):
            self.come_back()
            self.optimizer.step()
        self.clear_gradients()
        return norm, float(self.optimizer.param_groups[0]["lr"])

    def step_scheduler(self) -> None:
        if self.scheduler:
            step_scheduler(self.scheduler)

    def offload(self, keep_weights: bool) -> None:
        """Move the optimizer's state to the host, and the weights too unless `keep_weights` is set."""
        if self.optimizer:
            self._state_away.leave(self.optimizer_state())
        if not keep_weights:
            self._weights_away.leave(self.module.parameters())

    def come_back(self) -> None:
        """Move everything that was offloaded back to the device."""
        self._weights_away.come_back()
        self._state_away.come_back()

    # Checkpoints.

    def begin_save(self, folder: Path) -> None:
        """Take a snapshot and start writing it in the background. `saved` reports the outcome."""
        self.come_back()
        snapshot = self.snapshot()
        if self.spec.policy.dropout:
            snapshot.scalars[_STEPS_TAKEN] = self._steps_taken
        self._saving = begin_writing(snapshot, folder, self.mesh, self.spec.save_optimizer)

    def saved(self) -> dict[str, Fingerprint] | OSError | None:
        """Return the files that this rank wrote, the error that stopped it, or None while it is still writing."""
        if not self._saving.done():
            return None
        return error if isinstance(error := self._saving.exception(), OSError) else self._saving.result()

    def load(self, folder: Path, steps: int) -> None:
        """Restore a checkpoint, and step the scheduler `steps` times, so that a changed LR schedule takes effect."""
        self.come_back()
        self.restore(folder)
        self._steps_taken = int(read_scalars(folder).get(_STEPS_TAKEN, 0))
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler step with no optimizer step
            for _ in range(steps):
                self.step_scheduler()

    # Whole tensors.

    def describe(self, kind: TensorKind) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Return the dtype and shape of each full tensor of this stage. Only the stage's first rank lists any."""
        tensors, true = self._tensors(kind) if self.mesh.leads_stage else {}, {} if kind == "base" else self.packed
        return {name: (self._dtype(kind, t), tuple(true.get(name, t.shape))) for name, t in tensors.items()}

    def gather(self, kind: TensorKind, names: list[str]) -> dict[str, Tensor]:
        """Gather the named tensors to host memory. Only the first rank of the stage that has them returns any."""
        tensors, gathered = self._tensors(kind), {}
        for name in filter(tensors.__contains__, names):
            value = self._gather(kind, name, 0)
            if self.mesh.leads_stage:
                gathered[name] = value.to("cpu", self._dtype(kind, tensors[name]), copy=True)
        return gathered

    def send(self, kind: TensorKind, planned: transfer.Transfer) -> None:
        """Take the trainer's part in a refit."""
        transfer.send(planned, Rank(self.mesh.rank, dist.get_world_size(), self.device), partial(self._gather, kind))

    def _gather(self, kind: TensorKind, name: str, to: int) -> Tensor:
        """Gather a tensor on the stage's rank `to`, unpacked and with its adapter merged in if `kind` asks for that."""
        self._weights_away.come_back()

        def fetch(name: str) -> Tensor | None:
            return self.full_tensor_on(kind, name, to).float() if name in self.own else None

        value = self.full_tensor_on(kind, name, to)
        if name in self.packed and kind != "base":
            value = frozen.decode(value, self.packed[name], self._dtype(kind, self.own[name]))
        if self.lora.enabled and kind in ("refit", "export"):
            value = lora.merged(name, value, fetch, self.lora)
        progress.tick()
        return value

    def _dtype(self, kind: TensorKind, tensor: Tensor) -> torch.dtype:
        """A refit casts parameters to the compute dtype. Buffers, such as a router's bias, stay as in training."""
        if not (isinstance(tensor, nn.Parameter) and (tensor.is_floating_point() or tensor.dtype == torch.uint8)):
            return tensor.dtype
        if kind == "base":
            return min(tensor.dtype, self.forward.dtype, key=lambda dtype: dtype.itemsize)
        return self.forward.dtype if kind in ("refit", "adapter") else torch.float32

    def _tensors(self, kind: TensorKind) -> dict[str, Tensor]:
        if kind in ("gradients", "adapter", "base"):
            return {name: tensor for name, tensor in self.own.items() if tensor.requires_grad == (kind != "base")}
        return {name: tensor for name, tensor in self.own.items() if kind == "masters" or not lora.is_adapter(name)}


def _to_host(tensor: Tensor) -> Tensor:
    """Start a copy, which must not be read before `TrainingWorker._wait_for_copies`."""
    return tensor.to("cpu", non_blocking=True)
