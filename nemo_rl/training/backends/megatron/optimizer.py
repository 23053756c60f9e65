# pyright: reportMissingImports=false
"""Wraps Megatron's gradient buffers, optimizer and scheduler in the interface of a torch optimizer."""

import logging
import math
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor, nn

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.training.backends.megatron.limits import optimizer_of
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.optimizer import build_scheduler, step_scheduler

logger = logging.getLogger(__name__)

_NORM_CHUNK = 1 << 16


@dataclass(frozen=True)
class OptimizerShard:
    """This rank's fp32 master copy of the elements `span` of a flattened parameter.

    Where several ranks hold the same shard, `first` is true on exactly one of them.
    """

    master: Tensor
    span: slice
    first: bool
    optimizer: Any

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.master, {})


class MegatronOptimizer:
    """Megatron's DDP gradient buffers and its optimizer, which by default shards its state over DP ranks."""

    def __init__(self, policy: PolicyConfig, model: Any, mesh: MegatronMesh) -> None:
        self._cfg = cfg = optimizer_of(policy)
        self._mesh = mesh
        for name, given in {"optimizer": policy.optimizer.kwargs, "scheduler": policy.scheduler}.items():
            if given and getattr(policy.megatron_cfg, name) and mesh.rank == 0:
                logger.info("%s.%s is used, and %s is not", policy.key("megatron_cfg"), name, policy.key(name))
        self.max_norm = policy.max_grad_norm if cfg.clip_grad is None else cfg.clip_grad or None
        # No overlap with the backward pass: it needs to know which pass is a step's last, and every pass to reach
        # every parameter.
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=cfg.use_distributed_optimizer
        )
        self.buffered = DistributedDataParallel(model.config, buffers, model, pg_collection=mesh.groups)
        settings = OptimizerConfig(
            **cfg.model_dump(exclude={"clip_grad"}, warnings=False),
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

    def _find_shards(self, model: nn.Module) -> Iterator[tuple[nn.Parameter, OptimizerShard]]:
        for part in self._parts:
            inner = part.optimizer
            if self._cfg.use_distributed_optimizer:
                for parameter, (group, at) in part.model_param_group_index_map.items():
                    span = part._get_model_param_range_map(parameter)["param"]
                    master = inner.param_groups[group]["params"][at]
                    yield parameter, OptimizerShard(master, slice(span.start, span.end), True, inner)
                continue
            masters = {master for group in inner.param_groups for master in group["params"]}
            for parameter in model.parameters():
                if (master := getattr(parameter, "main_param", parameter)) in masters:
                    yield parameter, OptimizerShard(master, slice(None), self._mesh.leads_copies(parameter), inner)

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
        self.buffered.restore_grad_buffers(synchronize=False)
        self.buffered.zero_grad_buffer()
        self._chain.zero_grad()

    def finish_gradients(self) -> None:
        """Sum the gradients over DP ranks, TP replicas and tied stages, and copy them to the master shards."""
        finalize_model_grads([self.buffered], pg_collection=self._mesh.groups)
        self._chain.prepare_grads()

    @torch.no_grad()
    def clip_gradients(
        self, parameters: Container[nn.Parameter], counted: Callable[[nn.Parameter], bool], device: torch.device
    ) -> float:
        """Clip the gradient of `parameters` and return its norm. Megatron's own step would apply a non-finite one."""
        gradients: dict[nn.Parameter, Any] = {p: s.master.grad for p, s in self.shards.items() if p in parameters}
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
        self._chain.step_with_ready_grads()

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
