"""The one source of a worker's process groups."""

from functools import cache

from nemo_automodel.components.distributed import DistributedSetup, FSDP2Config, ParallelismSizes
from nemo_automodel.components.distributed.mesh import MeshContext
from torch.distributed import group
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl.config.schema.policy import DTensorConfig
from nemo_rl.training.mesh import Mesh


@cache
def _context(sizes: ParallelismSizes, world: object) -> MeshContext:
    """Cached, so that a policy and its reference share their groups."""
    return DistributedSetup.build(FSDP2Config(), sizes).mesh_context


class AutomodelMesh(Mesh):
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
