"""The trainer on the driver. It plans micro-batches, hands them to the workers and adds up their results."""

import logging
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nemo_rl.batch import Batch
from nemo_rl.cluster import transfer
from nemo_rl.cluster.handle import Handle
from nemo_rl.cluster.interface import Remote, WorkerGroup
from nemo_rl.cluster.packed import BufferLayout
from nemo_rl.cluster.sizes import Sizes
from nemo_rl.cluster.stored_batch import StoredBatch, spans
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.durable import Fingerprint
from nemo_rl.errors import RunError, UserError
from nemo_rl.metrics import Count, Mean, Metrics, merge
from nemo_rl.models import quirks
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.loading import folder_of, load_config, model_folder, skeleton
from nemo_rl.models.mtp import with_mtp_layers
from nemo_rl.models.source import source_of
from nemo_rl.models.tensor_files import weight_files
from nemo_rl.models.writing import write_model
from nemo_rl.objectives.interface import Denominator, DistributionHead, Head, Loss
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.training import layout, optimizer
from nemo_rl.training.accumulation import GradientSum, Totals, added_up, means
from nemo_rl.training.flops import FlopCounter, WorkDone
from nemo_rl.training.interface import UnmergedWeights
from nemo_rl.training.packing import MicroBatchBudget, Share, plan
from nemo_rl.training.registry import backend_of
from nemo_rl.training.sizing import Sizing
from nemo_rl.training.spec import ModelSpec, TensorKind
from nemo_rl.training.state import shards
from nemo_rl.training.state.continued import with_its_adapter
from nemo_rl.training.state.initial import fetch_weights

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5
SAVE_TIMEOUT_S = 7200
_SAMPLES_IN_A_PART = 4  # for each data-parallel rank. With fewer, ranks would mostly wait for the longest sample.


def training_extra(policy: PolicyConfig) -> str:
    """Return the package extra whose environment the recipe's training workers run in."""
    return backend_of(policy).extra


def build_trainer(policy: PolicyConfig, workers: WorkerGroup, **settings: Any) -> "MeshTrainer":
    """Check the recipe against the model and build a trainer on `workers`. `settings` go to `ModelSpec`."""
    return MeshTrainer(_checked_spec(policy, workers, settings), workers)


def _checked_spec(policy: PolicyConfig, workers: WorkerGroup, settings: dict[str, Any]) -> ModelSpec:
    config, source = load_config(policy), source_of(policy)
    if source.lora and policy.parallelism.lora_cfg.enabled and not settings.get("frozen"):
        policy = with_its_adapter(policy, source, config, settings.get("scalar_head", False))
        settings = settings | {"continues_adapter": True}
    problems = layout.problems(policy, workers.size, config, workers.device_type)
    if problems := problems + ([] if settings.get("frozen") else optimizer.problems(policy)):
        raise UserError("\n".join(problems))
    fetch_weights(spec := ModelSpec(policy, config, **settings))  # here first, where progress can be seen
    for line in quirks.describe(config, policy.parallelism.tensor_parallel_size, policy.megatron_cfg.enabled):
        logger.info("Model quirk: %s", line)
    return spec


@dataclass(frozen=True)
class _Weights:
    """Implements `Weights` for a `MeshTrainer`."""

    trainer: "MeshTrainer"
    model: nn.Module | None

    def buckets(self, workers: WorkerGroup) -> Iterator[dict[str, Tensor]]:
        return self.trainer.tensors("refit")

    def source(self, workers: WorkerGroup, kind: TensorKind = "refit") -> transfer.Supply:
        trainer = self.trainer
        buckets = trainer.planned_buckets(kind, colocated=workers is trainer.workers)
        return transfer.Supply(trainer.workers, buckets, lambda planned: trainer.remote.call("send", kind, planned))

    def unmerged(self) -> UnmergedWeights | None:
        """Return the base and the adapter apart, or None without LoRA."""
        if (storage := self.trainer.base_storage) is None:
            return None
        own = worker.own if (worker := self.trainer.remote.local) and self.model else {}
        base = {name: tensor for name, tensor in own.items() if not tensor.requires_grad}
        shared = base if base and not any(isinstance(t, DTensor) or t.is_meta for t in base.values()) else None
        return UnmergedWeights(self.trainer.lora, storage, self.trainer.identity, shared, self.source)

    def offload(self, *, keep_weights: bool) -> None:
        self.trainer.remote.call("offload", keep_weights)
        for other in self.trainer.colocated_models:
            other.remote.call("offload", False)


