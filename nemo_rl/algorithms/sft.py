"""Supervised fine-tuning: the likelihood of the assistant's turns."""

from nemo_rl.algorithms.supervised import batch_of, fit
from nemo_rl.config.schema.recipe import SFTRecipe
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.run.loop import Run


def train(run: Run[SFTRecipe]) -> None:
    fit(run, run.recipe.sft, NLLLoss(), batch_of, prefix="validation", loss_name="val_loss")
