"""Counts the FLOPs that a batch needs, in any parallel layout. A prefix that could be shared counts once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl.batch import Batch
from nemo_rl.models import quirks
from nemo_rl.models.loading import decoder_layers, skeleton
from nemo_rl.training.packing import segments
from nemo_rl.training.spec import ModelSpec

_KEYS = re.compile(r"\.(k|v|qkv)_proj\.|\.c_attn\.")


@dataclass
class WorkDone:
    """The number of tokens in the samples that were trained on, and the FLOPs that training on them needed."""

    tokens: int = 0
    flops: float = 0.0


class FlopCounter:
    """Counts the FLOPs of the language model's matmuls. A vision tower and recurrent layers' state are left out."""

    def __init__(self, spec: ModelSpec) -> None:
        config, layers = spec.config, decoder_layers(skeleton(spec.config))
        chosen = (quirks.setting(config, "num_experts_per_tok", "top_k_experts") or 1) / (quirks.experts(config) or 1)
        matrices = ((name, weight.numel()) for name, weight in layers.named_parameters() if weight.dim() > 1)
        flops = {name: 2 * size * (chosen if ".experts." in name else 1) for name, size in matrices}
        # Where no token is predicted, the last layer has only to give its keys and values.
        last = [name for name in flops if name.startswith(f"{len(layers) - 1}.") and not _KEYS.search(name)]
        self._token = sum(own for name, own in flops.items() if name not in last)
        hidden, heads = quirks.setting(config, "hidden_size"), quirks.heads(config)[0]
        outputs = 1 if spec.scalar_head else quirks.setting(config, "vocab_size")
        self._prediction, self._unread = 2 * hidden * outputs + sum(flops[name] for name in last), not spec.scalar_head
        self._score = 4 * heads * quirks.head_size(config)
        window, kinds = quirks.setting(config, "sliding_window"), quirks.setting(config, "layer_types")
        kinds = kinds or ["sliding_attention" if window else "full_attention"] * len(layers)
        self._layers = {None: kinds.count("full_attention"), window or 0: kinds.count("sliding_attention")}
        self.backward = 1 if spec.policy.parallelism.lora_cfg.enabled else 2
        """The cost of a backward pass, as a multiple of the forward pass's."""

    def forward(self, batch: Batch, units: Sequence[list[int]]) -> float:
        """Count the FLOPs of a forward pass over these units of the batch."""
        stretches, trained = segments(batch, units, self._unread), batch.trained.tolist()
        first, end = np.array(stretches, np.int64).T
        scores = sum(
            layers * int((_scores(end, window) - _scores(first, window)).sum())
            for window, layers in self._layers.items()
        )
        tokens = int((end - first).sum())
        predictions = sum(trained[index] for unit in units for index in unit)
        return self._token * tokens + self._prediction * predictions + self._score * scores


def _scores(tokens: np.ndarray, window: int | None) -> np.ndarray:
    """Count the query-key pairs among each sample's first `tokens` tokens, under a causal mask and any window."""
    seen = np.minimum(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen
