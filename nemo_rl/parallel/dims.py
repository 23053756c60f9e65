"""How the workers are divided among the kinds of parallelism."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models import quirks


@dataclass(frozen=True)
class ParallelDims:
    """The data, tensor, context and pipeline parallel sizes. In a rank's number `tp` varies fastest, then `cp`, `dp`
    and `pp`.
    """

    dp: int
    tp: int
    cp: int
    pp: int

    @classmethod
    def of(cls, policy: PolicyConfig, workers: int) -> "ParallelDims":
        cfg = policy.parallelism
        tp, cp, pp = cfg.tensor_parallel_size, cfg.context_parallel_size, cfg.pipeline_parallel_size
        return cls(max(1, workers // (tp * cp * pp)), tp, cp, pp)

    def data_rank(self, rank: int) -> int:
        """Return the index of the data-parallel replica that a global rank belongs to."""
        return rank // (self.tp * self.cp) % self.dp

    def __str__(self) -> str:
        return " × ".join(f"{name.upper()} {size}" for name, size in vars(self).items() if size > 1) or "one worker"


def uses_ulysses(policy: PolicyConfig, config: PreTrainedConfig) -> bool:
    """Whether context parallelism uses Ulysses (an all-to-all over heads) rather than ring attention."""
    cfg = policy.parallelism
    if cfg.context_parallel_attention == "auto":
        return quirks.heads(config)[0] % (cfg.tensor_parallel_size * cfg.context_parallel_size) == 0
    return cfg.context_parallel_attention == "ulysses"
