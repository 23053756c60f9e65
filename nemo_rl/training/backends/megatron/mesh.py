# pyright: reportMissingImports=false
"""Megatron's process groups. It keeps them in globals, so a worker has one layout at a time."""

import math
from functools import lru_cache
from typing import Any

from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.parallel.mesh import Mesh

_TIMEOUT_MINUTES = 7 * 24 * 60  # in effect none, since the driver detects hangs
_FP8_TOKENS = 128  # the largest block that shares a scale


@lru_cache(maxsize=1)
def _groups(tp: int, cp: int, pp: int, ep: int) -> Any:
    """Create the process groups, cached so that all of a worker's models share them. Ranks follow `ParallelDims`."""
    if parallel_state.model_parallel_is_initialized():
        parallel_state.destroy_model_parallel()
    groups = parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp,
        context_parallel_size=cp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=_TIMEOUT_MINUTES,
        create_gloo_process_groups=False,
    )
    model_parallel_cuda_manual_seed(0)  # its layers insist on these states, though they draw nothing
    return groups


class MegatronMesh(Mesh):
    def __init__(self, cfg: MegatronConfig) -> None:
        self.groups = groups = _groups(
            cfg.tensor_model_parallel_size,
            cfg.context_parallel_size,
            cfg.pipeline_model_parallel_size,
            cfg.expert_model_parallel_size,
        )
        super().__init__(tp=groups.tp, cp=groups.cp, pp=groups.pp, sequence_parallel=cfg.sequence_parallel)
        self.stage_group = groups.tp_dp_cp
        if cfg.fp8_cfg.enabled:
            self.pad_multiple = math.lcm(self.pad_multiple, _FP8_TOKENS * groups.cp.size() * groups.tp.size())

    def leads_copies(self, parameter: nn.Parameter) -> bool:
        """Whether this is the first of the data-parallel ranks that hold the parameter."""
        return (self.groups.expt_dp if is_spread_expert(parameter) else self.groups.dp_cp).rank() == 0


def is_spread_expert(parameter: nn.Parameter) -> bool:
    """Whether this is an expert's parameter under EP. Its replicas are in `expt_dp`, which includes the TP ranks."""
    return not getattr(parameter, "allreduce", True)
