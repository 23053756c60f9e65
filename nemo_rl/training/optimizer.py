"""Builds the optimizer and the LR scheduler that a recipe names, and checks them before a run starts."""

import inspect
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

from nemo_rl import plugins
from nemo_rl.config.schema.policy import Milestones, OptimizerConfig, PolicyConfig, SchedulerConfig
from nemo_rl.errors import UserError
from nemo_rl.training.proxy_optimizer import ProxyOptimizer

DEFAULT_LR = 5e-6
_TRIED_STEPS = 10_000


def build_optimizer(
    config: OptimizerConfig, parameters: Iterable[nn.Parameter], key: str = "policy.optimizer"
) -> Optimizer:
    optimizer_class = plugins.load(config.name, f"{key}.name")
    kwargs = {"lr": DEFAULT_LR, **config.kwargs}
    if optimizer_class in (torch.optim.AdamW, torch.optim.Adam) and not {"fused", "foreach"} & kwargs.keys():
        kwargs["fused"] = True
    groups: dict[object, list[nn.Parameter]] = {}  # one fused call cannot take DTensors of different meshes
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    build = partial(_construct, key, Optimizer, optimizer_class, kwargs=kwargs)
    by_shard = any(base.__module__.startswith("bitsandbytes.") for base in getattr(optimizer_class, "__mro__", ()))
    if by_shard or config.cpu_offload:
        return ProxyOptimizer(list(groups.values()), build, by_shard=by_shard, offload=config.cpu_offload)
    return build([{"params": group} for group in groups.values()])


def build_scheduler(policy: PolicyConfig, optimizer: Optimizer) -> LRScheduler | None:
    key = policy.key("scheduler")
    entries = policy.scheduler if isinstance(policy.scheduler, list) else [policy.scheduler]
    configs = [entry for entry in entries if isinstance(entry, SchedulerConfig)]
    milestones = entries[-1].milestones if entries and isinstance(entries[-1], Milestones) else []
    if configs and (len(milestones) != len(configs) - 1 or milestones != sorted(milestones)):
        raise UserError(
            f"{key} lists {len(configs)} schedulers, so its last item must be `milestones` with "
            f"{len(configs) - 1} ascending steps; found {milestones}"
        )
    schedulers = [
        _construct(key, LRScheduler, plugins.load(c.name, f"{key}.name"), optimizer, c.kwargs) for c in configs
    ]
    return SequentialLR(optimizer, schedulers, milestones) if len(schedulers) > 1 else next(iter(schedulers), None)


def _construct[T](key: str, kind: type[T], factory: Any, first: object, kwargs: dict[str, Any]) -> T:
    name = getattr(factory, "__name__", factory)
    try:
        built = factory(first, **kwargs)
    except Exception as error:
        takes = f"; it takes {', '.join(list(inspect.signature(factory).parameters)[1:])}" if callable(factory) else ""
        raise UserError(f"{key}: {name} refuses {kwargs} with {plugins.describe(error)}{takes}") from error
    if not isinstance(built, kind):
        raise UserError(f"{key}: {name} does not make a torch {kind.__name__}")
    return built


def step_scheduler(scheduler: LRScheduler, key: str = "the scheduler") -> None:
    try:
        scheduler.step()
    except Exception as error:
        raise UserError(
            f"{key} failed at step {scheduler.last_epoch} with {plugins.describe(error)}; "
            "it must take no arguments, and last as long as the run"
        ) from error


def _dummy_optimizer(policy: PolicyConfig) -> tuple[Optimizer, nn.Parameter]:
    """Build the optimizer on a dummy parameter, and take one step so that its state exists."""
    parameter = nn.Parameter(torch.ones(64, 64))
    parameter.grad = torch.ones(64, 64)
    optimizer = build_optimizer(config := policy.optimizer, [parameter], key := policy.key("optimizer"))
    try:
        optimizer.step()
    except Exception as error:
        raise UserError(f"{key}.name={config.name} cannot take a step: {plugins.describe(error)}") from error
    return optimizer, parameter


def state_bytes(policy: PolicyConfig, on_gpus: bool = False) -> float:
    """Return the bytes of optimizer state that a worker's device must hold for each trained element."""
    optimizer, parameter = _dummy_optimizer(policy)
    offload = policy.optimizer.cpu_offload
    if on_gpus and (offload or (isinstance(optimizer, ProxyOptimizer) and optimizer.is_paged)):
        return 0.0
    state = [v for name, v in optimizer.state[parameter].items() if torch.is_tensor(v) and "qmap" not in name]
    return sum(value.nbytes for value in state) / parameter.numel() + 8 * offload  # a weight's and a gradient's copy


def _require_savable(policy: PolicyConfig, optimizer: Optimizer, parameter: nn.Parameter) -> None:
    """Raise if a checkpoint could not hold the state, as with torchao's tensor classes or AdEMAMix's stack."""
    state = optimizer.state[parameter]
    subclassed = any(torch.is_tensor(value) and hasattr(value, "__tensor_flatten__") for value in state.values())
    if subclassed or (isinstance(optimizer, ProxyOptimizer) and state.get("state1", parameter).dim() > parameter.dim()):
        raise UserError(
            f"{policy.key('optimizer')}.name={policy.optimizer.name} has state that a checkpoint cannot hold; "
            "for 8-bit state use bitsandbytes.optim.AdamW8bit, or set checkpointing.save_optimizer=false"
        )


def problems(policy: PolicyConfig, steps: int | None = 1, *, saved: bool = False) -> list[str]:
    """Try the optimizer and `steps` steps of the scheduler on a dummy parameter, and return any error's message.

    `saved` says that the run's checkpoints hold the optimizer's state.
    """
    try:
        optimizer, parameter = _dummy_optimizer(policy)
        if saved:
            _require_savable(policy, optimizer, parameter)
        if scheduler := build_scheduler(policy, optimizer):
            with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler step with no optimizer step
                for _ in range(min(steps or _TRIED_STEPS, _TRIED_STEPS)):
                    step_scheduler(scheduler, policy.key("scheduler"))
    except UserError as error:
        return [str(error)]
    return []
