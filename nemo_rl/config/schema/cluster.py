"""The `cluster` section: the devices and nodes of a run, and how long to wait for them."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.base import Section


class ClusterConfig(Section):
    device: Literal["auto", "cpu", "cuda", "npu", "xpu"] = "auto"
    """`auto` is the machine's accelerator, if it has one. `npu` and `xpu` need a torch that supports them."""
    gpus_per_node: PositiveInt = 1
    """Workers on each node. On a CPU they are gloo processes."""
    num_nodes: PositiveInt = 1
    """Nodes in all, those for generation included."""
    rollout_workers: NonNegativeInt | None = None
    """Processes beside the driver that decode, score and log the samples, so that tokens stay in Ray's object store.
    Each has its own scorer processes. By default a run on Ray has some if a step can have 4 million tokens."""
    placement_timeout_s: PositiveFloat = 300.0
    """Seconds to wait for the cluster at `RAY_ADDRESS` to have the nodes and GPUs free."""
    load_timeout_s: PositiveFloat = 3600.0
    """Seconds that Ray workers may take to start, or to download and load a model."""
    hang_timeout_s: PositiveFloat = 480.0
    """Seconds that Ray workers may go without finishing a micro-batch, a decoding step or a call. The default is
    below NCCL's ten minutes, after which NCCL would abort the ranks that wait rather than name the one that hangs."""
    max_engine_restarts: NonNegativeInt = 3
    """How many times each replica of the generation engine is replaced in a run, when it dies or hangs."""
