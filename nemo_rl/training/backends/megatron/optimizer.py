# pyright: reportMissingImports=false
"""Wraps Megatron's gradient buffers, optimizer and scheduler in the interface of a torch optimizer."""

import logging
import math
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor, nn

from nemo_rl.cluster import progress
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.training.backends.megatron.limits import optimizer_of
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.backends.megatron.overlap import Overlap
from nemo_rl.training.optimizer import build_scheduler, step_scheduler

logger = logging.getLogger(__name__)

_NORM_CHUNK = 1 << 16
_NOT_PASSED_ON = {"clip_grad", "optimizer_cpu_offload", "optimizer_offload_fraction"}


@dataclass(frozen=True)
class OptimizerShard:
    """This rank's fp32 master copy of the elements `span` of a flattened parameter.

    Where several ranks hold the same shard, `first` is true on exactly one of them.
    """

    master: Tensor
    gradient: Tensor  # a view of Megatron's buffer, which is on the device even if `master` is not
    span: slice
    first: bool
    optimizer: Any

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.master, {})


class MegatronOptimizer:
    """Megatron's DDP gradient buffers and its optimizer, which by default shards its state over DP ranks."""

    def __init__(self, policy: PolicyConfig, model: Any, mesh: MegatronMesh, overlaps: Container[str]) -> None:
        self._cfg = cfg = optimizer_of(policy)
        self._mesh = mesh
        for name, given in {"optimizer": policy.optimizer.kwargs, "scheduler": policy.scheduler}.items():
            if given and getattr(policy.megatron_cfg, name) and mesh.rank == 0:
                logger.info("%s.%s is used, and %s is not", policy.key("megatron_cfg"), name, policy.key(name))
        self.max_norm = policy.max_grad_norm if cfg.clip_grad is None else cfg.clip_grad or None
        reduces, gathers = "overlap_grad_reduce" in overlaps, "overlap_param_gather" in overlaps
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=cfg.use_distributed_optimizer,
            overlap_grad_reduce=reduces or gathers,  # without it, a buffer is one bucket
            overlap_param_gather=gathers,
        )
        self.buffered = DistributedDataParallel(model.config, buffers, model, pg_collection=mesh.groups)
        self.overlap = Overlap(self.buffered, reduces)
        settings = OptimizerConfig(
            **cfg.model_dump(exclude=_NOT_PASSED_ON, warnings=False),
            clip_grad=0.0,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
        )
        self._chain = get_megatron_optimizer(
            settings,
            [self.buffered],
            config_overrides=None if policy.megatron_cfg.optimizer else {},  # torch's optimizers decay everything
            use_gloo_process_groups=False,
            pg_collection=mesh.groups,
        )
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        self.shards = dict(self._find_shards(model))
        for group in self.param_groups:
            group["weight_decay"] = cfg.weight_decay * group["wd_mult"]  # Megatron leaves this to its scheduler
            if "fused" in group:  # torch's, which stands in where Transformer Engine is missing
                group["fused"] = True
        self._on_host: list[tuple[OptimizerShard, Tensor, dict[str, Any]]] = []  # with its weights and its group
        if fraction := policy.offloaded_fraction:
            self._move_to_host(fraction)
            if mesh.rank == 0:
                logger.info("%.0f%% of the master weights and the optimizer's state are on the host.", 100 * fraction)

    def _find_shards(self, model: Any) -> Iterator[tuple[nn.Parameter, OptimizerShard]]:
        for part in self._parts:
            inner = part.optimizer
            if self._cfg.use_distributed_optimizer:
                for parameter, (group, at) in part.model_param_group_index_map.items():
                    span = part._get_model_param_range_map(parameter)["param"]
                    master, span = inner.param_groups[group]["params"][at], slice(span.start, span.end)
                    yield parameter, OptimizerShard(master, parameter.main_grad.view(-1)[span], span, True, inner)
                continue
            masters = {master for group in inner.param_groups for master in group["params"]}
            for parameter in model.parameters():
                if (master := getattr(parameter, "main_param", parameter)) in masters:
                    first = self._mesh.leads_copies(parameter)
                    yield parameter, OptimizerShard(master, parameter.main_grad, slice(None), first, inner)

    def _move_to_host(self, fraction: float) -> None:
        """Move the largest shards, until they hold `fraction` of the elements, to optimizers of their own on the host.

        This is ZeRO-Offload (Ren et al., 2021). Megatron's own version runs on nothing but CUDA.
        """
        groups = {master: group for group in self.param_groups for master in group["params"]}
        left = fraction * sum(master.numel() for master in groups)
        kind = torch.optim.AdamW if self._cfg.optimizer == "adam" else torch.optim.SGD
        for parameter, shard in sorted(self.shards.items(), key=lambda item: -item[1].master.numel()):
            if left <= 0:
                break
            left -= shard.master.numel()
            weights, group = parameter.data.view(-1)[shard.span].view_as(shard.master), groups.pop(shard.master)
            master = torch.empty(weights.shape, dtype=torch.float32, pin_memory=weights.is_cuda).copy_(weights)
            if shard.master.dtype != weights.dtype:  # free Megatron's master; it then copies the weights to themselves
                shard.master.data, shard.master.grad_dtype = weights, None  # pyright: ignore[reportAttributeAccessIssue]
            self.shards[parameter] = replace(shard, master=master, optimizer=kind([master], fused=True))
            self._on_host.append((self.shards[parameter], weights, group))
        for group in self.param_groups:
            group["params"] = [master for master in group["params"] if master in groups]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._chain.param_groups

    @property
    def state_keys(self) -> list[str]:
        """The names of the state tensors that each parameter has once it has been updated."""
        if self._cfg.optimizer == "adam":
            return ["exp_avg", "exp_avg_sq"]
        return ["momentum_buffer"] if self._cfg.sgd_momentum else []

    def zero_grad(self) -> None:
        self.overlap.abandon_reduction()
        self.buffered.restore_grad_buffers(synchronize=False)
        self.buffered.zero_grad_buffer()
        self._chain.zero_grad()

    def finish_gradients(self) -> None:
        """Sum the gradients over DP ranks, TP replicas and tied stages, and copy them to the master shards."""
        self.overlap.wait_for_weights()  # if the step had no pass
        finalize_model_grads([self.buffered], pg_collection=self._mesh.groups)
        self._chain.prepare_grads()

    @torch.no_grad()
    def clip_gradients(
        self, parameters: Container[nn.Parameter], counted: Callable[[nn.Parameter], bool], device: torch.device
    ) -> float:
        """Clip the gradient of `parameters` and return its norm. Megatron's own step would apply a non-finite one."""
        gradients = {p: s.gradient for p, s in self.shards.items() if p in parameters}
        squares = torch.zeros((), dtype=torch.float64, device=device)
        for parameter, gradient in gradients.items():
            if self.shards[parameter].first and counted(parameter):
                # In chunks: one fp32 sum over a whole embedding would lose digits, and differently in each layout.
                body, tail = gradient.view(-1).tensor_split([gradient.numel() // _NORM_CHUNK * _NORM_CHUNK])
                for rows in (body.view(-1, _NORM_CHUNK), tail[None]):
                    squares += torch.linalg.vector_norm(rows, dim=1).double().square().sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if self.max_norm is not None and self.max_norm < norm < math.inf:
            for gradient in gradients.values():
                gradient.mul_(self.max_norm / norm)
        return norm

    def step(self) -> None:
        self.overlap.wait_for_weights()
        self._step_on_host()
        self._chain.step_with_ready_grads()
        self.overlap.gather_weights()

    @torch.no_grad()
    def _step_on_host(self) -> None:
        """Update each shard as soon as its gradient has been copied, while the later ones are still on their way."""
        copies = []
        for shard, weights, _ in self._on_host:
            shard.master.grad = shard.gradient.to("cpu", non_blocking=True)
            copies.append(torch.get_device_module(weights.device).Event())
            copies[-1].record()
        for (shard, weights, group), copy in zip(self._on_host, copies, strict=True):
            (own,) = shard.optimizer.param_groups
            own.update({key: group[key] for key in ("lr", "betas", "eps", "momentum", "weight_decay") if key in own})
            copy.synchronize()
            shard.optimizer.step()
            shard.master.grad = None
            weights.copy_(shard.master, non_blocking=True)
            progress.tick()

    def make_state(self) -> None:
        """Allocate the state by a step with zero gradients. The caller then overwrites the weights."""
        self.zero_grad()
        self._chain.prepare_grads()
        self.step()
        self.zero_grad()

    def set_updates(self, count: int) -> None:
        """Set Adam's step count. Megatron's own loading shares one tensor, which every parameter then increments."""
        for group in self.param_groups:
            if "step" in group:  # Transformer Engine's
                group["step"] = count
        for shard in self.shards.values():
            if "step" in shard.state:
                shard.state["step"].fill_(count)


class MegatronScheduler:
    """Follows `megatron_cfg.scheduler` if it is set, and otherwise `policy.scheduler`.

    The latter is a torch scheduler, so it drives a dummy torch optimizer whose settings are copied to Megatron's.
    """

    def __init__(self, policy: PolicyConfig, optimizer: MegatronOptimizer) -> None:
        cfg, schedule = optimizer_of(policy), policy.megatron_cfg.scheduler
        self._optimizer, self._megatron, self._torch = optimizer, None, None
        if schedule:
            decay = cfg.weight_decay if schedule.end_weight_decay is None else schedule.end_weight_decay
            self._megatron = OptimizerParamScheduler(
                optimizer,
                init_lr=min(schedule.lr_warmup_init, cfg.lr),  # with no warm-up it is unused, and may be anything
                max_lr=cfg.lr,
                min_lr=min(cfg.min_lr, cfg.lr),
                lr_warmup_steps=schedule.lr_warmup_iters,
                lr_decay_steps=max(schedule.lr_decay_iters or 0, schedule.lr_warmup_iters + 1),
                lr_decay_style=schedule.lr_decay_style,
                start_wd=decay,
                end_wd=decay,
                wd_incr_steps=1,
                wd_incr_style="constant",
            )
            return
        stand_in = [nn.Parameter(torch.zeros(1))]
        if cfg.optimizer == "adam":
            self._stand_in = torch.optim.AdamW(stand_in, cfg.lr, (cfg.adam_beta1, cfg.adam_beta2))
        else:
            self._stand_in = torch.optim.SGD(stand_in, cfg.lr, cfg.sgd_momentum)
        self._torch = build_scheduler(policy, self._stand_in)
        self._copy()

    def step(self) -> None:
        if self._megatron:
            self._megatron.step(1)
        elif self._torch:
            with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler step with no optimizer step
                step_scheduler(self._torch)
            self._copy()

    def _copy(self) -> None:
        (steered,) = self._stand_in.param_groups
        for group in self._optimizer.param_groups:
            group.update({key: steered[key] for key in ("lr", "betas", "momentum") if key in steered})
