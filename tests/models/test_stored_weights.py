"""Quantised files are read as the weights that they stand for, and what cannot be read so is refused by `check`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import nemo_rl
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.placement import ResourcePool
from nemo_rl.generation import registry
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.models import files
from nemo_rl.models.loading import load_config
from nemo_rl.models.tensor_files import save_in_fp32
from nemo_rl.models.writing import write_model
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import ROOT, TinyRun, tensors_in
from tests.generation.harness import BucketWeights
from tests.rollouts.test_reward_model import save_judge
from tests.training import oracle

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
GPTQ = {"quant_method": "gptq", "bits": 4}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
Q = "model.layers.0.self_attn.q_proj"


def rewrite(base, folder, tensors=None, **config):
    """Copy a model, with more tensors and config values. A tensor that is given as None is removed."""
    shutil.copytree(base, folder)
    stored = load_file(Path(base, "model.safetensors")) | (tensors or {})
    save_file({key: t.clone() for key, t in stored.items() if t is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def in_fp8(base, block, suffix="weight_scale_inv"):
    """Quantise each projection one block at a time. Returns the stored tensors, and the weights that they mean."""
    stored, meant = {}, {}
    for key, weight in load_file(Path(base, "model.safetensors")).items():
        if key.endswith("proj.weight"):
            tiles = [row.split(block[1], 1) for row in weight.split(block[0])]
            scales = [[tile.abs().max() / 448 for tile in row] for row in tiles]
            spread = [torch.cat(list(map(torch.full_like, *row)), 1) for row in zip(tiles, scales, strict=True)]
            stored[key] = (weight / torch.cat(spread)).to(torch.float8_e4m3fn)
            stored[key.removesuffix("weight") + suffix] = torch.tensor(scales)
            meant[key] = stored[key].float() * torch.cat(spread)
    return stored, meant


@pytest.mark.parametrize(
    ("settings", "block", "suffix"),
    [
        (FP8, (16, 16), "weight_scale_inv"),
        (FP8 | {"weight_block_size": [20, 20]}, (20, 20), "weight_scale_inv"),  # 32 is 20 + 12, not 16 + 16
        (FP8, (16, 16), "scale"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, (99, 99), "weight_scale"),
        ({"quant_method": "fbgemm_fp8"}, (1, 99), "weight_scale"),
        (COMPRESSED, (1, 99), "weight_scale"),
        (COMPRESSED | {"config_groups": {"g": {"weights": {"block_structure": [20, 12]}}}}, (20, 12), "weight_scale"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (99, 99), "weight_scale"),
    ],
)
def test_fp8_weights_are_multiplied_by_their_scales(tiny_model, tmp_path, settings, block, suffix):
    stored, meant = in_fp8(tiny_model(), block, suffix)
    stored = {key: t.reshape(()) if t.numel() == 1 else t for key, t in stored.items()}
    rewrite(tiny_model(), tmp_path / "m", stored | {f"{Q}.input_scale": torch.ones(())}, quantization_config=settings)
    read = {key: tensor.read() for key, tensor in files.open_weights(tmp_path / "m").items()}
    torch.testing.assert_close(read, tensors_in(tiny_model()) | meant, atol=0, rtol=0)


def in_mxfp4(base):
    stored, draw = {}, torch.Generator().manual_seed(0)
    for key, weight in load_file(Path(base, "model.safetensors")).items():
        if key.endswith("_proj"):
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            stored[key] = None
            stored[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=draw)
            stored[f"{key}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8, generator=draw)
    return stored


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_quantised_model_computes_what_transformers_does_and_is_exported_plain(tiny_model, tmp_path, family):
    if family == "gpt_oss":
        base = tiny_model(family, num_local_experts=4, intermediate_size=64)
        stored, settings = in_mxfp4(base), {"quant_method": "mxfp4", "dequantize": True}
    else:
        base = tiny_model(family)
        stored, settings = in_fp8(base, (16, 16))[0], FP8 | {"dequantize": True}
    folder, batch = rewrite(base, tmp_path / "in", stored, quantization_config=settings), oracle.sample_batch()
    expected = oracle.logprobs(tiny.plain(folder).float(), batch)
    trainer = build_trainer(oracle.policy_config(folder), LocalGroup("cpu"))
    for model in (trainer, trainer.reference()):
        torch.testing.assert_close(model.infer(batch, TokenLogprobs())["logprobs"], expected, atol=1e-5, rtol=0)
    trainer.export(tmp_path / "out")
    assert "quant" not in (tmp_path / "out/config.json").read_text()
    assert tensors_in(tmp_path / "out").keys() == tensors_in(base).keys()
    torch.testing.assert_close(oracle.logprobs(tiny.plain(tmp_path / "out"), batch), expected, atol=1e-5, rtol=0)


@pytest.fixture
def fp8(tiny_model, tmp_path):
    """An FP8 model, and a plain one with the weights that it means."""
    stored, meant = in_fp8(base := tiny_model(), (16, 16))
    return rewrite(base, tmp_path / "fp8", stored, quantization_config=FP8), rewrite(base, tmp_path / "plain", meant)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_run_on_fp8_weights_equals_one_on_the_plain_weights(fp8, tmp_path, lora, capsys):
    runs = [TinyRun(tmp_path / f"run{at}", "dpo", folder, steps=2) for at, folder in enumerate(fp8)]
    for run in runs:
        assert run(f"policy.dtensor_cfg.lora_cfg.enabled={lora}") == 0
        nemo_rl.export(run.checkpoints / "step_2", run.folder / "out", merge=lora)
    assert capsys.readouterr().out.count("is quantised (fp8)") == 1
    assert runs[0].metrics() == runs[1].metrics()
    torch.testing.assert_close(*(tensors_in(run.folder / "out") for run in runs), atol=0, rtol=0)
    assert not any("quantization" in file.read_text() for file in runs[0].folder.rglob("config.json"))


@pytest.mark.slow
def test_a_hosted_engine_is_shown_a_plain_model(fp8, monkeypatch):
    from nemo_rl.generation.hosted import worker

    seen, start = [], worker.start_engine

    def look_and_start(hosting, launch, variables):
        seen.append(json.loads(Path(launch.folder, "config.json").read_text()))
        return start(hosting, launch, variables)

    monkeypatch.setattr(worker, "start_engine", look_and_start)
    backend = {"backend": f"{ROOT}/examples/backends/plain_engine.py:PlainEngine"}
    engine = registry.build_generator(
        oracle.policy_config(fp8[0], generation=backend), LocalGroup("cpu"), tiny.tokenizer()
    )
    engine.load_weights(BucketWeights(tiny.plain(fp8[1])))
    engine.close()
    assert seen[0]["model_type"] == "llama" and "quantization_config" not in seen[0]


def test_an_engine_may_not_read_quantised_files_itself(fp8):
    def problems(folder, **cfg):
        policy = oracle.policy_config(folder, generation={"backend": "vllm", "vllm_cfg": cfg})
        return " ".join(registry.problems(EngineContext(policy, load_config(policy), "cuda", ResourcePool(1, 1))))

    assert "is quantised" in problems(fp8[0], load_format="auto")
    assert problems(fp8[0]) == problems(fp8[1], load_format="auto") == ""


@pytest.fixture
def check(tmp_path, tiny_model):
    """`check(folder, role)` runs `nemo-rl check` on a recipe in which only that model is the folder's."""
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"input": "1+1?", "output": "2"}) + "\n")

    def run(folder, role="policy"):
        model, policy = {"model_name": str(folder)}, {"model_name": tiny_model(), "max_total_sequence_length": 64}
        loop = {"num_prompts_per_step": 1, "num_generations_per_prompt": 2}
        common = {"policy": policy, "data": {"train": {"data_path": str(rows)}}}
        judged = {"data": {"train": {"data_path": str(rows), "env_name": "judge"}}, "env": {"judge": model}}
        recipe = {
            "policy": common | {"grpo": loop, "policy": policy | model},
            "teacher": common | {"distillation": loop, "teacher": model},
            "value": common | {"ppo": loop, "value": model},
            "env.judge": common | judged | {"grpo": loop},
            "generation": {"eval": {}, "generation": model, "data": {"data_path": str(rows)}},
        }[role]
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        nemo_rl.check(tmp_path / "recipe.yaml")

    return run


