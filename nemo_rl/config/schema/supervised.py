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
    loss_function: str | None = None
    """`fn(logprobs, ...) -> each token's loss` in place of `-logprobs`, by dotted path or `file.py:name`."""


class DPOConfig(SupervisedConfig):
    loss_type: Literal[
        "sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down", "simpo", "orpo", "kto", "apo_zero_unpaired"
    ] = "sigmoid"
    """The loss, by TRL's name. `simpo` and `orpo` load no reference model, and the last two take unpaired rows."""
    loss_function: str | None = None
    """`fn(chosen_logprobs, rejected_logprobs, ...) -> each pair's loss` in its place, by dotted path or
    `file.py:name`."""
    reference_policy_kl_penalty: PositiveFloat = 0.05
    """DPO's β, which scales the margin between the chosen and the rejected sample. In ORPO it is λ."""
    preference_average_log_probs: bool = False
    """Divide a sample's log-ratio by its number of trained tokens. `ipo`, `simpo` and `orpo` always do."""
    sft_average_log_probs: bool | None = None
    """The same for the likelihood term. By default, `preference_average_log_probs`."""
    preference_loss_weight: NonNegativeFloat = 1.0
    """The weight of the preference term."""
    sft_loss_weight: NonNegativeFloat = 0.0
    """The weight of the chosen sample's negative log-likelihood."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """For `robust` and `simpo`, the probability that a pair's order is wrong."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin that SimPO aims for."""
    cpo_alpha: NonNegativeFloat = 0.0
    """For `simpo`, the weight of the negative log-likelihood as a mean over all chosen tokens, as in CPO-SimPO."""
    desirable_weight: NonNegativeFloat = 1.0
    """For unpaired rows, the weight of a good reply's loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """For unpaired rows, the weight of a bad reply's loss."""

    @property
    def unpaired(self) -> bool:
        return self.loss_type in ("kto", "apo_zero_unpaired")

    @property
    def reference_free(self) -> bool:
        return self.loss_type in ("simpo", "orpo")


class RMConfig(SupervisedConfig):
    objective: Objective = "bradley_terry"
    """Learn from preference pairs, from labelled steps (`process`), or from pairs with safety labels (`cost`)."""
