"""A reward model (Bradley and Terry, 1952): a scalar read at each sample's last token."""

from collections.abc import Sequence

from nemo_rl.algorithms.supervised import batch_of, fit
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import RMRecipe
from nemo_rl.data.examples import Pair
from nemo_rl.objectives.preference import BradleyTerryLoss
from nemo_rl.run.loop import Run


def prepare(pairs: Sequence[Pair]) -> Batch:
    batch = batch_of(pairs)
    batch.mask.zero_()[batch.starts + batch.lengths - 1] = True
    return batch


def train(run: Run[RMRecipe]) -> None:
    fit(run, run.recipe.rm, BradleyTerryLoss(), prepare)
