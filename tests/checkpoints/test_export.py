"""Exports load in plain transformers and PEFT, and give the numbers of the trainer that was saved."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from nemo_rl.checkpoints import export
from nemo_rl.cli.main import main
from nemo_rl.errors import UserError
from nemo_rl.models.writing import in_dtype
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.preference import BradleyTerryLoss
from nemo_rl.run import loop
from tests import tiny
from tests.checkpoints.runs import ROOT, TinyRun, tensors_in
from tests.training import oracle

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


def load(folder, algorithm):
    kind, options = AutoModelForCausalLM, {}
    if algorithm == "rm":
        kind, options = AutoModelForSequenceClassification, {"num_labels": 1}
    return kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True, **options)


@torch.no_grad()
def numbers(model, batch, algorithm):
    if algorithm != "rm":
        return oracle.logprobs(model, batch)
    return torch.cat([model(input_ids=row[None]).logits[0] for row in batch.rows("token_ids")])


@pytest.mark.parametrize(
    ("family", "algorithm", "lora"),
    [
        ("gemma3", "sft", False),
        ("qwen3_moe", "sft", False),
        ("llama", "rm", False),
        ("gemma3", "sft", True),
        ("qwen3_moe", "sft", True),
        ("qwen3", "rm", True),
    ],
)
def test_every_export_gives_the_trainers_numbers(new_run, tiny_model, monkeypatch, family, algorithm, lora):
    batch, expected = oracle.sample_batch(), []
    last = batch.lengths.cumsum(0) - 1
    batch.tokens["token_ids"][last] = 2  # transformers would skip a final padding id
    export_trainer = loop.export_trainer

    def measure_and_export(trainer, *rest):
        if algorithm == "rm":
            (scores,) = trainer.infer(batch, BradleyTerryLoss().head).values()
            expected.append(scores[last])
        else:
            expected.append(trainer.infer(batch, TokenLogprobs())["logprobs"])
        export_trainer(trainer, *rest)

    monkeypatch.setattr(loop, "export_trainer", measure_and_export)
    monkeypatch.setattr(export, "BUCKET_BYTES", 20_000)
    run = new_run(algorithm, family=family)
    overrides = ["checkpointing.save_consolidated=true", *[LORA] * lora]
    assert run(*overrides, steps=2) == 0 and run(*overrides, steps=4) == 0
    checkpoint, whole, adapter = run.checkpoints / "step_4", run.folder / "whole", run.folder / "adapter"
    assert main(["export", str(checkpoint), str(whole), *["--merge"] * lora]) == 0
    assert len(list(whole.glob("*.safetensors"))) > 3

    def check(model):
        torch.testing.assert_close(numbers(model.eval(), batch, algorithm), expected[-1], atol=1e-5, rtol=0)

    base = load(tiny_model(family), algorithm)[0]
    assert (numbers(base, batch, algorithm) - expected[-1]).abs().max() > 1e-2
    for folder in [whole, run.log / "model", *[checkpoint / "policy/consolidated"] * (not lora)]:
        model, report = load(folder, algorithm)
        assert not any(report.values())
        check(model)
        if family == "gemma3":
            assert model.lm_head.weight is model.get_input_embeddings().weight
    if lora:
        from peft import PeftModel

        assert main(["export", str(checkpoint), str(adapter)]) == 0
        for folder in (adapter, checkpoint / "policy/consolidated"):
            name = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
            check(PeftModel.from_pretrained(load(name, algorithm)[0], folder))


def test_an_export_has_the_tokenizer_the_recipes_template_and_the_generation_config(tmp_path, tiny_model):
    base = shutil.copytree(tiny_model("qwen3"), tmp_path / "base")
    GenerationConfig(eos_token_id=[2, 7], do_sample=True, top_k=11).save_pretrained(base)
    (tmp_path / "own.jinja").write_text(tiny.TEMPLATE.replace(":", "="))
    run = TinyRun(tmp_path / "run", "sft", base, steps=1)
    assert run(f"policy.tokenizer.chat_template={tmp_path}/own.jinja") == 0
    shutil.rmtree(base)  # a whole model's checkpoint needs nothing else
    assert main(["export", str(run.checkpoints / "step_1"), str(tmp_path / "out")]) == 0
    for folder in (tmp_path / "out", run.log / "model"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
        assert text == "<bos>u=hi<eos>" and tokenizer.encode(text) == tiny.tokenizer().encode(text)
        generation = tiny.plain(folder).generation_config
        assert (generation.eos_token_id, generation.top_k) == ([2, 7], 11)


def test_a_wrong_source_target_or_base_is_refused_and_leaves_nothing(tmp_path, tiny_model, capsys):
    base = shutil.copytree(tiny_model("qwen3"), tmp_path / "base")
    run = TinyRun(tmp_path / "run", "sft", base, steps=1)
    assert run(LORA) == 0
    checkpoint, out = run.checkpoints / "step_1", tmp_path / "out"

    def refusal(*arguments):
        assert main(["export", *map(str, arguments)]) == 2
        assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "run"]
        return capsys.readouterr().err

    assert "name one of step_1" in refusal(run.checkpoints, out)
    assert "not empty" in refusal(checkpoint, base)
    tiny.save(base, "qwen3", seed=1)
    assert "no longer has the weights" in refusal(checkpoint, out, "--merge")
    (file := next(checkpoint.glob("policy/weights/*.safetensors"))).write_bytes(b"")
    assert str(file) in refusal(checkpoint, out)


def test_an_adapter_merges_into_a_base_whose_file_has_the_tied_tensor_under_the_heads_name(tmp_path, tiny_model):
    base = shutil.copytree(tiny_model("qwen3"), tmp_path / "base")
    tensors = {name.replace("model.embed_tokens", "lm_head"): t for name, t in tiny.plain(base).state_dict().items()}
    save_file({name: t.clone() for name, t in tensors.items()}, base / "model.safetensors", {"format": "pt"})
    run = TinyRun(tmp_path / "run", "sft", base, steps=1)
    assert run(LORA) == 0
    assert main(["export", str(run.checkpoints / "step_1"), str(tmp_path / "out"), "--merge"]) == 0
    ours, expected = (tiny.plain(folder).state_dict() for folder in (tmp_path / "out", run.log / "model"))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [False, True])
def test_an_export_in_half_precision_is_the_one_in_float32_rounded_once(new_run, capsys, lora):
    run, merge = new_run("sft", family="qwen3"), ["--merge"] * lora
    keys = ["checkpointing.export_precision=bfloat16", "checkpointing.save_consolidated=true", *[LORA] * lora]
    assert run(*keys, steps=1) == 0

    def exported(name, *options):
        assert main(["export", str(run.checkpoints / "step_1"), str(run.folder / name), *options]) == 0
        return run.folder / name

    full = tensors_in(exported("full", *merge))
    half = exported("half", "--precision", "float16", *merge)
    assert {tensor.dtype for tensor in full.values()} == {torch.float32}
    for folder, dtype in {run.log / "model": torch.bfloat16, half: torch.float16}.items():
        torch.testing.assert_close(tensors_in(folder), {k: v.to(dtype) for k, v in full.items()}, atol=0, rtol=0)
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype
    assert {t.dtype for t in tensors_in(run.checkpoints / "step_1/policy/consolidated").values()} == {torch.bfloat16}
    assert main(["export", str(run.checkpoints / "step_1"), str(run.folder / "no"), "--precision", "nf4"]) == 2
    assert "use one of float32, bfloat16, float16" in capsys.readouterr().err


def test_a_value_that_float16_cannot_hold_is_refused():
    with pytest.raises(UserError, match="big has values that are too large for float16"):
        in_dtype({"mask": torch.tensor(-torch.inf), "big": torch.tensor(7e4)}, torch.float16)


@pytest.mark.parametrize("stored_as", ["bfloat16", "nf4"])
def test_the_final_model_is_the_adapter_alone_or_merged_into_the_original_base(new_run, tiny_model, capsys, stored_as):
    from peft import PeftModel

    run, alone = new_run("sft", family="qwen3"), "checkpointing.export_adapter_only=true"
    assert run(alone, steps=2) == 2 and "needs an adapter" in capsys.readouterr().err
    keys = [LORA, f"policy.dtensor_cfg.lora_cfg.base_precision={stored_as}"]
    assert run(*keys, alone, steps=2) == 0
    assert [file.name for file in (run.log / "model").glob("*.safetensors")] == ["adapter_model.safetensors"]
    base = tiny.plain(tiny_model("qwen3")).state_dict()
    expected = PeftModel.from_pretrained(load(tiny_model("qwen3"), "sft")[0], run.log / "model").merge_and_unload()
    assert run(*keys, steps=2) == 0  # a finished run writes its model again
    ours, name = tiny.plain(run.log / "model").state_dict(), "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(ours, expected.state_dict(), atol=1e-7, rtol=0)
    assert (ours[name] - base[name]).abs().max() > 1e-5


def test_the_converter_takes_nemo_rls_options(run, monkeypatch):
    assert run(steps=1) == 0
    monkeypatch.chdir(run.checkpoints)
    options = ["--config=step_1/config.yaml", "a.b=1", "--dcp-ckpt-path=step_1/policy/weights", "--hf-ckpt-path", "hf"]
    monkeypatch.setattr(sys, "argv", ["convert_dcp_to_hf.py", *options])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "examples/converters/convert_dcp_to_hf.py"), run_name="__main__")
    ours, expected = (tiny.plain(folder).state_dict() for folder in (Path("hf"), run.log / "model"))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
