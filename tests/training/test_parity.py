"""One worker against plain padded transformers."""

import pytest
import torch

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.metrics import values
from nemo_rl.models.attention import blocks
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle

CUTS = {
    "one micro-batch": {},
    "20 tokens": {"sequence_packing": {"train_mb_tokens": 20}, "logprob_chunk_size": 5},
    "1 sample": {"sequence_packing": {"enabled": False}},
    "3 samples, recomputed": {
        "sequence_packing": {"enabled": False},
        "train_micro_batch_size": 3,
        "dtensor_cfg": {"activation_checkpointing": True},
    },
}


def assert_parity(folder, groups=oracle.GROUPS, device="cpu", **changes):
    model = tiny.plain(folder)
    batch = oracle.grpo_batch(model, groups)
    trainer = build_trainer(oracle.policy_config(folder, **changes), LocalGroup(device))
    expected = oracle.loss(model, batch)

    assert values(trainer.backward(batch, oracle.grpo_loss()))["loss"] == pytest.approx(expected.item(), rel=1e-5)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < 1e-5, name
    inferred = trainer.infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(inferred, oracle.logprobs(model, batch).detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_loss_and_gradients_equal_plain_transformers(tiny_model, family, share, cut):
    assert_parity(tiny_model(family), share_prefixes=share, **CUTS[cut])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3"])
def test_sequences_longer_than_a_tile_are_cut_without_loss(tiny_model, monkeypatch, family):
    monkeypatch.setattr(blocks, "TILE", 8)
    assert_parity(tiny_model(family), groups=[(37, [21, 50]), (5, [33])])


@pytest.mark.parametrize("family", ["cohere", "granite", "phi", "mistral", "gpt_neox", "olmo2"])
def test_families_with_scaled_logits_a_head_bias_or_other_names_agree(tiny_model, family):
    changes = {"granite": {"logits_scaling": 4.0}, "mistral": {"sliding_window": tiny.WINDOW}}
    assert_parity(tiny_model(family, **changes.get(family, {})))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3"])
def test_cuda_equals_plain_transformers(tiny_model, family):
    assert_parity(tiny_model(family), device="cuda")
