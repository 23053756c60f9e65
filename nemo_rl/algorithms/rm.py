"""Reward models: of preferences (Bradley and Terry, 1952), of steps (Wang et al., 2023), of harm (Dai et al., 2023)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from nemo_rl.algorithms.supervised import batch_of, fit
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import RMRecipe
from nemo_rl.data.examples import Conversation, Pair
from nemo_rl.errors import UserError
from nemo_rl.models.loading import load_config
from nemo_rl.objectives.interface import Loss
from nemo_rl.objectives.preference import BradleyTerryLoss, CostLoss
from nemo_rl.objectives.process import ProcessLoss
from nemo_rl.run.loop import Run
from nemo_rl.run.reward_model import head_label, reward_token


def prepare(pairs: Sequence[Pair], config: PreTrainedConfig | None = None) -> Batch:
    """Only the token at which a sample's score is read is trained on."""
    batch = batch_of(pairs)
    ends = [reward_token(ids.tolist(), config) if config else len(ids) - 1 for ids in batch.rows("token_ids")]
    batch.mask.zero_()[batch.starts + torch.tensor(ends)] = True
    if labels := [not safe for pair in pairs for safe in pair.safe]:
        batch.samples["harmful"] = torch.tensor(labels)
    return batch


def prepare_steps(solutions: Sequence[Conversation]) -> Batch:
    batch = batch_of(solutions)
    labels = torch.tensor([label for solution in solutions for label in solution.labels])
    batch.tokens["step_labels"] = torch.zeros_like(batch.mask).masked_scatter(batch.mask, labels)
    return batch


def objective(recipe: RMRecipe) -> tuple[Loss, Callable[[Sequence[Any]], Batch]]:
    """The recipe's loss, and what makes a batch for it from examples."""
    if recipe.rm.objective == "process":
        return ProcessLoss(), prepare_steps
    if head_label(config := load_config(recipe.policy)) == "process":  # the result would inherit that label
        raise UserError(
            f"policy.model_name={recipe.policy.model_name} is a process reward model; "
            "set rm.objective=process, or start from another model"
        )
    loss = CostLoss() if recipe.rm.objective == "cost" else BradleyTerryLoss()
    return loss, partial(prepare, config=config)


def train(run: Run[RMRecipe]) -> None:
    fit(run, run.recipe.rm, *objective(run.recipe))
