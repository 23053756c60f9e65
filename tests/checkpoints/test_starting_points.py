"""Runs that start from a PEFT adapter or from a `step_N` folder, against PEFT and against that folder's export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import nemo_rl
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.env import RewardModelKeys
from nemo_rl.errors import UserError
from nemo_rl.objectives.interface import Values
from nemo_rl.rollouts.reward_model import RewardModel
from nemo_rl.training.trainer import build_trainer
from tests import tiny, tiny_vision
from tests.checkpoints.runs import TinyRun, differences, tensors_in
from tests.training import adapters, layouts, oracle
from tests.training.adapters import assert_logprobs

nightly = pytest.mark.nightly
KEY = "policy.dtensor_cfg.lora_cfg"
LORA = f"{KEY}.enabled=true"
BOTH = ["embed_tokens", "lm_head"]


def peft_adapter(model, folder, *, pickled=False, **options):
    """Save an adapter of PEFT's own making, with every trained tensor changed at random, and return its model."""
    options = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "o_proj"], "task_type": "CAUSAL_LM"} | options
    model, generator = get_peft_model(model, LoraConfig(**options)).eval(), torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder, safe_serialization=not pickled)
    return model


def started(name, lora=None, workers=None, layout=None, **changes):
    cfg = (layout or {}) | {"lora_cfg": {"enabled": lora is not None} | (lora or {})}
    optimizer = {"kwargs": {"lr": adapters.LR, "eps": 1e-4}}
    policy = oracle.policy_config(str(name), dtensor_cfg=cfg, optimizer=optimizer, **changes)
    return build_trainer(policy, workers or LocalGroup("cpu"))


def assert_continues(base, folder, options, workers=None, layout=None):
    model = peft_adapter(tiny.plain(base), folder, **options)
    assert_logprobs(started(folder, None, workers, layout), model)
    adapters.assert_same_steps(trainer := started(folder, {}, workers, layout), model, steps=2)
    assert_logprobs(trainer.reference(), adapters.in_peft(base, folder))
    assert_logprobs(trainer, model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "layers_to_transform": [1], "rank_pattern": {"o_proj": 2}, "pickled": True}),
        ("qwen3", {"modules_to_save": BOTH}),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": BOTH, "ensure_weight_tying": True}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        pytest.param("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, marks=nightly),
    ],
)
def test_a_peft_adapter_is_merged_or_trained_on_and_is_then_the_reference(tiny_model, tmp_path, family, options):
    assert_continues(tiny_model(family, **adapters.GPT_OSS if family == "gpt_oss" else {}), tmp_path, options)


@nightly
def test_that_holds_on_two_workers(tiny_model, tmp_path):
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=120)) as cluster:
        for name, layout in {"fsdp": {}, "sp": layouts.SP, "pp": layouts.PP}.items():
            assert_continues(tiny_model("qwen3"), tmp_path / name, {"modules_to_save": BOTH}, cluster.training, layout)
        started(tiny_model(), None, cluster.training, layouts.TP).save(tmp_path / "step/policy")()
    info = json.loads((Path(__file__).parent / "format_2/checkpoints/step_2/training_info.json").read_text())
    (tmp_path / "step/training_info.json").write_text(json.dumps(info))
    assert_logprobs(started(tmp_path / "step"), tiny.plain(tiny_model()))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"target_modules": ["v_proj", *BOTH]}),
        ("qwen2", {"bias": "lora_only"}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"], "bias": "all"}),
    ],
)
def test_an_adapter_that_cannot_be_trained_here_is_still_merged(tiny_model, tmp_path, family, options):
    model = peft_adapter(tiny.plain(tiny_model(family)), tmp_path, **options)
    assert_logprobs(started(tmp_path), model)
    with pytest.raises(UserError, match=r"cannot be trained further here.*enabled=false to merge it"):
        started(tmp_path, {})


def test_an_adapter_with_added_tokens_keeps_them_through_training_and_export(tiny_model, tmp_path):
    def resized():
        (model := tiny.plain(tiny_model("qwen3"))).resize_token_embeddings(tiny.VOCABULARY + 5, mean_resizing=False)
        return model

    model = peft_adapter(resized(), tmp_path / "adapter", modules_to_save=BOTH)
    assert_logprobs(started(tmp_path / "adapter", {}), model)
    run = TinyRun(tmp_path / "run", "sft", tmp_path / "adapter", steps=1)
    assert run(LORA) == 0
    model = model.from_pretrained(resized(), nemo_rl.export(run.checkpoints / "step_1", tmp_path / "again"))
    assert_logprobs(started(run.log / "model"), model)
    assert_logprobs(started(run.checkpoints / "step_1"), tiny.plain(run.log / "model"))


def test_an_override_unties_a_model_whose_files_hold_one_matrix(tiny_model, tmp_path):
    model = peft_adapter(tiny.plain(tiny_model("qwen3")), tmp_path, modules_to_save=BOTH, ensure_weight_tying=True)
    for name, expected in [(tiny_model("qwen3"), tiny.plain(tiny_model("qwen3"))), (tmp_path, model)]:
        assert_logprobs(trainer := started(name, hf_config_overrides={"tie_word_embeddings": False}), expected)
        assert {"lm_head.weight", "model.embed_tokens.weight"} <= trainer.trained().keys()


