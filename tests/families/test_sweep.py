"""Each family equals plain transformers or is refused by `check`, as docs/models.md says."""

from contextlib import closing

import pytest

from tests.families import models, page, pair, sweep

# A wrapper with a tower, a cache that cannot be reordered, latent attention with experts, and a norm over all heads.
IN_CI = {
    "mistral3": ["SFT", "GRPO", "Export", "SP"],
    "deepseek_v4": ["GRPO"],
    "deepseek_v3": ["TP", "CP ring", "EP"],
    "olmo3": ["TP", "PP"],
    "bert": ["SFT"],
}


@pytest.fixture(scope="module")
def workers():
    with closing(pair.Pair()) as started:
        yield started


def assert_as_on_the_page(family, folder, workers, columns):
    listed = page.read()[family]
    for column, (outcome, cause) in sweep.sweep(family, folder, workers, columns).items():
        assert outcome == listed[column], f"{column}: {cause}"


@pytest.mark.parametrize("family", IN_CI)
def test_some_families_do_what_the_page_says(workers, tmp_path, family):
    assert_as_on_the_page(family, tmp_path, workers, IN_CI[family])


@pytest.mark.nightly
@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family_does_what_the_page_says(workers, tmp_path, family):
    assert_as_on_the_page(family, tmp_path, workers, sweep.COLUMNS)


@pytest.mark.nightly
@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family_that_trains_does_so_on_a_base_in_nf4(workers, tmp_path, family):
    if page.read()[family]["SFT"] == sweep.EQUAL:
        outcome, cause = sweep.sweep(family, tmp_path, workers, ["QLoRA"])["QLoRA"]
        assert outcome == page.read()[family]["GRPO"] or "matches no linear layer" in cause, cause


_PLAIN_GEMMA4 = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("falcon", {"alibi": True}),
        ("gemma4_text", _PLAIN_GEMMA4 | _EXPERTS | {"num_global_key_value_heads": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 2}),
        ("lfm2", {"layer_types": ["full_attention"] * 2}),
        ("llama", {"sliding_window": 3, "mlp_bias": True}),  # a window that Llama ignores
        ("llama4_text", {"layer_types": ["full_attention"] * 2, "floor_scale": 4}),
        ("llava", {"text_config": "gemma2"}),
        ("llava", {"text_config": "stablelm"}),
        ("minimax", {"layer_types": ["full_attention"] * 2}),
        ("mistral3", {"text_config": "ministral3"}),
        ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
        ("phi", {"qk_layernorm": True}),
    ],
)
def test_options_that_a_default_config_leaves_off(workers, tmp_path, family, changes):
    results = sweep.sweep(family, tmp_path, workers, **changes)
    assert results["SFT"] == (sweep.EQUAL, "")
    assert [cause for outcome, cause in results.values() if outcome == sweep.FAILED] == []
