"""A training worker's process groups and its place in them, in terms that every back end shares."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class Mesh:
    """This rank's tensor-, context- and pipeline-parallel groups. A group is None where its size is 1.

    Ranks must be numbered as `ParallelDims` says. `stage_size` is the number of ranks in a pipeline stage, and a packed
    sequence is padded to a multiple of `pad_multiple` so that CP and SP can divide it.
    """

    averaged = 1
    """The back end averages gradients over this many ranks, where the loss wants their sum."""

    def __init__(
        self,
        *,
        tp: ProcessGroup | None = None,
        cp: ProcessGroup | None = None,
        pp: ProcessGroup | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        self.tp, self.cp, self.pp = (group if group and group.size() > 1 else None for group in (tp, cp, pp))
        self.rank = dist.get_rank()
        self.stage, self.stages = (self.pp.rank(), self.pp.size()) if self.pp else (0, 1)
        self.stage_size = dist.get_world_size() // self.stages
        self.sequence_parallel = sequence_parallel and self.tp is not None
        self.pad_multiple = 2 * self.cp.size() if self.cp else 1
        if self.tp and sequence_parallel:
            self.pad_multiple *= self.tp.size()

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def leads_stage(self) -> bool:
        """Whether this is the first rank of its pipeline stage."""
        return self.rank % self.stage_size == 0

    @property
    def reports(self) -> bool:
        """Whether this is the one rank that returns its data-parallel replica's results."""
        return self.last_stage and not any(axis.rank() for axis in (self.tp, self.cp) if axis)

    def shards(self, length: int) -> list[Tensor]:
        """Return each CP rank's token indices in a packed sequence: a chunk from each end, to even out causal work."""
        offsets = torch.arange(length)
        if self.cp is None:
            return [offsets]
        chunks = offsets.chunk(2 * self.cp.size())
        return [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(self.cp.size())]

    def shard_tokens(self, tensor: Tensor) -> Tensor:
        """Return this CP rank's share of a [packed tokens, ...] host tensor. An override must agree with `shards`."""
        return tensor[self.shards(len(tensor))[self.cp.rank()]] if self.cp else tensor
