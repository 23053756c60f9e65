"""Supervised fine-tuning: maximise the likelihood of the assistant's turns."""

from collections.abc import Sequence

from nemo_rl.algorithms.supervised import batch_of, fit
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import SFTRecipe
from nemo_rl.data.examples import Conversation
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import sft_loss
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: SFTRecipe, steps: Steps, policy: Trainer, reference: Trainer | None) -> None:
    def prepare(conversations: Sequence[Conversation]) -> Batch:
        batch = batch_of(conversations)
        if reference:  # only `sft.loss_function` can ask for one
            batch.tokens["reference_logprobs"] = reference.infer(batch, TokenLogprobs())["logprobs"]
        return batch

    fit(steps, policy, sft_loss(recipe.sft), prepare, val_name="validation/val_loss")
