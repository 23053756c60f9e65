"""The `sft`, `dpo` and `rm` sections."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nemo_rl.config.schema.grpo import LoopConfig

type Objective = Literal["bradley_terry", "process", "cost"]


class SupervisedConfig(LoopConfig):
    """The keys of the algorithms that validate on a loss."""

    val_batches: int = Field(default=-1, ge=-1)
    """The most batches taken from each validation set; -1 or 0 takes all."""
    val_global_batch_size: PositiveInt | None = None
    """Samples, or pairs, in a validation batch. By default, `policy.train_global_batch_size`."""


class SFTConfig(SupervisedConfig):
    only_unmask_final: bool = False
    """Train on a conversation's last assistant turn only."""


class DPOConfig(SupervisedConfig):
    reference_policy_kl_penalty: PositiveFloat = 0.05
    """DPO's β, which scales the margin between the chosen and the rejected sample."""
    preference_average_log_probs: bool = False
    """Divide a sample's log-ratio by its number of trained tokens."""
    sft_average_log_probs: bool | None = None
    """The same for the likelihood term. By default, `preference_average_log_probs`."""
    preference_loss_weight: NonNegativeFloat = 1.0
    """The weight of the preference term."""
    sft_loss_weight: NonNegativeFloat = 0.0
    """The weight of the chosen sample's negative log-likelihood."""


class RMConfig(SupervisedConfig):
    objective: Objective = "bradley_terry"
    """Learn from preference pairs, from labelled steps (`process`), or from pairs with safety labels (`cost`)."""
