"""`nemo-rl check --gpu`, on a folder that has only the config of an 8B model."""

import json
import re

import pytest
import torch
import yaml

import nemo_rl
from nemo_rl.checks.gpus import GIB, find_gpu
from nemo_rl.cli.main import main

LORA = "policy.dtensor_cfg.lora_cfg"
SHAPE = dict(
    model_type="qwen3",
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
    max_position_embeddings=40960,
    tie_word_embeddings=False,
    dtype="bfloat16",
)
PARAMETERS = 8.19e9


@pytest.fixture
def check(tmp_path, capsys):
    """Returns the exit status and all the output. `algorithm` may also be a bundled recipe's name."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    (tmp_path / "rows.jsonl").write_text('{"input": "Q", "output": "1"}\n' * 64)

    def run(algorithm, gpu, *overrides):
        config, model = algorithm, f"{'generation' if algorithm == 'eval' else 'policy'}.model_name={tmp_path}"
        if "-" not in algorithm:
            data = {"data_path": str(tmp_path / "rows.jsonl")}
            config = tmp_path / "recipe.yaml"
            config.write_text(yaml.safe_dump({algorithm: {}, "data": data if algorithm == "eval" else {"train": data}}))
        status = main(["check", "--config", str(config), "--gpu", gpu, model, *overrides])
        return status, "".join(capsys.readouterr())

    return run


def needed(output):
    return float(re.search(r"needs ([\d.]+) GiB of its", " ".join(output.split()))[1])


def advised(output):
    return re.search(r"With these overrides.*\n(.*)", output)[1].split()


@pytest.mark.parametrize(
    ("text", "gib", "has_bf16"),
    [
        ("h100", 79, True),
        ("NVIDIA H100 80GB HBM3", 79, True),
        ("NVIDIA A100-SXM4-40GB", 39.4, True),
        ("rtx4090", 23.5, True),
        ("3090 ti", 23.5, True),
        ("A10G", 22, True),
        ("Tesla T4", 14.6, False),
        ("24GB", 24, True),
        ("11.5 GiB", 11.5, True),
    ],
)
def test_a_gpu_is_known_by_its_name_or_size(text, gib, has_bf16):
    assert (find_gpu(text).memory / GIB, find_gpu(text).has_bf16) == (pytest.approx(gib), has_bf16)


@pytest.mark.parametrize("text", ["H1000", "", "0GB", "24", "2xH100"])
def test_an_unknown_gpu_gets_the_list(text):
    with pytest.raises(nemo_rl.UserError, match=r"such as 24GB, or one of .*H100.*RTX 4090"):
        nemo_rl.check("quickstart", gpu=text)


@pytest.mark.parametrize(
    ("algorithm", "gpu", "given", "expected", "needless"),
    [
        ("sft", "180GB", ["policy.train_micro_batch_size=32"], "policy.train_micro_batch_size=1", "lora|offload"),
        ("sft", "24GB", [], f"{LORA}.enabled=true", "nf4|offload|8bit|length"),
        pytest.param("grpo", "12GB", [], f"{LORA}.base_precision=nf4", "offload|length", marks=pytest.mark.nightly),
        ("grpo", "12GB", ["policy.generation.backend=vllm"], "policy.generation.backend=builtin", "offload|length"),
        ("eval", "24GB", ["generation.builtin_cfg.kv_cache_gb=9"], "generation.builtin_cfg.kv_cache_gb=0.6", "length"),
        ("eval", "24GB", ["generation.backend=vllm"], "generation.vllm_cfg.gpu_memory_utilization=0.9", "builtin"),
    ],
)
def test_the_cheapest_overrides_pass_the_same_check(check, algorithm, gpu, given, expected, needless):
    status, output = check(algorithm, gpu, *given)
    assert status == 2 and needed(output) > int(gpu[:-2])
    overrides = advised(output)
    assert expected in overrides and not re.search(needless, " ".join(overrides))
    status, output = check(algorithm, gpu, *given, *overrides)
    assert status == 0 and "The recipe fits" in output and needed(output) <= int(gpu[:-2])


@pytest.mark.nightly
def test_the_overrides_count_the_rank_of_an_adapter_that_is_trained_further(check, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 4096, "lora_alpha": 1, "base_model_name_or_path": str(tmp_path)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    matrix = torch.zeros(1, dtype=torch.bfloat16).expand(4096, 4096)  # a `.bin` stores it as one number
    keys = [f"model.layers.{layer}.self_attn.q_proj.lora_{side}.weight" for layer in range(36) for side in "AB"]
    torch.save(dict.fromkeys(keys, matrix), adapter / "adapter_model.bin")
    given = [f"policy.model_name={adapter}", f"{LORA}.enabled=true"]
    output = check("sft", "32GB", *given)[1]
    promised = float(re.search(r"With these overrides it needs ([\d.]+) GiB", output)[1])
    output = check("sft", "32GB", *given, *advised(output))[1]
    assert "The recipe fits" in output and needed(output) == promised


def test_a_gpu_without_bf16_holds_the_weights_in_fp32_and_nothing_may_fit(check):
    for gpu, size, status in [("RTX 4090", 2, 0), ("T4", 4, 2)]:
        found, output = check("eval", gpu)
        assert found == status and 0 < needed(output) - size * PARAMETERS / GIB < 2.5
    assert "since it has no bf16" in output and "No overrides make it fit" in output


@pytest.mark.parametrize("size", ["qlora-12gb", "lora-24gb"])
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_a_recipe_for_one_small_gpu_fits_with_a_tenth_to_spare(check, algorithm, size):
    status, output = check(f"{algorithm}-qwen3-8b-1n1g-{size}", size[-4:])
    assert status == 0 and needed(output) < 0.9 * int(size[-4:-2])


def test_fp8_halves_the_engines_matrices_and_needs_a_gpu_that_has_it(check):
    engine = ["generation.backend=vllm", "generation.vllm_cfg.gpu_memory_utilization=1.0"]
    fp8 = [*engine, "generation.vllm_cfg.precision=fp8"]
    saved = needed(check("eval", "H100", *engine)[1]) - needed(check("eval", "H100", *fp8)[1])
    assert saved == pytest.approx((PARAMETERS - 2 * 151936 * 4096) / GIB, abs=0.11)
    status, output = check("eval", "A100", *fp8)
    assert status == 2 and "the A100 (80 GB) does not multiply in FP8" in " ".join(output.split())
