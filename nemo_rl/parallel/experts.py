"""Expert parallelism, which sends tokens to the ranks that hold their experts, and router replay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from nemo_rl.parallel.collectives import all_to_all
from nemo_rl.parallel.dtensor import run_locally


def expert_modules(model: nn.Module) -> list[Any]:
    """Return the modules that hold a layer's experts, which are stacked along their parameters' first axis."""
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def dispatch_tokens(experts: Any, group: ProcessGroup) -> None:
    """Make experts that are sharded over `group` behave as if all of them were here."""
    experts.num_experts //= group.size()
    run_locally(experts)
    experts.forward = partial(_dispatch, experts.forward, experts.num_experts, group)


def _dispatch(
    forward: Callable[..., Tensor], per_rank: int, group: ProcessGroup, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Send each token to its experts' ranks, run the experts there, and return the weighted sum of their outputs.

    `hidden` is [tokens, hidden], and `chosen` and `weights` are [tokens, k]. Each rank has `per_rank` experts.
    """
    expert, order = chosen.flatten().sort(stable=True)
    counts = torch.bincount(expert // per_rank, minlength=group.size())
    even = [1] * group.size()
    send, receive = counts.tolist(), all_to_all(counts, group, even, even).tolist()
    inputs = all_to_all(hidden.index_select(0, order // chosen.shape[1]), group, send, receive)
    expert = all_to_all(expert % per_rank, group, send, receive)
    # One row of zeros keeps a rank that was sent nothing in the graph, and so in the backward pass's collectives.
    inputs, expert = nn.functional.pad(inputs, (0, 0, 0, 1)), nn.functional.pad(expert, (0, 1))
    outputs = forward(inputs, expert[:, None], weights.new_ones(len(expert), 1))[:-1]
    outputs = all_to_all(outputs, group, receive, send).index_select(0, order.argsort())
    return (outputs.unflatten(0, chosen.shape) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)


def router_of(layer: nn.Module) -> nn.Module | None:
    """Return the first module in `layer` that chooses experts, if it has one."""
    return next((module for name, module in layer.named_modules() if name.split(".")[-1] in ("gate", "router")), None)


def replay_routes(layer: nn.Module, index: int, experts: int, keyword: str = "attender") -> None:
    """Have a layer's router use `attender.routes[index]` where that is set, and record its choice there where not.

    Only the choice is replayed. The weights of the chosen experts come from the current router, with their gradient.
    `keyword` is the layer's argument that has the `routes`.
    """
    if (router := router_of(layer)) is None:
        return
    mode = _Replay(index, experts)
    layer_forward, router_forward = layer.forward, router.forward

    def run_layer(*args: Any, **kwargs: Any) -> Any:
        mode.routes = getattr(kwargs.get(keyword), "routes", {})  # the engine's attender has none
        return layer_forward(*args, **kwargs)

    def run_router(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return router_forward(*args, **kwargs)

    layer.forward, router.forward = run_layer, run_router


class _Replay(TorchFunctionMode):
    """Records or replaces the result of the top-k over the experts' scores, which every router computes."""

    def __init__(self, index: int, experts: int) -> None:
        super().__init__()
        self.index, self.experts = index, experts
        self.routes: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self.experts,):
            return func(*args, **(kwargs or {}))
        if self.index not in self.routes:
            self.routes[self.index] = func(args[0].detach(), *args[1:], **(kwargs or {})).indices
        chosen = self.routes[self.index]
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
