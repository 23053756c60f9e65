# pyright: reportMissingImports=false
"""DeepSeek-V3's router, which chooses by sigmoid scores plus a bias, among the best groups of experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn


class BiasedRouter(TopKRouter):
    """Routes as transformers does.

    Megatron's own router ranks a group by as many experts as the group's share of the choices, and not by its best two.
    It also normalises the weights whatever the model says, and counts padding in the experts' loads.
    """

    occurrences: Tensor | None = None
    """While loads are counted, the number of samples in which each of this rank's tokens occurs."""

    def __init__(self, *args: Any, normalise: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._normalise = normalise

    def routing(self, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Return the [tokens, experts] weights, and the mask of the chosen experts."""
        config, logits = self.config, logits.view(-1, self.num_experts)
        scores = logits.float().sigmoid()
        biased = scores.detach() + self.expert_bias
        if (config.moe_router_group_topk or 1) < (config.moe_router_num_groups or 1):
            groups = biased.unflatten(1, (config.moe_router_num_groups, -1))
            merit = groups.topk(2).values.sum(2)
            dropped = torch.ones_like(merit, dtype=torch.bool)
            dropped.scatter_(1, merit.topk(config.moe_router_group_topk).indices, False)
            biased = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, biased.topk(self.topk).indices, True)
        weights = scores * chosen
        if self._normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.occurrences is not None:  # Megatron moves the bias by these when it has reduced the gradients
            self.local_tokens_per_expert.add_((chosen * self.occurrences[:, None]).sum(0))
        return (weights * config.moe_router_topk_scaling_factor).type_as(logits), chosen


def with_biased_router(moe: Any, *, normalise: bool) -> Any:
    """Put a `BiasedRouter` into the specification of a mixture of experts, and return that."""
    moe.keywords["submodules"].router = partial(BiasedRouter, normalise=normalise)
    return moe


def biased_routers(module: nn.Module) -> list[BiasedRouter]:
    return [router for router in module.modules() if isinstance(router, BiasedRouter)]


@contextmanager
def counting_loads(module: nn.Module, occurrences: Tensor | None) -> Iterator[None]:
    """Have the routers in `module` count their loads in a forward pass, and so not again when that is recomputed."""
    routers = [] if occurrences is None else biased_routers(module)
    for router in routers:
        router.occurrences = occurrences
    try:
        yield
    finally:
        for router in routers:
            router.occurrences = None