def test_what_cannot_be_honoured_is_refused_by_name(tiny_model, tmp_path):
    peft_adapter(tiny.plain(tiny_model()), tmp_path, lora_dropout=0.1)
    assert started(tmp_path, {"dim": 3, "target_modules": ["[qo]_proj"]}).lora.dropout == 0.1
    assert started(tmp_path, {"dropout": 0}).lora.dropout == 0
    for asked, message in [
        ({"dim": 8}, r"lora_cfg.dim=8, but it has 3"),
        ({"target_modules": ["q_proj"]}, r'target_modules=\["q_proj"\], but it has \["o_proj", "q_proj"\]'),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
    ]:
        with pytest.raises(UserError, match=message):
            started(tmp_path, asked)
    settings = json.loads((file := tmp_path / "adapter_config.json").read_text())
    for change, message in [
        ({"use_dora": True}, "use_dora=true"),
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "does not fit its base"),
        ({"r": "many"}, "adapter_config.json cannot be read"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": tiny_model("mamba")}, "does not fit its base"),
    ]:
        file.write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=message):
            started(tmp_path)


def test_a_reward_model_may_be_an_adapter_or_a_checkpoint(tiny_model, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(tiny_model("qwen3"), num_labels=1)
    model, ids = peft_adapter(base, tmp_path / "adapter", task_type="SEQ_CLS"), torch.arange(5, 20)[None]
    batch = oracle.Batch.from_lists(ids.tolist(), [[False] * 14 + [True]])

    def score(name):
        scorer = RewardModel("env.judge", RewardModelKeys(model_name=str(name))).start(LocalGroup("cpu"))
        return scorer._trainer.infer(batch, Values())["values"][-1].item()

    assert score(tmp_path / "adapter") == pytest.approx(model(input_ids=ids).logits.item(), abs=1e-5)
    for options in ([], [LORA]):
        run = TinyRun(tmp_path / str(len(options)), "rm", tmp_path / "adapter", steps=1)
        assert run(*options) == 0
        expected = oracle.scores(run.log / "model", batch).item()
        assert score(run.checkpoints / "step_1") == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UserError, match="has no trained reward head"):
        score(Path(__file__).parent / "format_2/checkpoints/step_2")


@pytest.mark.parametrize("stored", ["format_1/checkpoints", "format_2/checkpoints", "released_lora"])
def test_a_stored_checkpoint_starts_as_its_export_does(tmp_path, monkeypatch, stored):
    monkeypatch.chdir(Path(__file__).parent / "format_1")  # where its base is
    step = Path("..", stored, "step_2")
    assert_logprobs(started(step, {}), tiny.plain(nemo_rl.export(step, tmp_path / "export", merge=True)))


