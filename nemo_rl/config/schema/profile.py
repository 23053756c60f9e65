"""The `logger.profile` section: which steps are profiled, and how."""

from typing import Literal

from pydantic import Field, PositiveInt

from nemo_rl.config.schema.base import Section


class ProfileConfig(Section):
    steps: list[PositiveInt] = Field(default_factory=list)
    """The steps to record, on every worker but not in a hosted engine, into `profile/` in the run's folder."""
    trace: Literal["torch", "nsight"] | None = "torch"
    """`torch` writes a Chrome trace. `nsight` marks the steps for an `nsys` that the run was started under."""
    memory: bool = False
    """Also record allocations: in the torch trace, and on CUDA as a snapshot of the allocator."""
    peak_tflops: float | None = Field(default=None, gt=0)
    """One worker's best rate, for `timing/throughput/mfu`. If null, it is measured at the start."""
