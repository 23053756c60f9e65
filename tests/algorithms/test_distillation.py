"""Both distillations from the command line, on tiny models."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from nemo_rl.config.loading import SCHEMAS, command_of, load_recipe
from nemo_rl.config.schema.distillation import CrossTokenizerLossConfig
from nemo_rl.data.chat.projection import Projection
from tests import teaching, tiny, tiny_vision

CROSS = "xtoken_off_policy_distillation"
SHARP = {"seed": 1, "initializer_range": 0.3}
CHECKPOINTS = ["+checkpointing={enabled:true,checkpoint_dir:saved,save_period:1}"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return {
        "same": tiny.save(folder("same"), "llama", **SHARP),
        "student": teaching.save(folder("student"), "gpt2", teaching.byte_level(teaching.ENGLISH, 290)),
        "bytes": teaching.save(folder("bytes"), "llama", teaching.byte_level(teaching.MIXED, 340), **SHARP),
        "pieces": teaching.save(folder("pieces"), "llama", teaching.sentence_piece(), **SHARP),
    }


def recipe_of(student, rows, steps):
    for name, own in (("train", rows[:16]), ("held", rows[16:])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    loop = {"num_prompts_per_step": 4, "max_num_steps": steps, "max_num_epochs": -1, "val_period": 0}
    return {
        "distillation": loop | {"val_at_start": True, "val_at_end": True},
        "policy": {"model_name": student, "max_total_sequence_length": 128, "optimizer": {"kwargs": {"lr": 1e-2}}},
        "data": {"train": {"data_path": "train.jsonl"}, "validation": {"data_path": "held.jsonl"}},
        "cluster": {"device": "cpu"},
    }


def on_policy(student, teacher, steps=2):
    recipe = recipe_of(student, [{"prompt": f"q{index}"} for index in range(24)], steps)
    recipe["policy"]["generation"] = {"max_new_tokens": 6, "temperature": 0.8}
    return recipe | {"teacher": {"model_name": teacher}}


def cross(models, steps=2):
    teachers = [{"model_name": models["bytes"]}, {"model_name": models["pieces"], "weight": 0.5}]
    return recipe_of(models["student"], teaching.replies(22), steps) | {"teachers": teachers}


def test_on_policy_distillation_learns_from_prompts_alone_and_logs_the_true_kl(command, tiny_model, models):
    result = command("distillation", on_policy(tiny_model(), models["same"], steps=12))
    metrics = result.lines("metrics")
    assert metrics[-1]["validation/loss"] < 0.9 * metrics[0]["validation/loss"]
    assert metrics[1]["train/token_mult_prob_error"] < 1.0001 and "not scored" not in result.out
    for name, line, key, folder in (
        ("train_data_step1", 1, "train/loss", tiny_model()),
        ("val_data_step12", -1, "validation/loss", result.folder / "model"),
    ):
        rows = [[torch.tensor(row[own]) for row in result.lines(name)] for own in ("token_ids", "token_loss_mask")]
        masks, pair = [mask.bool() for mask in rows[1]], (tiny.plain(folder), tiny.plain(models["same"]))
        expected = teaching.dense_kl(*pair, rows[0], masks, 64, "mixed", temperature=0.8)
        assert metrics[line][key] == pytest.approx(expected.item(), rel=1e-4)


def test_a_student_that_is_its_teacher_has_no_loss_and_answers_are_scored(command, tiny_model):
    overrides = ["data={train:{dataset_name:arithmetic,split_validation_size:4}}", "~data.validation"]
    overrides += ["~data.train.data_path", "+policy.generation.top_k=5", "+distillation.num_generations_per_prompt=2"]
    first, second = command("distillation", on_policy(tiny_model(), tiny_model(), steps=1), *overrides).lines("metrics")
    assert abs(second["train/loss"]) < 1e-6 and "validation/accuracy" in first and "train/reward" in second


@pytest.mark.nightly
def test_the_teacher_sees_the_students_images(command, tiny_vlm):
    for seed in range(24):
        Path(f"{seed}.png").write_bytes(tiny_vision.picture(seed))
    recipe = recipe_of(tiny_vlm("gemma3"), [{"input": "<image>?", "images": [f"{at}.png"]} for at in range(24)], 1)
    recipe["policy"] |= {"is_vlm": True, "generation": {"max_new_tokens": 4}}
    recipe["teacher"] = {"model_name": tiny_vlm("gemma3")}
    step = command("distillation", recipe).lines("metrics")[1]
    assert abs(step["train/loss"]) < 1e-6 and step["train/token_mult_prob_error"] < 1.0001
    assert "teacher.is_vlm=true" in command("distillation", recipe, "+teacher.is_vlm=false").err


@pytest.mark.nightly
@pytest.mark.parametrize("change", ["precision=bfloat16", "dtensor_cfg.lora_cfg.enabled=true"])
def test_the_first_loss_is_the_same_in_bfloat16_and_with_lora(command, models, change):
    plain, changed = (command(CROSS, cross(models, 1), *own).lines("metrics") for own in ([], [f"+policy.{change}"]))
    assert changed[1]["train/loss"] == pytest.approx(plain[1]["train/loss"], rel=0.02)
    assert changed[1]["validation/loss"] < changed[0]["validation/loss"]


def test_cross_tokenizer_distillation_learns_with_no_other_term(command, models):
    result = command(CROSS, cross(models, steps=8), "+loss_fn={ce_loss_scale:0,normalize_teacher_by_vocab:true}")
    before, after = (result.lines("metrics")[at] for at in (0, -1))
    assert after["validation/loss"] == after["validation/kl_loss"] < 0.8 * before["validation/loss"]

    student, *others = (AutoTokenizer.from_pretrained(models[name]) for name in ("student", "bytes", "pieces"))
    weights = math.log(len(others[0])) / math.log(len(others[1])), 0.5
    projections = [Projection.build(student, other) for other in others]
    teachers = list(zip((models["bytes"], models["pieces"]), weights, projections, strict=True))
    model, rows = tiny.plain(result.folder / "model"), teaching.replies(22)[16:]
    kl, nll = teaching.dense_cross_tokenizer(models["student"], model, teachers, rows, CrossTokenizerLossConfig())
    assert (after["validation/loss"], after["validation/ce_loss"]) == pytest.approx((kl.item(), nll.item()), rel=1e-4)


def test_dynamic_scaling_gives_the_kl_the_size_of_the_likelihood_term(command, models):
    step = command(CROSS, cross(models, steps=1), "+loss_fn.dynamic_loss_scaling=true").lines("metrics")[1]
    assert step["train/loss"] == pytest.approx(2 * step["train/ce_loss"], rel=1e-5)
    assert step["train/kl_loss"] != pytest.approx(step["train/ce_loss"], rel=0.1)


@pytest.mark.parametrize("name", ["distillation", pytest.param(CROSS, marks=pytest.mark.nightly)])
def test_a_resumed_run_ends_with_the_same_weights_and_a_new_teacher_is_announced(command, tiny_model, models, name):
    recipe = cross(models) if name == CROSS else on_policy(tiny_model(), models["same"])
    key, teacher = ("teachers.0", recipe["teachers"][0]) if name == CROSS else ("teacher", recipe["teacher"])
    teacher["model_name"] = str(shutil.copytree(teacher["model_name"], "teacher"))
    del recipe["data"]["validation"]
    whole = tiny.plain(command(name, recipe).folder / "model").state_dict()
    command(name, recipe, *CHECKPOINTS, "distillation.max_num_steps=1")
    resumed = command(name, recipe, *CHECKPOINTS)
    assert "Resuming" in resumed.out and "other weights" not in resumed.out
    torch.testing.assert_close(tiny.plain(resumed.folder / "model").state_dict(), whole, rtol=0, atol=0)

    model = tiny.plain("teacher")
    model.model.embed_tokens.weight.data.neg_()
    model.save_pretrained("teacher")
    assert f"{key}.model_name has other weights" in command(name, recipe, *CHECKPOINTS).out


def test_a_teacher_with_another_vocabulary_is_pointed_to_the_other_command(command, tiny_model, models):
    result = command("distillation", on_policy(tiny_model(), models["bytes"]))
    assert result.status == 2 and "another vocabulary" in result.err and CROSS in result.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teachers.1.model_name=./absent"], "teachers.1.model_name=./absent"),
        (["teachers.1.model_name=./runs/policy.v2"], "teachers.1.model_name=./runs/policy.v2"),
        (["+teachers.0.dtensor_cfg.tensor_parallel_size=3"], "teachers.0.dtensor_cfg.tensor_parallel_size=3"),
        (["+teachers.0.projection_matrix_path=absent.pt"], "teachers.0.projection_matrix_path=absent.pt"),
        (["+teachers.1.max_total_sequence_length=4"], "raise teachers.1.max_total_sequence_length=4"),
        (["+teachers.0.megatron_cfg.enabled=true"], "needs the same back end"),
        (["+loss_fn={kl_loss_weight:0,ce_loss_scale:0}"], "nothing would be learnt"),
        (["+teachers.1.is_vlm=true"], "text only; override with teachers.1.is_vlm=false"),
        (["+loss_fn.gold_loss=true"], "loss_fn.gold_loss=false"),
        (["+teacher.model_name=a"], "~teacher"),
        (["teachers=[]"], "teachers"),
    ],
)
def test_check_names_the_teachers_key(command, models, overrides, message):
    result = command("check", cross(models), *overrides)
    assert result.status == 2 and message in result.err


def test_check_counts_each_teachers_weights_and_takes_what_nemo_rls_base_leaves(command, models):
    inherited = ["+teacher=null", "+loss_fn.kl_type=mixed", "+distillation.topk_logits_k=64", "+env.math.num_workers=8"]
    result = command("check", cross(models), *inherited, "+teachers.0.dtensor_cfg._v2=true")
    assert result.status == 0 and "the weights of `teachers.1`" in result.out and "loss_fn.kl_type" in result.out


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[2] / "examples/configs").rglob("*distillation*.yaml")), ids=lambda f: f.stem
)
def test_a_bundled_recipe_is_for_the_command_that_its_name_says(file):
    assert (name := command_of(file)) == (CROSS if "xtoken" in file.stem else "distillation")
    assert load_recipe(file, [], SCHEMAS[name]).recipe.teacher_models
