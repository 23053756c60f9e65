"""What vLLM 0.35's wheel lacks on a CPU, in plain torch, for debugging and rehearsal. A CUDA run never imports it.

The scheduler, the model runner and the sampler are vLLM's own, and its Triton kernels run in Triton's interpreter.
"""

# pyright: reportMissingImports=false

from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops as ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

OPTIONS = {
    "worker_cls": f"{__name__}.Worker",
    "kv_cache_memory_bytes": 1 << 29,
    "block_size": 32,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


class Worker(CPUWorker):
    """Naming it makes each of vLLM's worker processes import this module."""


def _store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """The caches are [blocks, heads, block size, head size]."""
    rows = (slots >= 0).nonzero()[:, 0]
    block, place = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[block, :, place], values[block, :, place] = key[rows], value[rows]


def _attend(*, query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, **call: Any) -> None:
    if call["alibi_slopes"] is not None or call["s_aux"] is not None or call["causal"] is not True:
        raise NotImplementedError("on a CPU, vLLM has only causal attention, with no ALiBi and no sinks")
    edges, size, window = call["query_start_loc"].tolist(), key_cache.shape[2], call["sliding_window"]
    for start, end, length, blocks in zip(
        edges, edges[1:], call["seq_lens"].tolist(), call["block_table"], strict=False
    ):
        # Blocks that have left the window belong to others by now.
        first = max(0, length - (end - start) - window + 1) if window > 0 else 0
        used = blocks[: -(-length // size)].long()
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, None, first:length] for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).unflatten(0, (len(keys), -1)) @ keys.mT * call["scale"]
        if cap := call["softcap"]:
            scores = cap * (scores / cap).tanh()
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(first, length)
        hidden = (behind < 0) | (behind >= window) if window > 0 else behind < 0
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype)
        output[start:end] = (weights @ values).flatten(0, 1).transpose(0, 1)


setattr(torch.ops._C, "init_cpu_memory_env", lambda nodes: None)  # noqa: B010
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = _store
ops.cpu_attention_with_kv_cache = _attend
CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # any
topk_topp_sampler.HAS_TRITON = False  # that kernel fails in the interpreter
