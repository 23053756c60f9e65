"""One worker against plain padded transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import UserError
from nemo_rl.kernels.attention import blocks
from nemo_rl.metrics import values
from nemo_rl.models import quirks
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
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


@pytest.mark.parametrize(
    "family", ["cohere", "granite", "phi", "mistral", "gpt_neox", "olmo2", "hyperclovax", "gpt_oss"]
)
def test_families_with_scaled_logits_a_head_bias_or_other_names_agree(tiny_model, family):
    changes = dict.fromkeys(["granite", "hyperclovax"], (("logits_scaling", 4.0),))
    changes |= {"mistral": {"sliding_window": tiny.WINDOW}, "gpt_oss": {"num_local_experts": 4}}
    assert_parity(tiny_model(family, **dict(changes.get(family, {}))))


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_the_language_model_of_a_multimodal_checkpoint_trains_and_exports(tmp_path, family):
    """The larger models of these families are published with a vision tower, which text never reaches."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1, "num_attention_heads": 2}
    vision |= {
        "num_key_value_heads": 2,
        "num_heads": 2,
        "image_size": 32,
        "patch_size": 2,
        "position_embedding_size": 16,
    }
    tiny.save(tmp_path / "text", family)
    text = tiny.plain(tmp_path / "text")
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    config.tie_word_embeddings = text.config.tie_word_embeddings
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")

    batch, settings = oracle.sample_batch(), {"optimizer": {"kwargs": {"lr": 1e-2}}}
    trainer = build_trainer(oracle.policy_config(str(tmp_path / "whole"), **settings), LocalGroup("cpu"))
    loss = values(trainer.train(batch, NLLLoss()))["loss"]
    assert loss == pytest.approx(oracle.sft_loss(text, batch).item(), rel=1e-5)
    trainer.export(tmp_path / "trained")
    trained = oracle.sft_loss(tiny.plain(tmp_path / "trained"), batch).item()
    assert values(trainer.evaluate(batch, NLLLoss()))["loss"] == pytest.approx(trained, rel=1e-5)
    assert trained < loss - 0.1


def test_a_family_whose_forward_pass_is_not_reproduced_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(quirks, "logit_transform", lambda config: (1.0, None))  # as if its scale were unknown
    with pytest.raises(UserError, match="`cohere` cannot be trained here"):
        build_trainer(oracle.policy_config(tiny_model("cohere")), LocalGroup("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3"])
def test_cuda_equals_plain_transformers(tiny_model, family):
    assert_parity(tiny_model(family), device="cuda")
