"""DPO (Rafailov et al., 2023, "Direct Preference Optimization"), on a fixed dataset of preference pairs.

IPO, SimPO, ORPO and the like are this loop with another `dpo.loss_type`.
"""

from collections.abc import Sequence

from nemo_rl.algorithms.supervised import batch_of, fit
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import DPORecipe
from nemo_rl.data.examples import Pair
from nemo_rl.objectives.preference import DPOLoss
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: DPORecipe, steps: Steps, policy: Trainer, reference: Trainer | None) -> None:
    loss = DPOLoss(recipe.dpo)

    def prepare(pairs: Sequence[Pair]) -> Batch:
        batch = loss.prepare(batch_of(pairs))
        if reference:
            batch.tokens["reference_logprobs"] = reference.infer(batch, loss.head)["logprobs"]
        return batch

    fit(steps, policy, loss, prepare)
