"""`cluster`."""

from typing import Literal

from pydantic import PositiveInt

from nemo_rl.config.schema.base import Section


class ClusterConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where there is a GPU."""
    gpus_per_node: PositiveInt = 1
    """Workers on each node. On a CPU they are gloo processes."""
    num_nodes: PositiveInt = 1
    """Nodes in all, those for generation included."""
