"""An export has every tensor of its base, built or not, under the base's keys."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import nemo_rl
from nemo_rl.checkpoints.export import source_buckets
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.models.source import locate
from nemo_rl.models.writing import write_model
from nemo_rl.training.trainer import build_trainer
from tests import tiny, tiny_vision
from tests.checkpoints.runs import TinyRun, tensors_in
from tests.models.test_stored_weights import rewrite
from tests.training import oracle

MTP = {"mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16()}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_text_only_training_keeps_the_tower_and_the_mtp_layers(tiny_vlm, tmp_path, lora):
    base = Path(rewrite(tiny_vlm("qwen3_5"), tmp_path / "base", MTP))
    run = TinyRun(tmp_path / "run", "sft", base, steps=2)
    assert run(f"policy.dtensor_cfg.lora_cfg.enabled={lora}", "policy.tokenizer.chat_template=null") == 0
    before, batch = tensors_in(base), oracle.sample_batch()
    expected = oracle.logprobs(tiny.plain(run.log / "model"), batch)
    assert (oracle.logprobs(tiny.plain(base), batch) - expected).abs().max() > 1e-3
    for folder in (run.log / "model", nemo_rl.export(run.checkpoints / "step_2", tmp_path / "out", merge=lora)):
        after = tensors_in(folder)
        assert after.keys() == before.keys()
        assert all(torch.equal(after[key], before[key]) for key in before if "visual" in key or key in MTP)
        config = json.loads((folder / "config.json").read_text())
        assert (config["model_type"], config["architectures"]) == ("qwen3_5", ["Qwen3_5ForConditionalGeneration"])
        for name in ("preprocessor_config.json", "processor_config.json"):
            assert (folder / name).read_text() == (base / name).read_text()
        torch.testing.assert_close(oracle.logprobs(tiny_vision.plain(folder), batch), expected, atol=1e-5, rtol=0)
    for kind in (AutoModelForCausalLM, AutoModelForImageTextToText) * lora:
        adapter = nemo_rl.export(run.checkpoints / "step_2", tmp_path / kind.__name__)
        model = PeftModel.from_pretrained(kind.from_pretrained(base), adapter)
        torch.testing.assert_close(oracle.logprobs(model, batch), expected, atol=1e-5, rtol=0)


def renamed(base, rename):
    stored = tensors_in(base)
    return dict.fromkeys(stored) | {rename(key): value for key, value in stored.items()}


@pytest.mark.parametrize("form", ["no prefix", "tied twice", "fused experts", "a further layer"])
def test_an_export_keeps_the_keys_and_form_of_its_base(tiny_model, tmp_path, form):
    base = tiny_model({"no prefix": "gpt2", "tied twice": "qwen3"}.get(form, "qwen3_moe"))
    stored = tensors_in(base)
    changes = {
        "no prefix": lambda: renamed(base, lambda key: key.removeprefix("transformer.")),
        "tied twice": lambda: {"lm_head.weight": stored["model.embed_tokens.weight"]},
        "fused experts": lambda: dict.fromkeys(stored) | tiny.plain(base).state_dict(),
        "a further layer": lambda: {k.replace("layers.1", "layers.2"): t for k, t in stored.items()},  # as GLM's MTP
    }[form]()
    policy = oracle.policy_config(base := rewrite(base, tmp_path / "in", changes), optimizer={"kwargs": {"lr": 1e-2}})
    oracle.assert_exports(build_trainer(policy, LocalGroup("cpu")), base, tmp_path / "out")
    before, after = tensors_in(base), tensors_in(tmp_path / "out")
    assert [key for key in before if "proj.weight" in key and torch.equal(before[key], after[key])] == [
        key for key in before if "proj.weight" in key and "layers.2" in key
    ]


def test_layers_that_an_override_cuts_and_a_replaced_head_stay_out(tiny_model, tmp_path):
    base = rewrite(tiny_model(), tmp_path / "in", MTP)
    policy = oracle.policy_config(base, hf_config_overrides={"num_hidden_layers": 1})
    build_trainer(policy, LocalGroup("cpu"), scalar_head=True).export(tmp_path / "out")
    kept = {key for key in tensors_in(base) if "layers.1" not in key and key != "lm_head.weight"}
    assert tensors_in(tmp_path / "out").keys() == kept | {"score.weight"}


def test_without_its_base_the_trained_model_is_still_written_and_says_what_it_is(tiny_vlm, tmp_path, caplog):
    base = shutil.copytree(tiny_vlm("qwen3_5"), tmp_path / "base")
    trainer = build_trainer(oracle.policy_config(str(base)), LocalGroup("cpu"))
    shutil.rmtree(base)
    trainer.export(tmp_path / "out")
    assert "such as a vision tower or MTP layers, that is left out" in caplog.text
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "qwen3_5_text"
    torch.testing.assert_close(*(tiny.plain(folder).state_dict() for folder in (tmp_path / "out", tiny_vlm("qwen3_5"))))


@pytest.mark.parametrize("umask", [0o002, 0o027], ids=oct)
def test_all_that_a_run_and_its_exports_write_follows_the_umask(new_run, umask):
    before = os.umask(umask)
    try:
        run = new_run(steps=1)
        assert run("policy.dtensor_cfg.lora_cfg.enabled=true", "checkpointing.save_consolidated=true") == 0
        nemo_rl.export(run.checkpoints / "step_1", run.folder / "merged", merge=True)
        nemo_rl.report(run.log, output=run.folder / "report.html")
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in run.folder.rglob("*")}
    assert sum(path.suffix == ".safetensors" for path in modes) == 5
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}


@pytest.mark.parametrize(("width", "transposed"), [(24, True), (24, False), (tiny.COMMON["hidden_size"], False)])
def test_experts_are_written_as_their_base_stores_them(tmp_path, width, transposed):
    """Qwen3-VL's published files have them as [experts, inputs, outputs]."""
    text = tiny.COMMON | dict(num_experts=2, num_experts_per_tok=1, moe_intermediate_size=width)
    vision = tiny_vision.FAMILIES["qwen3_vl"]["vision"]
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "saved")
    experts = {name: tensor.mT.contiguous() for name, tensor in model.state_dict().items() if ".experts." in name}
    base = Path(rewrite(tmp_path / "saved", tmp_path / "base", experts if transposed else {}))
    write_model(tmp_path / "out", model, config, source_buckets(locate(str(base)), model), lambda: base)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(base), atol=0, rtol=0)
