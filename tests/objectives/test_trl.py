"""Each `dpo.loss_type` through the trainer, in several micro-batches, against TRL's own code on the whole batch."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.algorithms import kto
from nemo_rl.algorithms.supervised import batch_of
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.recipe import DPORecipe
from nemo_rl.config.schema.supervised import DPOConfig
from nemo_rl.data.examples import Conversation, Pair
from nemo_rl.metrics import values
from nemo_rl.objectives.preference import DPOLoss, KTOLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle

BETA, TOLERANCE = 0.3, 1e-5
_BATCH = oracle.sample_batch([(9, [5, 12]), (3, [8, 2]), (14, [3, 4]), (2, [10, 7]), (6, [1, 2])])
SAMPLES = [
    Conversation(ids.tolist(), mask.tolist(), "", labels=(index % 3 != 1,))
    for index, (ids, mask) in enumerate(zip(_BATCH.rows("token_ids"), _BATCH.rows("token_loss_mask"), strict=True))
]
CHOSEN, REJECTED = SAMPLES[::2], SAMPLES[1::2]


class WithLogprobs:
    """Plain transformers, with the outputs that TRL's trainers expect of their own head."""

    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, input_ids, attention_mask, labels, **_):
        logits = self.model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1]
        logprobs = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
        unused = torch.zeros_like(logprobs)
        return SimpleNamespace(log_probs=logprobs, entropy=unused, mean_logits=unused, is_top1=unused.bool())


def trl_trainer(kind, **attributes):
    """One of TRL's trainers, without the constructor that would load a dataset."""
    trainer = object.__new__(kind)
    defaults = {
        "accelerator": SimpleNamespace(device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x),
        "args": SimpleNamespace(gradient_checkpointing_kwargs=None),
        "_metrics": defaultdict(lambda: defaultdict(list)),
        "beta": BETA,
        "_tp_size": 1,
        **dict.fromkeys(["aux_loss_enabled", "precompute_ref_logps", "use_weighting", "is_encoder_decoder"], False),
        **dict.fromkeys(["_total_train_tokens", "padding_value", "pad_token_id", "alpha", "label_smoothing"], 0),
    }
    vars(trainer).update(defaults | attributes)
    return trainer


def padded(rows, value=0):
    return pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True, padding_value=value)


def inputs_of(samples):
    return {
        "input_ids": padded(own.token_ids for own in samples),
        "attention_mask": padded([1] * len(own.token_ids) for own in samples),
        "completion_mask": padded(own.loss_mask for own in samples),
    }


@pytest.fixture(scope="module")
def models(tiny_model):
    """Two models, each as our trainer and as plain transformers."""
    folders, workers = [tiny_model(), tiny_model(seed=1)], LocalGroup("cpu")
    configs = [oracle.policy_config(folder, sequence_packing={"train_mb_tokens": 30}) for folder in folders]
    return [(build_trainer(config, workers), tiny.plain(config.model_name)) for config in configs]


def assert_equal(trainer, model, batch, loss, expected):
    metrics = values(trainer.backward(batch, loss))
    assert metrics["loss"] == pytest.approx(expected.item(), abs=TOLERANCE, rel=0)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    print(f"loss {metrics['loss']:.6f}, off by {abs(metrics['loss'] - expected.item()):.1e}; gradients by {error:.1e}")
    assert error < TOLERANCE, name
    return metrics