class MeshTrainer:
    """Implements `Trainer` on a group of workers with any back end and parallel layout.

    Given another trainer's `remote`, it uses that trainer's model as it was at the start, which is how LoRA's
    reference model is made. A reference or colocated model has its own `role` in messages, and shares the
    `chosen` micro-batch sizes with the trainer that made it, whose checkpoints store them.
    """

    def __init__(
        self,
        spec: ModelSpec,
        workers: WorkerGroup,
        remote: Remote | None = None,
        role: str = "model",
        chosen: Sizes | None = None,
    ) -> None:
        self._spec, self.workers, self._policy = spec, workers, spec.policy
        self._layout = ParallelDims.of(spec.policy, workers.size)
        self._vocabulary = quirks.setting(spec.config, "vocab_size")
        self._packs = quirks.supports_packing(spec.config, spec.policy.megatron_cfg.enabled)
        self._adapter = remote is None
        self.lora, self.identity = spec.policy.parallelism.lora_cfg, object()
        self._skipped_in_a_row = self.updates = 0
        self.work = WorkDone()
        self._buckets: dict[TensorKind, list[tuple[range, list[BufferLayout]]]] = {}
        self.colocated_models = weakref.WeakSet[MeshTrainer]()  # other models, which are offloaded with this one
        self.remote = remote or workers.create(backend_of(spec.policy).worker, spec)
        self._sizing = Sizing(spec, workers, self.remote, role, chosen or Sizes("", {}))

    def infer(self, batch: Batch, head: Head) -> dict[str, Tensor]:
        if isinstance(batch, StoredBatch):
            return self._infer_stored(batch, head)
        outputs: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(batch.mask)))
        routes = None
        for tokens, inference in self._by_micro_batch("infer", batch, head, self._adapter):
            for name, values in inference.outputs.items():
                outputs[name][tokens] = values
            for route in inference.routes:
                if routes is None:
                    layers = quirks.setting(self._spec.config, "num_hidden_layers")
                    routes = route.experts.new_zeros(len(batch.mask), layers, route.experts.shape[1])
                routes[tokens[route.tokens], route.layer] = route.experts
        if self._policy.router_replay.enabled and not self._spec.frozen and "routed_experts" not in batch.tokens:
            if routes is None:
                raise UserError(f"{self._policy.key('router_replay')}.enabled=true, but no router can be replayed")
            batch.tokens["routed_experts"] = routes
        return dict(outputs)

    def _infer_stored(self, batch: StoredBatch, head: Head) -> dict[str, Any]:
        outputs: dict[str, list[Any]] = defaultdict(lambda: [None] * len(batch))
        for indices, names, handle in chain(*self._without_gradient("infer_stored", batch, head, self._adapter)[1]):
            for name, own in spans(handle, names, batch.lengths[indices]).items():
                for index, span in zip(indices, own, strict=True):
                    outputs[name][index] = span
        return dict(outputs)

    def infer_sharded(self, batch: Batch, head: DistributionHead) -> list[list[Handle[dict[str, Tensor]]]]:
        parts: list[list[Handle[dict[str, Tensor]]]] = [[] for _ in range(len(batch))]
        for own in self._without_gradient("infer_sharded", batch, head)[1]:
            for sample, part in own:
                parts[sample].append(part)
        return parts

    def trace(self, batch: Batch, head: Head) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield (module name, token indices, a fingerprint of its output at each token), in order of execution."""
        for tokens, trace in self._by_micro_batch("trace", batch, head):
            yield from ((name, tokens[at], values) for name, at, values in trace)

    def _by_micro_batch(self, method: str, batch: Batch, *args: Any) -> Iterator[tuple[Tensor, Any]]:
        """Yield (token indices in `batch`, a rank's result) for every micro-batch that is not a dummy."""
        work, results = self._without_gradient(method, batch, *args)
        for indices, result in zip(chain(*(own.indices for own in work)), chain(*results), strict=True):
            if indices:
                yield batch.token_indices(indices), result

    def _without_gradient(self, method: str, batch: Batch, *args: Any) -> tuple[list[Share], list[Any]]:
        """Call the workers' `method` on `batch`. Returns each rank's micro-batches and each rank's results."""

        def attempt() -> tuple[list[Share], list[Any]]:
            work = self._plan(batch, batch.units(), gradient=False)
            return work, self.remote.scatter(method, [(own, *args) for own in work])

        return self._sizing.retrying(attempt)

    def evaluate(self, batch: Batch, loss: Loss) -> Metrics:
        loss.check(batch)
        counts = loss.counts(batch)
        return means(self._sizing.retrying(lambda: self._sums(batch, loss, counts, batch.units(), [], True)), counts)

    def train(self, batch: Batch, loss: Loss, *, step_scheduler: bool = True) -> Metrics:
        steps = []
        for minibatch in batch.split(self._policy.train_global_batch_size or len(batch)):
            steps.append(self.backward(minibatch, loss) | self.step_optimizer())
        if step_scheduler:
            self.step_scheduler()
        return merge(steps)

    def step_optimizer(self) -> Metrics:
        norm, lr = self.remote.call("step")[0]
        self._count_skips(skipped := not math.isfinite(norm))
        norms = Mean(0, 0) if skipped else Mean(norm)
        return {"grad_norm": norms, "lr": Mean(lr), "skipped_updates": Count(int(skipped))}

    def step_scheduler(self) -> None:
        self.remote.call("step_scheduler")

    def backward(self, batch: Batch, loss: Loss) -> Metrics:
        """Compute the batch's gradient and leave it on the workers, without an optimizer step."""
        gradient = self.gradient_sum(loss)
        gradient.add(batch, last=True)
        return gradient.finish()

    def gradient_sum(self, loss: Loss) -> GradientSum:
        def reduce(tokens: int, flops: float) -> None:
            self.work.tokens += tokens
            self.work.flops += flops
            self.updates += 1  # already here, because Megatron moves the routers' biases when it reduces the gradients
            self.remote.call("finish_gradients")

        return GradientSum(loss, self.remote, self._sizing, partial(self._forward_backward, loss), reduce)

    def most_parts(self, samples: int) -> int:
        if self._policy.dropout or not all(self.remote.call("can_rescale")):  # dropout would repeat its masks
            return 1
        return max(1, samples // (_SAMPLES_IN_A_PART * self._layout.dp))

    def _forward_backward(
        self, loss: Loss, batch: Batch, counts: dict[Denominator, int], last: bool
    ) -> tuple[Totals, float]:
        """Add the batch's gradient to the workers', and return the loss's sums and the FLOPs.

        Groups whose gradient is known to be zero get only a forward pass.
        """
        groups = batch.samples["group"]
        every = self._policy.megatron_cfg.trains_on_every_sample(self._spec.config)
        moved = torch.isin(groups, groups[loss.needs_gradient(batch) | every]).tolist()
        units: dict[bool, list[list[int]]] = {False: [], True: []}
        for unit in batch.units():
            units[any(moved[index] for index in unit)].append(unit)
        totals = self._sums(batch, loss, counts, units[False], units[True], last)
        flops = self._cost.forward(batch, units[False]), self._cost.forward(batch, units[True])
        return totals, flops[0] + flops[1] * (1 + self._cost.backward)

    @cached_property
    def _cost(self) -> FlopCounter:
        return FlopCounter(self._spec)

    def _count_skips(self, skipped: bool) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"the gradient was not finite in {self._skipped_in_a_row} optimizer steps in a row, and none of them "
                f"changed the weights; check the rewards' scale, or lower {self._policy.key('optimizer')}.kwargs.lr"
            )
        if skipped:
            logger.warning("The gradient is not finite, so this optimizer step is skipped and the weights are kept.")

    def _sums(
        self,
        batch: Batch,
        loss: Loss,
        counts: dict[Denominator, int],
        without: list[list[int]],
        with_gradient: list[list[int]],
        last: bool,
    ) -> Totals:
        plans = self._plan(batch, without, gradient=False), self._plan(batch, with_gradient, gradient=True)
        arguments = (loss, counts) if last else (loss, counts, False)  # a user's back end may not take the third
        by_rank = [(*own, *arguments) for own in zip(*plans, strict=True)]
        return added_up(self.remote.scatter("forward_backward", by_rank))

    def _plan(self, batch: Batch, units: list[list[int]], *, gradient: bool) -> list[Share]:
        """Pack `units` into micro-batches, and return the list of them for each worker."""
        if self._spec.frozen:  # its routers choose for themselves
            batch = replace(batch, tokens={name: v for name, v in batch.tokens.items() if name != "routed_experts"})
        if (largest := batch.largest_id) >= self._vocabulary:
            raise UserError(
                f"token id {largest} is outside the model's {self._vocabulary} embeddings; "
                f"{self._policy.key('tokenizer')}.name must be a tokenizer of {self._policy.key('model_name')}"
            )
        budget = self._sizing.budget(gradient) if units else MicroBatchBudget()
        replicas = plan(batch, units, self._layout.dp, budget, self._policy.share_prefixes and self._packs)
        return [replicas[self._layout.data_rank(rank)] for rank in range(self.workers.size)]

    def reference(self) -> "MeshTrainer":
        shared = self.remote if self._policy.parallelism.lora_cfg.enabled else None
        spec = replace(self._spec, frozen=True)
        reference = MeshTrainer(spec, self.workers, shared, "reference", self._sizing.chosen)
        if not shared:
            self.colocated_models.add(reference)
        return reference

    def colocate(self, config: PolicyConfig, **settings: Any) -> "MeshTrainer":
        spec = _checked_spec(config, self.workers, settings)
        role = f"{'value' if spec.scalar_head else 'frozen' if spec.frozen else 'second'} model {config.model_name}"
        self.colocated_models.add(other := MeshTrainer(spec, self.workers, None, role, self._sizing.chosen))
        return other

    @cached_property
    def base_storage(self) -> BaseStorage | None:
        """How the workers store the frozen weights under a LoRA adapter, or None if there is no adapter."""
        if not self.lora.enabled or self._spec.frozen:
            return None
        return BaseStorage.of(self._policy, self._spec.config, self.remote.call("compute_dtype")[0])

    def weights(self) -> _Weights:
        return _Weights(self, self.remote.local.model if self.remote.local else None)

    def buckets(self, kind: TensorKind) -> Iterator[tuple[int, list[str]]]:
        """Yield (the rank that returns it, tensor names) for each bucket."""
        return ((ranks[0], list(one.entries)) for ranks, layouts in self._stages(kind) for one in layouts)

    def planned_buckets(self, kind: TensorKind, colocated: bool) -> list[transfer.Bucket]:
        """Return the buckets of a refit, in the order in which they travel."""
        stages = self._stages(kind)
        everyone = stages[0][0]
        if colocated and len(stages) == 1 and self._gathers_on == "all":
            return [transfer.Bucket(one, everyone, None) for one in stages[0][1]]
        return transfer.take_turns(stages, 1 if self._gathers_on == "first" else len(everyone))

    @cached_property
    def _gathers_on(self) -> str:
        return self.remote.call("gathers_on")[0]

    def _stages(self, kind: TensorKind) -> list[tuple[range, list[BufferLayout]]]:
        """Return each pipeline stage's ranks and buckets. An oversized tensor gets a bucket of its own."""
        if kind in self._buckets:
            return self._buckets[kind]
        limit, size = self._policy.refit_buffer_size_gb * 2**30, self.workers.size // self._layout.pp
        stages, seen = [], set()  # several stages may list a tensor, such as a vision tower's
        for first, listed in zip(count(0, size), self.remote.call("describe", kind)[::size]):
            own = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (dtype, shape) in listed.items()}
            groups = shards.bucketed({name: own[name].nbytes for name in own if name not in seen}, limit)
            stages.append((range(first, first + size), [BufferLayout.of({n: own[n] for n in g}) for g in groups]))
            seen.update(own)
        return self._buckets.setdefault(kind, stages)

    def trained_bytes(self) -> int:
        """Return the size of the weights that are trained, in fp32."""
        entries = (one.entries.values() for _, layouts in self._stages("gradients") for one in layouts)
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape, _ in chain(*entries))

    def tensors(self, kind: TensorKind) -> Iterator[dict[str, Tensor]]:
        """Gather the full tensors to the driver, one bucket at a time."""
        return (self.remote.call("gather", kind, names)[rank] for rank, names in self.buckets(kind))

    def trained(self) -> dict[str, Tensor]:
        buckets = (self.remote.call("gather", "masters", names)[rank] for rank, names in self.buckets("gradients"))
        return {name: tensor for bucket in buckets for name, tensor in bucket.items()}

    def export(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        config = self._spec.config
        model = with_mtp_layers(skeleton(config, scalar_head=self._spec.scalar_head), self._spec.mtp_layers)

        def find_base() -> Path:  # a checkpoint has only what its run built, and the model under it has the rest
            return own if weight_files(own := folder_of(config)) else model_folder(self._policy.model_name)

        write_model(folder, model, config, self.tensors("export"), find_base, dtype)

    def save(self, folder: Path) -> Callable[[], dict[str, Fingerprint]]:
        self._spec.config.save_pretrained(folder / "weights")
        self._sizing.chosen.write(folder)
        self.remote.call("begin_save", folder)

        def wait() -> dict[str, Fingerprint]:
            deadline = time.monotonic() + SAVE_TIMEOUT_S
            while None in (results := self.remote.call("saved")):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"rank {results.index(None)} was still writing after {SAVE_TIMEOUT_S} seconds")
                time.sleep(0.05)
            for result in results:
                if isinstance(result, OSError):
                    raise result
            return {name: entry for result in results for name, entry in result.items()}

        return wait

    def load(self, folder: Path, steps: int) -> None:
        self.remote.call("load", folder, steps)
        self._sizing.load(folder)
