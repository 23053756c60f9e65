import copy
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel, Gemma2Config, Qwen3Config
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP, Gemma2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from nemo_rl.kernels import cpu
from nemo_rl.kernels.cpu import pointwise
from nemo_rl.models.fused_layers import narrow_frozen_mlps, use_fused_layers

SHAPE = {"hidden_size": 32, "intermediate_size": 96}


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


def pair(*layers):
    torch.manual_seed(0)
    plain = nn.Sequential(*layers)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    use_fused_layers(fused := copy.deepcopy(plain))
    return plain, fused


@pytest.mark.parametrize(
    "layers",
    [
        lambda: (Qwen3RMSNorm(32), Qwen3MLP(Qwen3Config(**SHAPE))),
        lambda: (Gemma2RMSNorm(32), Gemma2MLP(Gemma2Config(**SHAPE))),
        lambda: (Qwen3RMSNorm(32), Doubling(), nn.Linear(32, 8), Doubling()),
    ],
    ids=["qwen3", "gemma2", "changed in place"],
)
def test_outputs_are_identical_and_gradients_add_up_as_in_transformers(layers):
    found = []
    for model in pair(*layers()):
        x = torch.randn(2, 1, 7, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)
        for part in x:
            (output := model(part)).sin().sum().backward()
        found.append((output, [x.grad, *(parameter.grad for parameter in model.parameters())]))
    assert torch.equal(found[0][0], found[1][0])
    torch.testing.assert_close(found[1][1], found[0][1])


@torch.no_grad()
def test_a_frozen_weight_is_narrowed_only_if_it_loses_nothing():
    plain, fused = pair(Qwen3MLP(Qwen3Config(**SHAPE)))
    for model in (plain, fused):
        model[0].up_proj.bfloat16().float()
    narrow_frozen_mlps(fused.requires_grad_(False))
    assert [weight.dtype for weight in fused.parameters()] == [torch.float32, torch.bfloat16, torch.float32]
    assert torch.equal(fused(x := torch.randn(5, 32)), plain(x))


def test_a_norm_and_an_mlp_keep_only_their_input_and_two_projections():
    _, fused = pair(Qwen3RMSNorm(32), Qwen3MLP(Qwen3Config(**SHAPE)))
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        fused(torch.randn(7, 32, requires_grad=True))
    assert sorted(t.shape[1] for t in kept.values() if len(t) == 7) == [1, 32, 96, 96]


@pytest.mark.parametrize(("family", "rotations"), [("llama", 2), ("qwen3", 2), ("gemma3_text", 2), ("cohere", 0)])
def test_the_rotation_is_fused_only_where_it_is_llamas_and_only_in_our_model(monkeypatch, family, rotations):
    if cpu.kernels() is None:
        pytest.skip("needs the CPU's kernels")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    plain = AutoModel.from_config(AutoConfig.for_model(family, vocab_size=8, **SHAPE, **sizes))
    use_fused_layers(fused := copy.deepcopy(plain))
    monkeypatch.setattr(pointwise, "rotate", rotate := mock.Mock(wraps=pointwise.rotate))
    ids = torch.arange(8)[None]
    ours = fused(ids)[0]
    assert rotate.call_count == rotations
    torch.testing.assert_close(ours, plain(ids)[0])
    assert rotate.call_count == rotations
