"""A skeleton allocates no weights, however large they are."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from nemo_rl.models.loading import skeleton
from nemo_rl.models.meta import without_weights
from nemo_rl.models.mtp import with_mtp_layers


@pytest.mark.parametrize(
    ("family", "experts"),
    [("deepseek_v3", "n_routed_experts"), ("gpt_oss", "num_local_experts"), ("llama4_text", "num_local_experts")],
)
def test_experts_that_no_address_space_could_hold(family, experts):
    config = AutoConfig.for_model(family, num_hidden_layers=4, **{experts: 1 << 24})
    model = with_mtp_layers(skeleton(config), 1)
    assert max(weight.nbytes for weight in model.parameters()) > 1 << 48
    assert all(weight.is_meta for weight in model.parameters()) and model.model.rotary_emb.inv_freq[0] == 1


def test_a_large_buffer_keeps_its_values():
    def build():
        module = nn.Linear(2, 2)
        module.register_buffer("mask", torch.ones(8193, 8193, dtype=torch.bool))
        return module

    module = without_weights(build)
    assert module.weight.is_meta and module.mask[-1, -1]