@pytest.mark.parametrize("role", ["policy", "teacher", "value", "env.judge", "generation"])
def test_check_reads_the_files_of_every_model(check, tiny_model, tmp_path, role):
    base = save_judge(tmp_path / "judge", tiny_model()) if role == "env.judge" else tiny_model()
    check(rewrite(base, tmp_path / "fp8", in_fp8(base, (16, 16))[0], quantization_config=FP8), role)
    with pytest.raises(nemo_rl.UserError, match=rf"{role}\.model_name=\S+ is quantised \(gptq\)"):
        check(rewrite(base, tmp_path / "gptq", quantization_config=GPTQ), role)
    with pytest.raises(nemo_rl.UserError, match="no quantization_config that says how"):
        check(rewrite(base, tmp_path / "undeclared", in_fp8(base, (16, 16))[0]), role)
    Path(rewrite(base, tmp_path / "bin"), "model.safetensors").rename(tmp_path / "bin/pytorch_model.bin")
    with pytest.raises(nemo_rl.UserError, match=r"pytorch_model\.bin (is damaged|cannot be read)"):
        check(tmp_path / "bin", role)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({}, {"text_config": {"quantization_config": GPTQ}}, r"quantised \(gptq\)"),
        ({}, {"quantization": {"bits": 4, "group_size": 64}}, r"quantised \(an unnamed format\)"),
        ({}, {"quantization_config": COMPRESSED | {"format": "pack-quantized"}}, "pack-quantized"),
        ({}, {"quantization_config": COMPRESSED | {"transform_config": {"config_groups": {}}}}, "rotated"),
        ({f"{Q}.weight": torch.ones(32, 32, dtype=torch.int8)}, {}, r"q_proj.weight \(I8\) belongs to a quantised"),
        ({f"{Q}.weight_scale": torch.ones(1)}, {}, "q_proj.weight_scale .* belongs to a quantised"),
        ({f"{Q}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)}, {"quantization_config": FP8}, "not the form"),
        (
            {f"{Q}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn), f"{Q}.weight_scale_inv": torch.ones(3, 3)},
            {"quantization_config": FP8},
            "do not divide into blocks",
        ),
        ({f"{Q}.weight": None}, {}, f"lack {Q}.weight"),
        ({f"{Q}.weight": torch.ones(3, 32)}, {}, r"has the shape \[3, 32\]"),
    ],
)
def test_files_that_cannot_be_read_rightly_are_refused(check, tiny_model, tmp_path, tensors, config, cause):
    with pytest.raises(nemo_rl.UserError, match=cause):
        check(rewrite(tiny_model(), tmp_path / "m", tensors, **config))


def test_a_format_that_is_declared_in_a_file_of_its_own_is_refused(check, tiny_model, tmp_path):
    folder = Path(rewrite(tiny_model(), tmp_path / "m"))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(nemo_rl.UserError, match=r"quantised \(modelopt NVFP4\)"):
        check(folder)


def test_a_tensor_that_the_model_does_not_use_is_named(check, tiny_model, tmp_path, caplog):
    check(rewrite(tiny_model(), tmp_path / "old", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}))
    check(tiny_model(), "value")  # which has no use for the language head
    assert "does not use" not in caplog.text
    check(rewrite(tiny_model(), tmp_path / "biased", {f"{Q}.bias": torch.ones(32)}))
    assert f"1 tensor(s) that a `LlamaForCausalLM` of its config does not use, such as {Q}.bias" in caplog.text


