"""A worker's process groups, from Automodel's `MeshContext`, and its `ContextParallelSharder`."""

from functools import cache

from nemo_automodel.components.distributed import DistributedSetup, FSDP2Config, ParallelismSizes
from nemo_automodel.components.distributed.context_parallel import sharder
from nemo_automodel.components.distributed.mesh import MeshContext
from torch import Tensor
from torch.distributed import group
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl.config.schema.policy import DTensorConfig
from nemo_rl.parallel.mesh import Mesh


@cache
def _context(sizes: ParallelismSizes, world: object) -> MeshContext:
    """Build the meshes once for each world, so that a policy and its reference share their process groups."""
    return DistributedSetup.build(FSDP2Config(), sizes).mesh_context


class AutomodelMesh(Mesh):
    """A `Mesh` that also has Automodel's device meshes: `devices` for the dense layers and `experts` for EP."""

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
        groups = {axis: self.devices[axis].get_group() for axis in ("tp", "cp", "pp") if self.devices[axis].size() > 1}
        super().__init__(**groups, sequence_parallel=config.sequence_parallel and not config.custom_parallel_plan)
        self.averaged = self.stage_size // sizes.tp_size  # by FSDP
        # Automodel's other `shard_batch` functions also install torch's ring attention, which knows no packed samples.
        self._sharder = sharder.ContextParallelSharder(
            device_mesh=self.devices,
            shard_batch=sharder.shard_batch_identity,
            local_token_global_indices=sharder.round_robin_local_indices if self.cp else sharder.identity_local_indices,
        )

    def shard_tokens(self, tensor: Tensor) -> Tensor:
        return self._sharder.shard_token_tensor(tensor, seq_dim=0)
