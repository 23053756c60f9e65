# pyright: reportMissingImports=false
"""A Mamba-2 layer (Dao and Gu, 2024) that takes a packed sequence, and passes no state between its samples.

The parameters and their sharding by head, under TP and CP, are Megatron's. The convolution and the scan are
transformers' functions, which call the kernels of `causal-conv1d` and `mamba-ssm` or, without those, plain torch.
"""

import logging
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from megatron.core.models.backends import get_backend
from megatron.core.ssm import mamba_mixer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.nemotron_h.modeling_nemotron_h import causal_conv1d_fn, mamba2_chunk_scan

from nemo_rl.training.backends.megatron.layers import PackedContext

logger = logging.getLogger(__name__)

_SCAN_TOKENS = 8192  # in one call, unless a sample is longer. The plain scan has a chunk's scores for each of them.


class GroupRMSNorm(nn.Module):
    """An RMSNorm over each group's features. TP gives a rank whole groups, so it needs no collective."""

    def __init__(self, epsilon: float, size: int, group_size: int, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self._epsilon, self._group_size = epsilon, group_size

    def forward(self, hidden: Tensor) -> Tensor:
        groups = hidden.unflatten(-1, (-1, self._group_size))
        return nn.functional.rms_norm(groups, groups.shape[-1:], eps=self._epsilon).flatten(-2) * self.weight


class PackedMamba(mamba_mixer.MambaMixer):
    """Takes the place of a layer's attention. `twin` is the Hugging Face module whose settings it has."""

    def __init__(self, config: Any, layer_number: int, pg_collection: Any, twin: Any, **_: Any) -> None:
        backend = get_backend(config.transformer_impl)
        linears = mamba_mixer.MambaMixerSubmodules(backend.column_parallel_linear(), backend.row_parallel_linear())
        settings = {"d_conv": twin.conv_kernel_size, "chunk_size": twin.chunk_size, "layer_number": layer_number}
        norm = partial(GroupRMSNorm, config.layernorm_epsilon)
        with mock.patch.multiple(mamba_mixer, HAVE_MAMBA_SSM=True, ExtendedRMSNorm=norm):
            super().__init__(config, linears, config.hidden_size, pg_collection=pg_collection, **settings)
        self.to(config.params_dtype)  # Megatron makes A and D in fp32, but an engine gets them rounded like the rest
        self._time_step_limit = twin.time_step_limit
        if self.A_log.is_cuda and not mamba_mixer.HAVE_MAMBA_SSM and pg_collection.tp_dp_cp.rank() == 0:
            _announce_plain_scan()

    def forward(self, hidden: Tensor, *, attention_bias: PackedContext, **_: Any) -> tuple[Tensor, None]:
        """Map [tokens, 1, hidden] states to the same shape. Under CP, a rank scans all tokens for some of the heads."""
        projected = self.cp.pre_conv_ssm(self.in_proj(hidden)[0])[:, 0]
        gate, inputs = projected.tensor_split([self.cp.d_inner_local_tpcp], dim=1)
        tables, copies = attention_bias.attender.padded_paths
        scanned = [
            checkpoint(self._scan, inputs, paths, use_reentrant=False, preserve_rng_state=False)
            for table in tables
            for paths in table.split(max(1, _SCAN_TOKENS // table.shape[1]))
        ]
        gated = torch.cat(scanned).index_select(0, copies) * nn.functional.silu(gate)
        return self.out_proj(self.norm(self.cp.post_conv_ssm(gated[:, None])))

    def _scan(self, inputs: Tensor, paths: Tensor) -> Tensor:
        """Run the convolution and the scan along each of the [paths, length] offsets, and join the paths' outputs."""
        shard, heads = self.cp, self.cp.nheads_local_tpcp
        rows = inputs.index_select(0, paths.flatten()).unflatten(0, paths.shape)
        mixed, time_steps = rows.tensor_split([-heads], dim=2)
        mixed = causal_conv1d_fn(mixed.mT, shard.get_conv1d_weight()[:, 0], shard.get_conv1d_bias(), activation="silu")
        x, states = mixed.mT.tensor_split([shard.d_inner_local_tpcp], dim=2)
        outputs: Any = mamba2_chunk_scan(
            x.unflatten(2, (heads, -1)),
            time_steps,
            -shard.get_A_log().float().exp(),
            *states.unflatten(2, (2, -1, self.d_state)).unbind(2),
            chunk_size=self.chunk_size,
            D=shard.get_D(),
            dt_bias=shard.get_dt_bias().float(),
            dt_softplus=True,
            dt_limit=self._time_step_limit,
        )
        return outputs.flatten(2).flatten(0, 1).to(inputs.dtype)


@cache
def _announce_plain_scan() -> None:
    logger.warning("The workers lack mamba-ssm, so Mamba layers scan in plain torch. That is exact, but slower.")