def test_a_tensor_that_is_stored_fused_is_read_and_written_in_parts(tiny_model, tmp_path):
    """HRM stores q, k, v and their gate as one tensor, and each of them comes in a bucket of its own here."""
    folder = tiny_model("hrm_text", num_key_value_heads=4, H_cycles=1, L_cycles=1)
    model, stored = AutoModelForCausalLM.from_pretrained(folder), files.open_weights(Path(folder))
    name = next(name for name in model.state_dict() if name.endswith("v_proj.weight"))
    assert name not in stored
    torch.testing.assert_close(dict(files.read_weights(stored, model, [name])), {name: model.state_dict()[name]})
    buckets = ({name: tensor.detach()} for name, tensor in files.stored_tensors(model).items())
    write_model(tmp_path, model, model.config, buckets, lambda: Path(folder))
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(folder), atol=0, rtol=0)


def test_safetensors_reads_a_file_that_was_widened_in_pieces(tmp_path):
    large = torch.randn(1030, 1030, generator=torch.Generator().manual_seed(0)).bfloat16()
    others = {"flags": torch.tensor([True, False, True]), "ids": torch.arange(3), "empty": torch.ones(0, 2)}
    floats = {"large": large, "turned": large.T, "column": large[:, 0], "scalar": torch.tensor(0.5).half()}
    size = save_in_fp32(others | floats, tmp_path / "file")
    torch.testing.assert_close(
        read := load_file(tmp_path / "file"), others | {k: v.float() for k, v in floats.items()}, atol=0, rtol=0
    )
    assert size == sum(tensor.nbytes for tensor in read.values())
