"""Tensor-parallel plans as a user would write them: a right one, one that unties the embeddings, and wrong ones."""

from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel


def layers():
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    return plan | {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}


def right():
    head = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    return layers() | {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate()), "lm_head": head}


def untying():
    return layers() | {"lm_head": ColwiseParallel(output_layouts=Replicate())}


def unreduced():
    """The second layer's MLP never adds up its ranks' parts."""
    plan = {name: style for name, style in layers().items() if not name.endswith("down_proj")}
    wrong = RowwiseParallel(output_layouts=Partial())
    return plan | {"model.layers.0.mlp.down_proj": RowwiseParallel(), "model.layers.1.mlp.down_proj": wrong}


def hides_the_norms():
    """Right going forward. Its patterns do not name the projections, so nothing sums the q/k norms' gradients."""
    plan = {name: style for name, style in layers().items() if not name.endswith(("q_proj", "k_proj"))}
    return plan | {"model.layers.*.self_attn.[qk]_pro?": ColwiseParallel()}
