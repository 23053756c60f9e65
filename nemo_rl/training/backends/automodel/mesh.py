"""The one source of a worker's process groups."""

from functools import cache

import torch
from nemo_automodel.components.distributed import DistributedSetup, FSDP2Config, ParallelismSizes
from nemo_automodel.components.distributed.context_parallel.sharder import (
    ContextParallelSharder,
    round_robin_local_indices,
    shard_batch_aux_only,
)
from nemo_automodel.components.distributed.mesh import MeshContext
from torch import Tensor
from torch.distributed import ProcessGroup, group
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl.config.schema.policy import DTensorConfig


@cache
def _context(sizes: ParallelismSizes, world: object) -> MeshContext:
    """Cached, so that a policy and its reference share their groups."""
    return DistributedSetup.build(FSDP2Config(), sizes).mesh_context


class Mesh:
    """This worker's place along each axis. An axis of size 1 has no group, and so costs nothing."""

    def __init__(self, config: DTensorConfig) -> None:
        sizes = ParallelismSizes(
            dp_replicate_size=config.dp_replicate_size,
            tp_size=config.tensor_parallel_size,
            cp_size=config.context_parallel_size,
            pp_size=config.pipeline_parallel_size,
            ep_size=config.expert_parallel_size,
        )
        context = _context(sizes, group.WORLD)
        assert context.device_mesh is not None
        self.devices: DeviceMesh = context.device_mesh
        self.experts: DeviceMesh | None = context.moe_mesh
        self.tp, self.cp, self.pp = (self._group(axis) for axis in ("tp", "cp", "pp"))
        self.stage, self.stages = self.devices["pp"].get_local_rank(), sizes.pp_size
        self.stage_size = self.devices.size() // self.stages
        self.sequence_parallel = config.sequence_parallel and self.tp is not None
        # FSDP averages gradients over this many ranks, where the loss wants their sum.
        self.averaged = self.stage_size // sizes.tp_size
        self.row_multiple = (2 * sizes.cp_size if self.cp else 1) * (sizes.tp_size if self.sequence_parallel else 1)

    def _group(self, axis: str) -> ProcessGroup | None:
        return self.devices[axis].get_group() if self.devices[axis].size() > 1 else None

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def leads_stage(self) -> bool:
        return self.devices.get_rank() % self.stage_size == 0

    @property
    def reports(self) -> bool:
        """Whether this is the one rank that returns its data-parallel replica's results."""
        return self.last_stage and not any(axis.rank() for axis in (self.tp, self.cp) if axis)

    def held(self, length: int, device: torch.device) -> Tensor:
        """The offsets of a row that this rank computes: under CP, a chunk from each end, to even out causal work."""
        offsets = torch.arange(length, device=device)
        if self.cp is None:
            return offsets
        sharder = ContextParallelSharder(
            device_mesh=self.devices,
            shard_batch=shard_batch_aux_only,
            local_token_global_indices=round_robin_local_indices,
        )
        return sharder.shard_token_tensor(offsets, seq_dim=0)
