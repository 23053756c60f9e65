"""How much memory the KV cache gets, and how many samples decode at once."""

import logging

import torch
from transformers import PreTrainedConfig

from nemo_rl.cluster import sizes
from nemo_rl.config.schema.engines import BuiltinConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Job
from nemo_rl.kernels.paged_attention import PAGE_SIZE

logger = logging.getLogger(__name__)

GIB = 2**30
# The shares of a GPU's free memory that the cache takes, and past which it is sized again. The rest is for activations,
# and for the optimizer's state, which a trainer on the same GPU allocates only after the first rollout.
_CACHE_SHARE, _MOST_CACHE_SHARE = 0.6, 0.85
_LOGITS_SHARE = 0.1
_BYTES_FOR_EACH_LOGIT = 40  # with top-p, which sorts them
_SHORTEST_SAMPLE = 256
_BATCH_SIZES = range(8, 1025, 8)


class CacheBudget:
    """The recipe's limits. On a GPU, those that it leaves unset come from free memory, or from a resumed run's `saved`.

    Attributes:
        size: the cache's bytes.
        max_batch_size: the most samples that decode at once.
        token_bytes: one token's keys and values.
        key: the recipe's key for the `generation` section, for messages.
    """

    def __init__(
        self,
        config: BuiltinConfig,
        model: PreTrainedConfig,
        dtype: torch.dtype,
        device: torch.device,
        max_length: int,
        saved: sizes.Sizes | None = None,
        key: str = "policy.generation",
    ) -> None:
        self.config, self.max_length, self.token_bytes = config, max_length, token_bytes(model, dtype)
        self.size, self.max_batch_size = int(config.kv_cache_gb * GIB), config.max_batch_size
        self.dtype, self._device, self.key = dtype, device, key
        self._automatic = set() if device.type == "cpu" else {"kv_cache_gb", "max_batch_size"} - config.model_fields_set
        if not self._automatic:
            return
        free, vocabulary = sizes.free_bytes(device), model.get_text_config().vocab_size
        kept = saved.values if saved and saved.device == sizes.device_kind(device) else {}
        if "kv_cache_gb" in self._automatic:
            self.size = _rounded(_CACHE_SHARE * free)
        if "max_batch_size" in self._automatic:
            by_cache = self.size // max(1, self.token_bytes * min(max_length, _SHORTEST_SAMPLE))
            by_logits = _LOGITS_SHARE * free / (_BYTES_FOR_EACH_LOGIT * vocabulary)
            fitting = max((size for size in _BATCH_SIZES if size <= min(by_cache, by_logits)), default=_BATCH_SIZES[0])
            self.max_batch_size = kept.get("max_batch_size", fitting)
        if "kv_cache_gb" in self._automatic:
            usable = self.max_batch_size * (max_length + 2 * PAGE_SIZE) * self.token_bytes
            self.size = kept.get("cache_bytes", min(self.size, usable or self.size))
        self._announce("as before the resume" if kept else f"from {free / GIB:.1f} GiB of free memory")

    @property
    def chosen(self) -> sizes.Sizes | None:
        """What a checkpoint keeps."""
        values = {"cache_bytes": self.size} if "kv_cache_gb" in self._automatic else {}
        values |= {"max_batch_size": self.max_batch_size} if "max_batch_size" in self._automatic else {}
        return sizes.Sizes(sizes.device_kind(self._device), values) if values else None

    def cache_bytes(self) -> int:
        """`size` for a cache that is about to be allocated. An automatic one shrinks if it has ceased to fit."""
        if "kv_cache_gb" in self._automatic and self.size > _MOST_CACHE_SHARE * (
            free := sizes.free_bytes(self._device)
        ):
            self.size = _rounded(_CACHE_SHARE * free)
            self._announce(f"since only {free / GIB:.1f} GiB is free now")
        return self.size

    def _announce(self, why: str) -> None:
        logger.info(
            "The engine takes a KV cache of %.3g GiB and up to %d samples at once, %s. "
            f"{self.key}.builtin_cfg.kv_cache_gb and max_batch_size set them.",
            *(self.size / GIB, self.max_batch_size, why),
        )

    def never_fits(self, job: Job, token_bytes: int) -> UserError:
        needed = (len(job.prompt) + job.max_new_tokens) * token_bytes / GIB
        return UserError(
            f"{self.key}.builtin_cfg.kv_cache_gb={self.size / GIB:g} cannot hold one sample of "
            f"{len(job.prompt)} prompt tokens and {job.max_new_tokens} new ones; raise it to {needed * 1.01:.3g} "
            f"or more, or lower {self.key}.max_new_tokens"
        )


def _rounded(size: float) -> int:
    """Down to four leading bits, so that workers and runs with nearly the same free memory choose the same."""
    shift = max(0, int(size).bit_length() - 4)
    return int(size) >> shift << shift


def token_bytes(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """One token's keys and values in all layers, as far as a config tells. Recurrent state is not counted."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None)
    numbers = 0
    for index in range(getattr(text, "num_hidden_layers", 0) - (getattr(text, "num_kv_shared_layers", 0) or 0)):
        layer = text.per_layer_config[index]
        heads = getattr(layer, "num_attention_heads", 0)
        if not heads or (kinds and kinds[index] in ("linear_attention", "mamba", "conv")):
            continue
        size = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None) or layer.hidden_size // heads
        value_size = getattr(layer, "v_head_dim", None) or size
        numbers += (getattr(layer, "num_key_value_heads", None) or heads) * (size + value_size)
    return numbers * dtype.itemsize


def least_cache_bytes(policy: PolicyConfig, config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """The free memory that the cache needs on a GPU: all that the recipe sets, or enough to size it for one sample."""
    if "kv_cache_gb" in (own := policy.generation.builtin_cfg).model_fields_set:
        return int(own.kv_cache_gb * GIB)
    return int(policy.max_total_sequence_length * token_bytes(config, dtype) / _CACHE_SHARE * 9 / 8)  # see `_rounded`


def cache_bytes(
    policy: PolicyConfig,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    samples: int,
    prompts: int,
    prompt_length: int | None = None,
) -> int:
    """The most of `kv_cache_gb` that `samples` completions of `prompts` prompts fill, if the longest prompt has
    `prompt_length` tokens or, by default, as many as the recipe allows. A GPU that sizes its own cache takes more, but
    only of what is free."""
    longest = policy.max_total_sequence_length - 1
    new_tokens = min(policy.generation.max_new_tokens or longest, longest)
    shared, rest = divmod(prompt_length or longest, PAGE_SIZE)
    pages = prompts * shared + samples * -(-(rest + new_tokens - 1) // PAGE_SIZE)
    return min(pages * PAGE_SIZE * token_bytes(config, dtype), int(policy.generation.builtin_cfg.kv_cache_gb * GIB))
