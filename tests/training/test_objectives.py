"""Every loss beyond GRPO's, under other micro-batches and layouts, against plain transformers' whole logits."""

# ruff: noqa: F811

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.config.schema.supervised import DPOConfig, SFTConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import values
from nemo_rl.objectives.advantages import ranked_pairs
from nemo_rl.objectives.interface import TokenLogprobs, denominators
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.preference import CostLoss, DPOLoss
from nemo_rl.objectives.process import ProcessLoss
from nemo_rl.objectives.supervised import sft_loss
from nemo_rl.objectives.value import ValueLoss, value_batch
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.objectives import functions
from tests.objectives.test_function import own_sft
from tests.training import layouts, megatron, oracle
from tests.training.test_layouts import clusters  # noqa: F401

WHOLE = {"token_level_loss": False}
BOUNDS = {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio": 1.05}
VARIANTS = {
    "GSPO": WHOLE | BOUNDS | {"sequence_level_importance_ratios": True, "ratio_clip_max": 0.05},
    "CISPO": {"use_cispo": True},
    "RLOO": WHOLE | {"disable_ppo_ratio": True, "length_normalizer": 1},
    "Dr. GRPO": WHOLE | {"length_normalizer": 12},
    "entropy": {"entropy_bonus": 0.5, "use_on_policy_kl_approximation": True},
    **{kind: BOUNDS | {"truncated_importance_sampling_type": kind} for kind in ("tis", "icepop", "seq-mask-tis")},
}
LAYOUTS = ["one worker", "DP 2", "CP 2 ring", pytest.param("TP 2", marks=pytest.mark.nightly)]


def assert_layout(trainer, model, batch, loss, outputs):
    counts = denominators(batch)
    expected = sum(term.total / counts[term.per] for term in loss(outputs, batch).terms)
    assert values(trainer.backward(batch, loss))["loss"] == pytest.approx(expected.item(), rel=1e-5, abs=1e-7)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < layouts.TOLERANCE, name


def trainer_on(clusters, folder, layout, **settings):
    size, cfg = layouts.LAYOUTS[layout]
    policy = oracle.policy_config(folder, dtensor_cfg=cfg, sequence_packing={"train_mb_tokens": 24})
    return build_trainer(policy, clusters(size).training, **settings)


def dense(model, batch, temperature):
    logprobs, entropies = oracle.logprobs(model, batch, temperature), []
    for row in batch.rows("token_ids"):
        logits = model(row[None]).logits[0] / temperature
        entropies.append(torch.distributions.Categorical(logits=logits).entropy().roll(1))
    return {"logprobs": logprobs, "unfiltered_logprobs": logprobs, "entropy": torch.cat(entropies)}


def scored(model, batch):
    rows = [model.score(model.model(row[None]).last_hidden_state)[0, :, 0] for row in batch.rows("token_ids")]
    return {"values": torch.cat(rows)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_policys_losses(clusters, tiny_model, layout):
    trainer, model = trainer_on(clusters, tiny_model(), layout), tiny.plain(tiny_model())
    batch, head = oracle.grpo_batch(model), TokenLogprobs(oracle.TEMPERATURE)
    for keys in VARIANTS.values():
        loss = PolicyGradientLoss(PolicyLossConfig(**keys), head)
        assert_layout(trainer, model, batch, loss, dense(model, batch, head.temperature))

    batch.samples["rewards"] = batch.samples["advantages"]
    pairs = ranked_pairs(batch)
    assert_layout(trainer, model, pairs, DPOLoss(DPOConfig()), dense(model, pairs, 1))
    batch.tokens["advantages"] = torch.randn(len(batch.mask), generator=torch.Generator().manual_seed(0))
    assert_layout(
        trainer, model, batch, PolicyGradientLoss(PolicyLossConfig(), head), dense(model, batch, head.temperature)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_losses_of_a_scalar_head(clusters, tiny_model, layout):
    trainer = trainer_on(clusters, tiny_model(), layout, scalar_head=True)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1, attn_implementation="eager")
    model.load_state_dict(oracle.gathered(trainer, "masters"))
    batch = oracle.sample_batch()
    returns, previous = torch.randn(2, len(batch.mask), generator=torch.Generator().manual_seed(0))
    batch = value_batch(batch, returns=returns, prev_values=previous)
    assert_layout(
        trainer, model, batch, ValueLoss(ValueLossConfig()), {"values": scored(model, batch)["values"].roll(1)}
    )

    batch.tokens["step_labels"] = (returns > 0).float()
    assert_layout(trainer, model, batch, ProcessLoss(), scored(model, batch))
    pairs = oracle.pair_batch(tiny.plain(tiny_model()))
    pairs.mask.zero_()[pairs.starts + pairs.lengths - 1] = True
    pairs.samples["harmful"] = torch.arange(len(pairs)) % 3 > 0
    assert_layout(trainer, model, pairs, CostLoss(), scored(model, pairs))


def assert_own_losses(tiny_model, workers, on_megatron):
    """A doubled loss gives twice the gradient, and a mistake that one rank meets ends the step on all."""
    folder, small = tiny_model(), {"sequence_packing": {"train_mb_tokens": 24}}
    model, batch, factor = tiny.plain(folder), oracle.sample_batch(), SimpleNamespace(value=-2)
    pairs = oracle.pair_batch(model)
    twice = oracle.gradients(model, 2 * oracle.sft_loss(model, batch))
    in_a_file = sft_loss(SFTConfig(loss_function=f"{functions.__file__}:doubled"))
    dpo = DPOLoss(DPOConfig(loss_function=f"{functions.__file__}:dpo", reference_policy_kl_penalty=oracle.BETA))
    cases = [(batch, in_a_file, twice), (batch, own_sft(lambda logprobs: factor.value * logprobs), twice)]
    cases += [(pairs, dpo, oracle.gradients(model, oracle.dpo_loss(model, pairs)))]

    for layout in ("DP 2", "TP 2", "CP 2", "PP 2"):
        if on_megatron:
            config, tolerance = megatron.policy_of(folder, layout, **small), megatron.TOLERANCE
        else:
            cfg, tolerance = layouts.LAYOUTS[layout.replace("CP 2", "CP 2 ring")][1], layouts.TOLERANCE
            config = oracle.policy_config(folder, dtensor_cfg=cfg, **small)
        trainer = build_trainer(config, workers)
        for own, loss, expected in cases:
            metrics = values(trainer.backward(own, loss))
            error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
            print(f"own loss, {layout}: {error:.1e}")
            assert error < tolerance, (layout, name)
            assert loss is dpo or metrics["loss"] == pytest.approx(2 * metrics["nll_loss"])
    with pytest.raises(UserError, match=r"sft\.loss_function=.* no gradient"):  # only the last stage calls it
        trainer.backward(batch, own_sft(lambda logprobs: logprobs.detach()))


def test_a_user_s_loss_in_each_layout(clusters, tiny_model):
    """It leaves the workers broken, so it comes after every other test that shares them."""
    assert_own_losses(tiny_model, clusters(2).training, on_megatron=False)


@pytest.mark.nightly
@pytest.mark.mcore
def test_a_user_s_loss_on_megatron(tiny_model):
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=300), None, "mcore") as cluster:
        assert_own_losses(tiny_model, cluster.training, on_megatron=True)
