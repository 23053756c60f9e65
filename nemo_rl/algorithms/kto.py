"""KTO (Ethayarajh et al., 2024): learns from replies that are labelled good or bad, and needs no pairs."""

from collections.abc import Sequence
from functools import partial

import torch

from nemo_rl.algorithms.supervised import batch_of, fit, samples_of
from nemo_rl.batch import Batch
from nemo_rl.config.schema.recipe import DPORecipe
from nemo_rl.data.examples import Conversation, Pair
from nemo_rl.objectives.preference import KTOLoss
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(recipe: DPORecipe, steps: Steps, policy: Trainer, reference: Trainer) -> None:
    fit(steps, policy, KTOLoss(recipe.dpo), partial(prepare, recipe, policy, reference))


def prepare(recipe: DPORecipe, policy: Trainer, reference: Trainer, rows: Sequence[Conversation | Pair]) -> Batch:
    """Build a batch with each reply's label, and the KL estimate of all `rows`, which no layout can change."""
    batch, head, kl = batch_of(rows), KTOLoss.head, 0.0
    labels = [label for row in rows for label in ((True, False) if isinstance(row, Pair) else row.labels)]
    batch.samples["desirable"] = torch.tensor(labels)
    batch.tokens["reference_logprobs"] = reference.infer(batch, head)["logprobs"]
    if recipe.dpo.loss_type == "kto":
        others = _mismatched(rows, recipe.policy.max_total_sequence_length)
        log_ratios = policy.infer(others, head)["logprobs"] - reference.infer(others, head)["logprobs"]
        kl = float(others.per_sample(log_ratios.double()).mean().clamp(min=0))
    batch.samples["kl"] = torch.full((len(batch),), kl)
    return batch


def _mismatched(rows: Sequence[Conversation | Pair], limit: int) -> Batch:
    """Give each sample's prompt a reply of the row before its own, cut to `limit` tokens in all."""
    ids, masks, groups, images = [], [], [], []
    for index, row in enumerate(rows):
        before = samples_of(rows[index - 1])
        for side, own in enumerate(samples_of(row)):
            other = before[side % len(before)]
            end, start = own.loss_mask.index(True), other.loss_mask.index(True)
            stop = min([start + limit - end, *(image.places[0] for image in other.images if image.places[0] > start)])
            ids.append([*own.token_ids[:end], *other.token_ids[start:stop]])
            masks.append([*own.loss_mask[:end], *other.loss_mask[start:stop]])
            images.append(tuple(image for image in own.images if image.places[0] < end))
            groups.append(index)
    return Batch.from_lists(ids, masks, group=groups, images=images)
