"""What a run would refuse once its workers had started, `check` refuses too."""

import json

import pytest

import nemo_rl
from tests import tiny
from tests.training import plans

TP = ("cluster.gpus_per_node=2", "policy.dtensor_cfg.tensor_parallel_size=2")
PLAN = "policy.dtensor_cfg.custom_parallel_plan"


@pytest.fixture
def check(tmp_path):
    def run(model, *overrides, replies=("yes",), algorithm="sft"):
        rows = tmp_path / "rows.jsonl"
        rows.write_text("".join(json.dumps({"input": "Well?", "output": reply}) + "\n" for reply in replies))
        policy = {"model_name": model, "train_global_batch_size": 1, "max_total_sequence_length": 64}
        recipe = {algorithm: {"max_num_steps": 1}, "policy": policy, "data": {"train": {"data_path": str(rows)}}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        nemo_rl.check(tmp_path / "recipe.yaml", *overrides)

    return run


@pytest.mark.parametrize(
    ("family", "changes", "overrides", "cause"),
    [
        ("olmo2", {}, TP, "the `q_norm` of its attention spans all heads"),
        ("cohere", {"use_qk_norm": True}, TP, "the `q_norm` of its attention spans all heads"),
        ("phi3", {}, TP, "does not consist of `q_proj`"),
        ("llama", {}, (*TP, f"{PLAN}=json:__name__"), "must be a dict from module patterns"),
        ("gpt2", {}, (TP[0], "policy.dtensor_cfg.pipeline_parallel_size=2"), "cannot be cut into stages"),
        ("gemma3", {"use_bidirectional_attention": True}, (), "lets tokens attend to later ones"),
        ("llama", {"is_causal": False}, (), "lets tokens attend to later ones"),
        ("bert", {"is_decoder": True}, (), "more than one linear layer"),
    ],
)
def test_a_model_or_layout_that_would_not_be_computed_rightly(check, tiny_model, family, changes, overrides, cause):
    with pytest.raises(nemo_rl.UserError, match=cause):
        check(tiny_model(family, **changes), *overrides)


def test_a_plan_of_ones_own_lifts_the_built_in_plans_limits(check, tiny_model, capsys):
    check(tiny_model("olmo2"), *TP, f"{PLAN}={plans.__file__}:right")
    assert "No problems found" in capsys.readouterr().out


def test_a_token_with_no_embedding_is_refused_only_if_a_row_has_it(check, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl.preflight.tokens.ROWS_TRIED", 2)  # the row is not among those that are tokenised
    (larger := tiny.tokenizer()).add_tokens(["<aside>"])
    larger.save_pretrained(tmp_path / "larger")
    override = f"policy.tokenizer.name={tmp_path / 'larger'}"
    check(tiny_model(), override, replies=["yes"] * 8)
    with pytest.raises(nemo_rl.UserError, match=r"rows.jsonl:8 has the token '<aside>', whose id 259 is outside"):
        check(tiny_model(), override, replies=["yes"] * 7 + ["an <aside> here"])


def test_the_tokenizer_of_a_larger_model_is_refused(check, tiny_model):
    with pytest.raises(nemo_rl.UserError, match="outside the model's 60 embeddings"):
        check(tiny_model(vocab_size=60))


def test_freezing_every_part_is_refused(check, tiny_vlm):
    frozen = "policy.dtensor_cfg.automodel_kwargs.freeze_config"
    overrides = [f"{frozen}.freeze_{part}=true" for part in ("language_model", "vision_tower")]
    with pytest.raises(nemo_rl.UserError, match="leaves nothing to train"):
        check(tiny_vlm("qwen2_5_vl"), "policy.is_vlm=true", *overrides)


def test_a_process_reward_model_is_refused_as_the_start_of_another_kind(check, tiny_model):
    model = tiny_model(num_labels=1)
    with pytest.raises(nemo_rl.UserError, match=r"is a process reward model; set rm\.objective=process"):
        check(model, "++policy.hf_config_overrides.id2label={0: process}", algorithm="rm")
