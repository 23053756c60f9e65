"""Plain torch replacements for the CPU kernels that vLLM 0.35's wheel lacks, for debugging and rehearsal.

Importing this module patches them in, and a CUDA run never imports it. The scheduler, the cache and the models are
vLLM's own, and so is the model runner, which is the one that it has for CPUs without Triton.

In the functions below, `states` gives each request's row in the runner's tables, and `edges` gives the cumulative token
counts of the batch's requests (vLLM's `query_start_loc`).
"""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import _cpu_ops as ops
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.layers.quantization.utils.fp8_utils import dequant_block_fp8
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionMetadataBuilder
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


class CpuWorker(CPUWorker):
    """vLLM's CPU worker, unchanged. Naming it as `worker_cls` makes each worker process import this module."""


DEFAULTS = {"kv_cache_memory_bytes": 1 << 29, "block_size": 32}
REQUIRED = {  # these replace the recipe's own values, which tune GPU kernels
    "worker_cls": f"{__name__}.{CpuWorker.__name__}",
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


class BlockFp8Kernel(Fp8BlockScaledMMLinearKernel):
    """Multiplies in fp32 what a GPU multiplies in FP8: the weights' blocks, and activations that vLLM has quantised."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.quant_fp8.use_ue8m0 = envs.VLLM_USE_DEEP_GEMM_E8M0

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        block = self.weight_group_shape
        return dequant_block_fp8(A, As, (1, block[1])) @ dequant_block_fp8(B, Bs, block).T


def _store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """Write new keys and values into the paged caches, which are [blocks, heads, block size, head size]."""
    if keys.dtype == torch.uint8:  # an FP8 cache, whose scales are 1
        key, value = (new.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8) for new in (key, value))
    rows = (slots >= 0).nonzero()[:, 0]
    block, place = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[block, :, place], values[block, :, place] = key[rows], value[rows]


def _attend(*, query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, **call: Any) -> None:
    """Causal attention over the paged cache, one request at a time. Within an image it is bidirectional."""
    if call["alibi_slopes"] is not None or call["s_aux"] is not None or call["causal"] is not True:
        raise NotImplementedError("on a CPU, vLLM has only causal attention, with no ALiBi and no sinks")
    edges, size, window = call["query_start_loc"].tolist(), key_cache.shape[2], call["sliding_window"]
    images = call["scheduler_metadata"].mm_prefix_range or {}
    requests = zip(edges, edges[1:], call["seq_lens"].tolist(), call["block_table"], strict=False)
    for request, (start, end, length, blocks) in enumerate(requests):
        # Blocks that have left the window belong to others by now.
        first = max(0, length - (end - start) - window + 1) if window > 0 else 0
        used = blocks[: -(-length // size)].long()
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, None, first:length] for cache in (key_cache, value_cache)
        )
        if keys.dtype == torch.uint8:
            keys, values = (own.view(torch.float8_e4m3fn).to(query.dtype) for own in (keys, values))
        scores = query[start:end].transpose(0, 1).unflatten(0, (len(keys), -1)) @ keys.mT * call["scale"]
        if cap := call["softcap"]:
            scores = cap * (scores / cap).tanh()
        here, there = torch.arange(length - (end - start), length)[:, None], torch.arange(first, length)
        hidden = here < there
        for low, high in images.get(request, ()):
            hidden &= (here < low) | (there > high)
        if window > 0:
            hidden |= here - there >= window
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype)
        output[start:end] = (weights @ values).flatten(0, 1).transpose(0, 1)


def _with_images(builder: Any, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
    """Pass the images' token ranges to `_attend` in `scheduler_metadata`, which only the real kernel would read."""
    metadata = _build(builder, common_prefix_len, common_attn_metadata, **options)
    metadata.mm_prefix_range, metadata.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges, metadata
    return metadata


def _tokens(states: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch, return its request's row and its offset among that request's tokens."""
    counts = edges[: len(states) + 1].diff()
    starts = edges[: len(states)].repeat_interleave(counts)
    return states.long().repeat_interleave(counts), torch.arange(len(starts)) - starts


def _gather_blocks(table: Tensor, output: Tensor, states: Tensor, counts: Tensor, _: int) -> None:
    output[: len(states)] = table[states] * (torch.arange(table.shape[1]) < counts[states, None])


def _map_slots(
    table: Tensor, slots: Tensor, states: Tensor, edges: Tensor, positions: Tensor, size: int, enabled: bool, pad: int
) -> None:
    rows, _ = _tokens(states, edges)
    slots.fill_(pad)
    if enabled:
        slots[: len(rows)] = table[rows, positions[: len(rows)] // size] * size + positions[: len(rows)] % size


def _prefill_inputs(
    ids: Tensor, _: Tensor, states: Tensor, edges: Tensor, known: Tensor, __: Tensor, done: Tensor
) -> None:
    rows, offsets = _tokens(states, edges)
    ids[: len(rows)] = known[rows, done[rows] + offsets].to(ids.dtype)


def _positions(states: Tensor, edges: Tensor, done: Tensor, positions: Tensor, lengths: Tensor) -> None:
    rows, offsets = _tokens(states, edges)
    positions[: len(rows)] = done[rows] + offsets
    lengths.zero_()[: len(states)] = done[states] + edges[: len(states) + 1].diff()


def _positions_on_axes(
    positions: Tensor, prompts: Tensor, shifts: Tensor, states: Tensor, edges: Tensor, lengths: Tensor, done: Tensor
) -> None:
    """Fill in the M-RoPE positions, which have one row for each axis."""
    rows, offsets = _tokens(states, edges)
    plain = done[rows] + offsets
    given = prompts.unflatten(0, (-1, len(positions)))[rows, :, plain].T
    positions[:, : len(rows)] = given.where(plain < lengths[rows], plain + shifts[rows])


def _decode_inputs(
    ids: Tensor, states: Tensor, last: Tensor, edges: Tensor, lengths: Tensor, prompts: Tensor, *rest: Any
) -> Tensor:
    """Feed each decoding request its last sampled token, and return the indices in the batch that need logits."""
    if rest[2] != len(states):
        raise NotImplementedError("on a CPU, vLLM has no speculative decoding")
    ends, decoding = edges[1 : len(states) + 1].long() - 1, lengths[: len(states)] > prompts[states]
    ids[ends[decoding]] = last.flatten()[states[decoding]].to(ids.dtype)
    return ends


def _record(
    states: Tensor, done: Tensor, last: Tensor, _: Any, tokens: Tensor, counts: Tensor, __: Tensor, *rest: Any
) -> None:
    """Append the sampled tokens to their requests, and advance each request's count of computed tokens."""
    edges, known, totals = rest
    live = states >= 0
    drew = live & (counts > 0)
    rows = states[drew].long()
    last.view(-1)[rows], known[rows, totals[rows].long()] = (
        tokens[drew, 0].to(last.dtype),
        tokens[drew, 0].to(known.dtype),
    )
    totals[rows] += 1
    if edges is not None:
        done[states[live]] += edges[: len(states) + 1].diff()[live]


def _draw(
    logits: Tensor, states: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, divide: bool, *_: Any
) -> Tensor:
    """Gumbel-max sampling. The noise is not vLLM's hash, so a seed draws other tokens here than on a GPU."""
    tokens = []
    for row, state, position in zip(logits.double(), states.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[state]):
            noise = np.random.default_rng([int(seeds[state]) % 2**64, position]).gumbel(size=len(row))
            row = (row / temperature if divide else row) + torch.from_numpy(noise)
        tokens.append(int(row.argmax()))
    return torch.tensor(tokens)


CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
ops.gather_block_table_cpu = _gather_blocks
ops.compute_slot_mapping_cpu = _map_slots
ops.prepare_prefill_inputs_cpu = _prefill_inputs
ops.prepare_pos_seq_lens_cpu = _positions
ops.prepare_mrope_positions_cpu = _positions_on_axes
ops.combine_sampled_and_draft_tokens_cpu = _decode_inputs
ops.post_update_cpu = _record
ops.gumbel_sample_cpu = _draw
torch.ops._C.init_cpu_memory_env = lambda nodes: None
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = _store
ops.cpu_attention_with_kv_cache = _attend
CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # any
CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda _, dtype: dtype != "fp8_e5m2")
cpu_attn._get_attn_isa = lambda *_, **__: "vec"  # it would refuse an FP8 cache without AVX-512
linear._POSSIBLE_FP8_BLOCK_KERNELS[CpuPlatform._enum] = [BlockFp8Kernel]
CPUAttentionBackend.supports_mm_prefix = classmethod(lambda _: True)
_build, CPUAttentionMetadataBuilder.build = CPUAttentionMetadataBuilder.build, _with_images
topk_topp_sampler.HAS_TRITON = False  # Triton's interpreter only gets vLLM past its check for Triton