@pytest.mark.parametrize(
    "stages", [(True, True, True), *(pytest.param((on, not on, on), marks=nightly) for on in (True, False))]
)
def test_sft_then_dpo_then_grpo_need_no_export(tiny_model, tmp_path, stages):
    name = exported = tiny_model("qwen3")
    for algorithm, lora in zip(("sft", "dpo", "grpo"), stages, strict=True):
        run = TinyRun(tmp_path / algorithm, algorithm, name, steps=2)
        options = [*[LORA] * lora, "policy.optimizer.kwargs.lr=0.01"]
        assert run(*options, *["policy.train_global_batch_size=16"] * (algorithm == "grpo")) == 0
        first = run.metrics()[1]
        if algorithm == "dpo":  # the reference is the model at the start
            assert first["train/loss"] == pytest.approx(0.693147, abs=1e-5)
        elif algorithm == "grpo":
            assert first["train/kl_penalty"] < 1e-8 < run.metrics()[2]["train/kl_penalty"]
        assert_logprobs(started(name), tiny.plain(exported))
        name, exported = run.checkpoints / "step_2", run.log / "model"
    if all(stages):  # each checkpoint replaces the adapter before it, which it then does not need
        shutil.rmtree(tmp_path / "sft"), shutil.rmtree(tmp_path / "dpo")
        adapter = nemo_rl.export(name, tmp_path / "adapter")
        assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == tiny_model(
            "qwen3"
        )
        assert_logprobs(started(name), adapters.in_peft(tiny_model("qwen3"), adapter))
    merged = tensors_in(nemo_rl.export(name, tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged, tensors_in(exported), atol=0, rtol=0)
    assert merged.keys() == tensors_in(tiny_model("qwen3")).keys()


def test_a_resume_has_the_same_reference_and_refuses_another_adapter_or_base(tiny_model, tmp_path, capsys):
    base, adapter = shutil.copytree(tiny_model("qwen3"), tmp_path / "base"), tmp_path / "adapter"
    peft_adapter(tiny.plain(base), adapter)
    whole, broken = (TinyRun(tmp_path / name, "dpo", adapter, steps=3) for name in ("whole", "broken"))
    assert whole(LORA, "dpo.val_period=1") == broken(LORA, "dpo.val_period=1", steps=1) == 0
    assert broken(LORA, "dpo.val_period=1") == 0 and differences(broken.outcome(), whole.outcome()) == []

    def refusal(run, *overrides):
        assert run(*overrides, steps=4) == 2
        return " ".join(capsys.readouterr().err.split())

    second = TinyRun(tmp_path / "second", "sft", step := whole.checkpoints / "step_3", steps=1)
    assert second() == 0
    shutil.rmtree(step), shutil.copytree(whole.checkpoints / "step_2", step)
    assert "has other weights" in refusal(second)
    peft_adapter(tiny.plain(base), adapter, lora_alpha=6)
    assert "has other weights" in refusal(broken, LORA)
    tiny.save(base, "qwen3", seed=1)
    assert "no longer has the weights" in refusal(TinyRun(tmp_path / "third", "sft", step))
    (file := next(step.glob("policy/weights/*.safetensors"))).write_bytes(file.read_bytes()[:-1] + b"?")
    assert "has been altered" in refusal(TinyRun(tmp_path / "third", "sft", step))


@nightly
def test_a_teacher_and_a_value_model_start_from_a_checkpoint_too(tiny_model, tmp_path):
    first = TinyRun(tmp_path / "sft", "sft", tiny_model("qwen3"), steps=1)
    assert first(LORA, f"{KEY}.dim=2") == 0
    outcomes = []
    for index, name in enumerate((step := first.checkpoints / "step_1", first.log / "model")):
        run = TinyRun(tmp_path / str(index), "grpo", tiny_model("qwen3"), steps=1)
        recipe = (run.folder / "recipe.yaml").read_text().replace("grpo:", "distillation:")
        (run.folder / "recipe.yaml").write_text(recipe.replace("reference_policy_kl_penalty: 0.1", "kl_type: forward"))
        run.algorithm = "distillation"
        assert run(f"teacher.model_name={name}") == 0
        outcomes.append(run.metrics()[1]["train/loss"])
    assert outcomes[0] == pytest.approx(outcomes[1], rel=1e-4) and outcomes[0] > 0
    run = TinyRun(tmp_path / "ppo", "grpo", step, steps=1)
    (run.folder / "recipe.yaml").write_text((run.folder / "recipe.yaml").read_text().replace("grpo:", "ppo:"))
    run.algorithm = "ppo"
    assert run(LORA) == 0 and run(LORA, steps=2) == 0
    assert {
        len(value) for name, value in tensors_in(run.checkpoints / "step_2/value/weights").items() if "_A" in name
    } == {2}


def test_an_adapter_of_a_later_stage_warns_of_the_first_stages_overrides(tiny_model, tmp_path, caplog):
    first = TinyRun(tmp_path / "first", "sft", tiny_model(), steps=1)
    second = TinyRun(tmp_path / "second", "sft", first.checkpoints / "step_1", steps=1)
    assert first(LORA, "policy.hf_config_overrides.rope_theta=50.0") == second(LORA) == second(LORA, steps=2) == 0
    nemo_rl.export(second.checkpoints / "step_2", tmp_path / "adapter")
    assert "load its base with {'rope_theta': 50.0}" in caplog.text
    assert_logprobs(started(second.checkpoints / "step_2"), tiny.plain(second.log / "model"))


def test_a_value_model_inherits_the_recipes_lora_and_not_the_policys_adapter(tiny_model, tmp_path):
    peft_adapter(tiny.plain(tiny_model("qwen3")), tmp_path / "policy", layers_to_transform=[0])
    peft_adapter(tiny.plain(tiny_model("qwen3")), tmp_path / "value", r=2)
    run = TinyRun(tmp_path / "ppo", "grpo", tmp_path / "policy", steps=1)
    (run.folder / "recipe.yaml").write_text((run.folder / "recipe.yaml").read_text().replace("grpo:", "ppo:"))
    run.algorithm, options = "ppo", [LORA, f"value.model_name={tmp_path / 'value'}"]
    assert run(*options) == 0 and run(*options, steps=2) == 0
    for part, ranks in {"policy": [3] * 2, "value": [2] * 4}.items():
        tensors = tensors_in(run.checkpoints / "step_2" / part / "weights")
        assert [len(value) for name, value in tensors.items() if name.endswith("lora_A")] == ranks


@nightly
@pytest.mark.parametrize("options", [[], [LORA]])
def test_a_checkpoint_of_a_run_on_text_takes_its_vision_tower_from_its_base(tmp_path, options):
    base = tiny_vision.save(tmp_path / "base", "qwen3_5")
    run = TinyRun(tmp_path / "run", "sft", base, steps=1)
    assert run(*options, "policy.tokenizer.chat_template=null") == 0
    starts = [run.checkpoints / "step_1", run.log / "model"]
    starts += [nemo_rl.export(starts[0], tmp_path / "adapter")] if options else []
    for is_vlm in (True, False):
        first, *others = (oracle.gathered(started(name, is_vlm=is_vlm), "export") for name in starts)
        assert any("visual" in name for name in first) == is_vlm
        for other in others:
            torch.testing.assert_close(first, other, atol=0, rtol=0)
