from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.kernels.attention import blocks, blockwise
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.parallel import ring_attention
from nemo_rl.training.packed_sequence import PackedAttender, PackedSequence, PrefixTree
from tests.kernels import cuda_kernels
from tests.training import oracle

GROUPS = st.lists(
    st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1, max_size=3)), min_size=1, max_size=3
)


def dense(query, key, value, spec):
    """One sample's attention, straight from its definition, in float64."""
    query, key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, key, value))
    scores = query @ key.mT * spec.scale
    scores = spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril().triu(1 - (spec.window or 9999))
    return (scores.where(seen, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def assert_agrees(
    groups, spec, device="cpu", dtype=torch.float32, value_size=None, atol=1e-5, trunk=0, size=8, heads=4
):
    batch = oracle.sample_batch(groups)
    pack = PackedSequence.of(batch, [PrefixTree(len(lengths), prompt, trunk) for prompt, lengths in groups], multiple=4)
    draw, length = torch.Generator().manual_seed(0), len(pack.token_ids)
    shapes = [(1, heads, length, size), (1, 2, length, size), (1, 2, length, value_size or size)]
    inputs = [torch.randn(shape, generator=draw).to(device, dtype).requires_grad_() for shape in shapes]
    attender = PackedAttender(pack, [torch.arange(length)], torch.device(device))
    ours = attender.attend(*inputs, spec)[:, pack.offsets].double()
    expected = torch.cat([dense(*(x[:, :, at] for x in inputs), spec) for at in pack.offsets.split(pack.lengths)], 1)
    torch.testing.assert_close(ours, expected, atol=atol, rtol=atol)
    weights = torch.randn(ours.shape, generator=draw).to(device)
    gradients = (torch.autograd.grad((x * weights).sum(), inputs) for x in (ours, expected))
    torch.testing.assert_close(*gradients, atol=atol, rtol=atol)


@given(
    groups=GROUPS,
    window=st.none() | st.integers(1, 12),
    softcap=st.sampled_from([None, 1.5]),
    tile=st.sampled_from([3, 512]),
    value_size=st.sampled_from([8, 4]),
    trunk=st.integers(0, 3),
)
def test_a_row_attends_as_each_sample_would_alone(groups, window, softcap, tile, value_size, trunk):
    groups = [(prompt + trunk, lengths) for prompt, lengths in groups]
    with mock.patch.object(blocks, "TILE", tile), mock.patch.object(ring_attention, "_CPU_CAUSAL", tile):
        assert_agrees(groups, AttentionSpec(0, 0.4, window, softcap), value_size=value_size, trunk=trunk)


@given(groups=GROUPS, window=st.none() | st.integers(1, 12), kernel=st.sampled_from(["varlen", "efficient"]))
def test_the_cuda_kernels_are_called_as_their_schemas_ask(groups, window, kernel):
    with mock.patch.object(blockwise, "choose", lambda *_: kernel), cuda_kernels.StandIns():
        assert_agrees(groups, AttentionSpec(0, 0.4, window), trunk=1)


def test_flash_attention_takes_a_row_of_many_groups_in_three_calls():
    with mock.patch.object(blockwise, "choose", lambda *_: "varlen"), cuda_kernels.StandIns() as stand_ins:
        assert_agrees([(6, [3, 4, 5])] * 4, AttentionSpec(0, 0.4), trunk=2)
    assert stand_ins.forward_calls == 3


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 40])
def test_the_efficient_kernel_agrees_in_fp32(window):
    assert_agrees([(70, [33, 5]), (9, [130])], AttentionSpec(0, 0.4, window), "cuda", atol=1e-4, trunk=4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 40])
def test_the_flash_kernels_agree_in_bf16(device, window):
    assert_agrees([(70, [33, 5]), (9, [130])], AttentionSpec(0, 0.4, window), device, torch.bfloat16, atol=5e-2)


def test_work_under_a_window_grows_with_the_length_and_not_its_square():
    def scores(length):
        shard, whole = blocks.TokenShard(range(length), range(length)), range(length)
        found = blocks.blocks([blocks.AttentionSpan(whole, whole)], shard, shard, 512, tiled=False)
        return sum((b.queries.stop - b.queries.start) * (b.keys.stop - b.keys.start) for b in found)

    assert scores(32768) < 4.2 * scores(8192)
