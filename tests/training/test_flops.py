"""The count behind MFU, and sharing across groups, against plain transformers."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

from nemo_rl.batch import Batch
from nemo_rl.objectives.supervised import NLLLoss
from tests import tiny
from tests.training import oracle
from tests.training.test_trainer import trainer_of


def test_the_count_is_torchs_without_the_last_token_and_the_masked_scores(tiny_model):
    model, batch = tiny.plain(tiny_model()), oracle.sample_batch([(1, [19])])
    model.config._attn_implementation, config = "eager", model.config
    with FlopCounterMode(display=False) as counter:
        model(batch.tokens["token_ids"][None, :-1]).logits.sum().backward()
    masked = 3 * 4 * config.num_attention_heads * config.head_dim * config.num_hidden_layers * 19 * 18 // 2
    (trainer := trainer_of(tiny_model())).backward(batch, NLLLoss())
    assert trainer.work.tokens == 20
    assert trainer.work.flops == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)  # but for the rotation


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_system_prompt_that_groups_share_counts_once_and_changes_no_gradient(tiny_model, family):
    model, batch = tiny.plain(tiny_model(family)), oracle.with_trunk(oracle.sample_batch())
    (trainer := trainer_of(tiny_model(family))).backward(batch, NLLLoss())
    expected = oracle.gradients(model, oracle.sft_loss(model, batch))
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)[0] < 1e-5

    shared, apart = trainer.work.flops, Batch(batch.lengths, dict(batch.tokens), batch.samples)
    apart.tokens["token_ids"] = batch.tokens["token_ids"].index_put((batch.starts,), batch.samples["group"])
    trainer.backward(apart, NLLLoss())
    assert trainer.work.flops - shared > shared
