"""Chooses how many tokens a micro-batch holds on an accelerator, and lowers that after running out of memory."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from nemo_rl.cluster.interface import Remote, WorkerGroup
from nemo_rl.cluster.sizes import Sizes
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError
from nemo_rl.models import quirks
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.training.packing import MicroBatchBudget
from nemo_rl.training.spec import ModelSpec, OutOfMemory

logger = logging.getLogger(__name__)

MOST_TOKENS = 32768
"""The largest automatic size on each CP rank. More would be no faster, and would need kernels with 64-bit indices."""
_ROUNDING = 1024
# The share of the free memory that a micro-batch is planned to take. The rest is for fragmentation and for errors of
# the estimate, which several workers cannot recover from.
_SHARE_ALONE, _SHARE_AMONG_OTHERS = 0.8, 0.65
_AFFECT_MEMORY = ("expert_parallel_size", "dp_replicate_size", "sequence_parallel", "cpu_offload")
_AFFECT_MEMORY += ("activation_checkpointing", "enable_compile", "use_flex_attention")


def is_automatic(policy: PolicyConfig, config: PreTrainedConfig | None, *, gradient: bool) -> bool:
    """Whether the size of these micro-batches is chosen from an accelerator's free memory.

    It is not if the recipe sets it, nor for a model with a vision tower or recurrent state, whose memory cannot be
    estimated from the number of packed tokens.
    """
    cfg = policy.token_budget
    if cfg is None or cfg.train_mb_tokens or "train_micro_batch_size" in policy.model_fields_set:
        return False
    if policy.is_vlm or (config is not None and not quirks.is_attention_only(config)):
        return False
    return gradient or not (cfg.logprob_mb_tokens or policy.logprob_batch_size)


class Sizing:
    """One model's micro-batch budgets, with and without a gradient. `role` names the model in messages and keys.

    `chosen` has the automatic sizes of a trainer and its colocated models, which are stored in its checkpoints.
    """

    def __init__(self, spec: ModelSpec, workers: WorkerGroup, remote: Remote, role: str, chosen: Sizes) -> None:
        self._spec, self._workers, self._remote, self._role, self.chosen = spec, workers, remote, role, chosen
        self._budgets: dict[bool, MicroBatchBudget] = {}

    def budget(self, gradient: bool) -> MicroBatchBudget:
        """Return the budget for passes with or without a gradient.

        It is chosen at its first use, when the run's other models have been built and an engine has freed its cache.
        """
        if gradient not in self._budgets:
            if not quirks.supports_packing(self._spec.config, self._spec.policy.megatron_cfg.enabled):
                self._budgets[gradient] = MicroBatchBudget(units=1)
            elif self._is_automatic(gradient):
                self._budgets[gradient] = MicroBatchBudget(tokens=self._choose(gradient))
            else:
                self._budgets[gradient] = MicroBatchBudget.of(self._spec.policy, gradient=gradient)
        return self._budgets[gradient]

    def retrying[T](self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which plans with `budget`, and halve that budget each time that it runs out of memory."""
        while True:
            try:
                return attempt()
            except OutOfMemory as error:
                self._shrink(error)

    def load(self, folder: Path) -> None:
        """Reuse a checkpoint's sizes, if they were chosen for this kind of device."""
        if (saved := Sizes.read(folder)) and saved.device == self._device_kind():
            self.chosen.device, self.chosen.values = saved.device, saved.values | self.chosen.values
        elif saved:
            logger.info("The checkpoint's micro-batches were sized for %s, so they are sized again.", saved.device)

    def _device_kind(self) -> str:
        if self._workers.device_type == "cpu":
            return "a CPU"
        return " and ".join(sorted(set(self._remote.call("device_kind"))))

    def _is_automatic(self, gradient: bool) -> bool:
        spec = self._spec
        return self._workers.device_type != "cpu" and is_automatic(spec.policy, spec.config, gradient=gradient)

    def _choose(self, gradient: bool) -> int:
        source, entry = "as in the checkpoint", self._entry(gradient)
        if entry not in self.chosen.values:
            most = MOST_TOKENS * self._spec.policy.parallelism.context_parallel_size
            share = _SHARE_ALONE if self._workers.size == 1 else _SHARE_AMONG_OTHERS
            fit = min(most, int(share * min(self._remote.call("tokens_that_fit", gradient, most))))
            source, self.chosen.device = "from the free memory", self._device_kind()
            self.chosen.values[entry] = max(1, fit // _ROUNDING) * _ROUNDING
        tokens, kind = self.chosen.values[entry], "with" if gradient else "without"
        logger.info(
            "The %s's micro-batches %s a gradient hold up to %d tokens, %s. %s sets that.",
            *(self._role, kind, tokens, source, self._key(gradient)),
        )
        return tokens

    def _entry(self, gradient: bool) -> str:
        """The key of a saved size. It names the settings that affect memory, so changing one sizes the run again."""
        policy, layout = self._spec.policy, ParallelDims.of(self._spec.policy, self._workers.size)
        settings = [f"{name}={getattr(policy.parallelism, name)}" for name in _AFFECT_MEMORY]
        settings += ["megatron"] * policy.megatron_cfg.enabled
        settings += [f"{policy.offloaded_fraction:g} of the optimizer on the host"] * bool(policy.offloaded_fraction)
        return ", ".join([self._role, self._key(gradient), str(layout), f"precision {policy.precision}", *settings])

    def _key(self, gradient: bool) -> str:
        """The recipe key with which the user sets this size."""
        policy = self._spec.policy
        if policy.token_budget is None:
            return "train_micro_batch_size" if gradient else "logprob_batch_size"
        section = "dynamic_batching" if policy.dynamic_batching.enabled else "sequence_packing"
        return f"{section}.{'train' if gradient else 'logprob'}_mb_tokens"

    def _shrink(self, error: OutOfMemory) -> None:
        policy, gradient, tokens = self._spec.policy, error.gradient, error.tokens // 2
        what = f"{self._role} ran out of memory in a micro-batch of {error.tokens} tokens"
        if error.units <= 1:
            raise RunError(
                f"the {what}, which cannot be cut because it holds one sample or pair; set "
                f"{policy.key('activation_checkpointing')}=true, lower max_total_sequence_length or use more workers. "
                "An episode that branches is one sample, and is smaller with fewer calls. "
                f"torch says: {error.report}"
            ) from error
        if not error.recovered:
            smaller = tokens if policy.token_budget else error.units // 2
            raise RunError(
                f"the {what}, and the step cannot be done again because other workers may be waiting in a collective "
                f"or FSDP cannot be reset; resume with its {self._key(gradient)}={smaller}. torch says: {error.report}"
            ) from error
        logger.warning("The %s. The pass is done again from its start, with at most %d in each.", what, tokens)
        self._budgets[gradient] = replace(self.budget(gradient), tokens=tokens)
        if self._is_automatic(gradient):
            self.chosen.values[self._entry(gradient)] = tokens