def pairs():
    return batch_of([Pair(*sides, "") for sides in zip(CHOSEN, REJECTED, strict=True)])


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down"])
def test_the_losses_with_a_reference(models, loss_type):
    from trl import DPOTrainer

    (ours, model), (reference, frozen) = models
    keys = {"label_smoothing": 0.2 * (loss_type == "robust")}
    theirs = trl_trainer(DPOTrainer, model=WithLogprobs(model), ref_model=WithLogprobs(frozen), ld_alpha=None, **keys)
    theirs.loss_types, theirs.loss_weights, theirs.f_divergence_type = [loss_type], [1.0], "reverse_kl"
    expected = theirs._compute_loss(theirs.model, inputs_of(CHOSEN + REJECTED), False)

    batch, loss = pairs(), DPOLoss(DPOConfig(loss_type=loss_type, reference_policy_kl_penalty=BETA, **keys))
    batch.tokens["reference_logprobs"] = reference.infer(batch, loss.head)["logprobs"]
    assert_equal(ours, model, batch, loss, expected)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    "keys",
    [
        {"loss_type": "orpo"},
        {"loss_type": "simpo"},
        {"loss_type": "simpo", "simpo_gamma": 1.4, "label_smoothing": 0.1, "cpo_alpha": 0.7},
    ],
)
def test_the_losses_without_one(models, keys):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    (ours, model), inputs = models[0], {}
    for side, samples in {"chosen": CHOSEN, "rejected": REJECTED}.items():
        own = inputs_of(samples)
        own["labels"] = own["input_ids"].masked_fill(own.pop("completion_mask") == 0, -100)
        inputs |= {f"{side}_{name}": tensor for name, tensor in own.items()}
    kind = ORPOTrainer if keys["loss_type"] == "orpo" else CPOTrainer
    expected, _ = trl_trainer(kind, **{"simpo_gamma": 0.5, "cpo_alpha": 0} | keys).get_batch_loss_metrics(model, inputs)

    loss = DPOLoss(DPOConfig(reference_policy_kl_penalty=BETA, **keys))
    assert_equal(ours, model, loss.prepare(pairs()), loss, expected)


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto_and_its_kl_estimate_on_both_sides_of_the_clamp(models, loss_type):
    from trl import KTOTrainer
    from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

    samples, rows, estimates, limit = CHOSEN + REJECTED, [], [], 21
    for own, before in zip(samples, [samples[-1], *samples], strict=False):
        end, start = own.loss_mask.index(True), before.loss_mask.index(True)
        ids = {"prompt_ids": own.token_ids[:end], "completion_ids": own.token_ids[end:]}
        rows.append(ids | {"KL_completion_ids": before.token_ids[start:], "label": own.labels[0]})
    inputs = DataCollatorForUnpairedPreference(pad_token_id=0, max_length=limit)(rows)
    keys = {"loss_type": loss_type, "desirable_weight": 1.5, "undesirable_weight": 0.8}
    policy = {"model_name": "unused", "max_total_sequence_length": limit}
    recipe = DPORecipe(policy=policy, dpo=keys | {"reference_policy_kl_penalty": BETA})

    for (ours, model), (reference, frozen) in (models, models[::-1]):
        theirs = trl_trainer(KTOTrainer, model=WithLogprobs(model), ref_model=WithLogprobs(frozen), **keys)
        theirs.calculate_KL = loss_type == "kto"
        expected = theirs._compute_loss(theirs.model, inputs, False)
        batch = kto.prepare(recipe, ours, reference, samples)
        metrics, logged = assert_equal(ours, model, batch, KTOLoss(recipe.dpo), expected), theirs._metrics["eval"]
        assert metrics["kl"] == pytest.approx(logged["kl"][0], abs=TOLERANCE)
        assert BETA * metrics["rewards_rejected_mean"] == pytest.approx(logged["rewards/rejected"][0], abs=TOLERANCE)
        estimates.append(metrics["kl"])
    assert min(estimates) == 0 and (max(estimates) > 0.01) == (loss_type == "kto")


def test_a_pair_never_stands_in_for_its_own_mismatched_reply():
    rows = [Pair(*sides, "") for sides in zip(CHOSEN[:2], REJECTED[:2], strict=True)]
    first, second = CHOSEN[0].token_ids[:9], CHOSEN[1].token_ids[:3]
    assert [row.tolist() for row in kto._mismatched(rows, 99).rows("token_ids")] == [
        *(first + own.token_ids[3:] for own in SAMPLES[2:4]),
        *(second + own.token_ids[9:] for own in SAMPLES[:2]),
    ]
