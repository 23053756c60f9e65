"""The mask that flex attention gets, against each sample's own causal mask. A CPU's flex attention skips no block."""

from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.kernels.attention import tree_mask
from nemo_rl.kernels.attention.blocks import AttentionSpan
from nemo_rl.training.packed_sequence import PackedSequence, PrefixTree
from tests.kernels.test_attention import GROUPS
from tests.training import oracle

SIDE = 4


def masks(attention_spans, positions, queries, keys, window):
    """[queries, keys] what the mask's function allows, and the squares that are listed for each pass of the kernel."""
    with mock.patch.object(tree_mask, "BLOCK", SIDE):
        mask = tree_mask.TreeMask(attention_spans, positions, queries, keys, window, torch.device("cpu"))
        mask = mask.block_mask(len(queries), len(keys))

    def squares(name):
        counts, indices = (getattr(mask, f"{name}_{part}")[0, 0] for part in ("num_blocks", "indices"))
        listed = torch.arange(indices.shape[1]) < counts[:, None]
        found = torch.zeros_like(listed).scatter(1, indices.long(), listed)
        return found.repeat_interleave(SIDE, 0).repeat_interleave(SIDE, 1)

    allowed = mask.mask_mod(0, 0, torch.arange(len(queries))[:, None], torch.arange(len(keys)))
    return allowed, [(squares("kv"), squares("full_kv")), (squares("q").T, squares("full_q").T)]


def assert_computes(expected, allowed, passes):
    assert torch.equal(allowed, expected)
    for partial, full in passes:
        assert not (partial & full).any()
        assert torch.equal(full | (partial & allowed), expected)


@given(groups=GROUPS, window=st.none() | st.integers(1, 12), trunk=st.integers(0, 9), ring=st.booleans())
def test_a_query_sees_the_keys_of_its_own_sample_and_no_others(groups, window, trunk, ring):
    groups = [(prompt + trunk, lengths) for prompt, lengths in groups]
    packed = PackedSequence.of(
        oracle.sample_batch(groups), [PrefixTree(len(own), prompt, trunk) for prompt, own in groups], 4 * SIDE
    )
    length, real = len(packed.token_ids), int(packed.offsets.max()) + 1
    expected = torch.zeros(length, length, dtype=torch.bool)
    for offsets in [*packed.offsets.split(packed.lengths), torch.arange(real, length)]:
        causal = torch.ones(len(offsets), len(offsets), dtype=torch.bool).tril().triu(1 - (window or length))
        expected[offsets[:, None], offsets] |= causal
    queries = keys = torch.arange(length)
    if ring:  # the first of two ranks, which has gathered both ranks' keys
        chunks = queries.chunk(4)
        queries, keys = torch.cat([chunks[0], chunks[3]]), torch.cat([chunks[at] for at in (0, 3, 1, 2)])
    assert_computes(expected[queries][:, keys], *masks(packed.attention_spans, packed.positions, queries, keys, window))


@given(window=st.none() | st.integers(1, 12), layers=st.sampled_from(["always", "in windows"]))
def test_an_images_tokens_also_see_its_later_ones(window, layers):
    whole, image, offsets = range(24), range(3, 17), torch.arange(24)
    expected = torch.ones(24, 24, dtype=torch.bool).tril().triu(1 - (window or 24))
    if window or layers == "always":
        expected[3:17, 3:17] |= torch.ones(14, 14, dtype=torch.bool).triu()
    attention_spans = [AttentionSpan(whole, whole), AttentionSpan(image, image, layers)]
    assert_computes(expected, *masks(attention_spans, offsets, offsets, offsets, window))


def test_other_samples_squares_are_skipped_and_a_shared_prompts_need_no_mask():
    packed = PackedSequence.of(oracle.sample_batch([(8, [8, 8])] * 2), [PrefixTree(2, 8)] * 2)
    offsets = torch.arange(48)
    _, [(partial, full), _] = masks(packed.attention_spans, packed.positions, offsets, offsets, None)
    assert torch.equal(partial[::SIDE, ::SIDE], torch.eye(12, dtype=torch.bool))
    assert full[8:24, :8].all() and not full[16:24, 8:16].any() and not full[24:, :24].any()
