"""Trains a model with a scalar head, as one of three kinds that `rm.objective` chooses.

A reward model learns preferences (Bradley and Terry, 1952), a process reward model learns whether each step of a
solution is right (Wang et al., 2023), and a cost model learns how harmful a reply is (Dai et al., 2023).
"""

from collections.abc import Sequence
from functools import partial

import torch
from transformers import PreTrainedConfig

from nemo_rl.algorithms.supervised import Prepare, batch_of, fit
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import RMRecipe
from nemo_rl.data.examples import Conversation, Pair
from nemo_rl.models.loading import load_config
from nemo_rl.objectives.interface import Loss
from nemo_rl.objectives.preference import BradleyTerryLoss, CostLoss
from nemo_rl.objectives.process import ProcessLoss
from nemo_rl.rollouts.reward_model import reward_token
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def prepare(pairs: Sequence[Pair], config: PreTrainedConfig | None = None) -> Batch:
    """Build a batch of pairs whose mask marks only the token at which each sample's score is read."""
    batch = batch_of(pairs)
    ends = [reward_token(ids.tolist(), config) if config else len(ids) - 1 for ids in batch.rows("token_ids")]
    batch.mask.zero_()[batch.starts + torch.tensor(ends)] = True
    if labels := [not safe for pair in pairs for safe in pair.safe]:
        batch.samples["harmful"] = torch.tensor(labels)
    return batch


def prepare_steps(solutions: Sequence[Conversation]) -> Batch:
    """Build a batch of solutions with each step's label on its last token, which is where their masks are true."""
    batch = batch_of(solutions)
    labels = torch.tensor([label for solution in solutions for label in solution.labels])
    batch.tokens["step_labels"] = torch.zeros_like(batch.mask).masked_scatter(batch.mask, labels)
    return batch


def objective(recipe: RMRecipe) -> tuple[Loss, Prepare]:
    """Return the recipe's loss, and the function that builds its batch from examples."""
    if recipe.rm.objective == "process":
        return ProcessLoss(), prepare_steps
    loss = CostLoss() if recipe.rm.objective == "cost" else BradleyTerryLoss()
    return loss, partial(prepare, config=load_config(recipe.policy))


def train(recipe: RMRecipe, steps: Steps, policy: Trainer) -> None:
    fit(steps, policy, *objective(recipe))
