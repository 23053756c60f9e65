"""GRPO through the real engines, from their own environments."""

import json
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.cluster.venvs.catalogue import venv
from tests import tiny, tiny_vision
from tests.algorithms import rewards

pytestmark = pytest.mark.engines
nightly = pytest.mark.nightly
GENERATION = "policy.generation"
TP = {"vllm": f"{GENERATION}.vllm_cfg.tensor_parallel_size", "sglang": f"{GENERATION}.sglang_cfg.tp_size"}
PP = {"vllm": f"{GENERATION}.vllm_cfg.pipeline_parallel_size", "sglang": f"{GENERATION}.sglang_cfg.pp_size"}
TRAINER_TP_2 = ["cluster.gpus_per_node=2", "policy.dtensor_cfg.tensor_parallel_size=2"]
SPMD = f"{GENERATION}.vllm_cfg.distributed_executor_backend=external_launcher"


def apart(training, generation):
    pool = f"{GENERATION}.colocated"
    return [
        f"cluster.gpus_per_node={training + generation}",
        f"{pool}.enabled=false",
        f"{pool}.resources.gpus_per_node={generation}",
    ]


def recipe(folder, backend):
    return {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 8, "max_num_steps": 3},
        "policy": {
            "model_name": folder,
            "max_total_sequence_length": 256,
            "optimizer": {"kwargs": {"lr": 3e-2}},
            "refit_buffer_size_gb": 2e-5,
            "generation": {"backend": backend, "max_new_tokens": 3 * tiny.WINDOW, "temperature": 0.7}
            | ({"top_k": 100} if backend == "vllm" else {}),
        },
        "data": {"train": {"dataset_name": "arithmetic", "env_name": "mine"}},
        "env": {"mine": {"reward_function": f"{rewards.__file__}:letters"}},
        "cluster": {"device": "cpu"},
    }


def assert_on_policy_after_large_updates(result):
    assert result.status == 0, result.err
    metrics = result.lines("metrics")
    print([line["train/token_mult_prob_error"] for line in metrics], metrics[-1]["train/kl_penalty"])
    assert len(metrics) == 3 and max(line["train/token_mult_prob_error"] for line in metrics) < 1.001
    assert metrics[-1]["train/kl_penalty"] > 0.1  # an engine that kept any old weight would be far out


def cases():
    in_ci = {("vllm", "gemma3", "1 into 2"), ("sglang", "qwen3", "2 into 1")}
    for backend in TP:
        for family in ("llama", "qwen3", "gemma3"):
            for way in ("1 into 2", "2 into 1"):
                yield pytest.param(backend, family, way, marks=[] if (backend, family, way) in in_ci else nightly)


@pytest.mark.parametrize(("backend", "family", "way"), list(cases()))
def test_a_trainer_refits_an_engine_of_another_tensor_parallel_size(command, tiny_model, backend, family, way):
    # One engine on workers of its own, by a collective; or one beside each trainer's rank, taking turns.
    layout = [*apart(1, 2), f"{TP[backend]}=2"] if way == "1 into 2" else TRAINER_TP_2
    assert_on_policy_after_large_updates(command("grpo", recipe(tiny_model(family), backend), *layout))


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        pytest.param("vllm", [f"{TP['vllm']}=2", SPMD], marks=nightly),
        pytest.param("vllm", [f"{PP['vllm']}=2", "policy.dtensor_cfg.pipeline_parallel_size=2"], marks=nightly),
        pytest.param("sglang", [f"{PP['sglang']}=2", "policy.dtensor_cfg.lora_cfg.enabled=true"], marks=nightly),
    ],
)
def test_spmd_and_pipeline_engines_share_the_trainers_workers(command, tiny_model, backend, layout):
    result = command("grpo", recipe(tiny_model("qwen3"), backend), "cluster.gpus_per_node=2", *layout)
    assert_on_policy_after_large_updates(result)


@nightly
@pytest.mark.parametrize("backend", TP)
def test_a_checkpoint_with_a_vision_tower_generates_text(command, tiny_model, tmp_path, backend):
    text = AutoConfig.from_pretrained(tiny_model("gemma3")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision["vision_use_head"] = False  # as in every published Gemma-3; SGLang has no place for that head
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 2}
    )
    torch.manual_seed(0)
    tiny_vision.save_as_published(AutoModelForImageTextToText.from_config(config), tmp_path / "whole")
    tiny.tokenizer().save_pretrained(tmp_path / "whole")
    assert_on_policy_after_large_updates(command("grpo", recipe(str(tmp_path / "whole"), backend)))


@pytest.mark.parametrize("backend", TP)
def test_an_engine_has_other_versions_than_the_trainer(backend):
    script = (
        "import json, importlib.metadata as m; print(json.dumps([m.version(n) for n in ('torch', 'transformers')]))"
    )
    found = subprocess.run([ensure(venv(backend, "cpu")).python, "-c", script], capture_output=True, timeout=60)
    theirs = json.loads(found.stdout)
    assert theirs[0] != version("torch") and theirs[1] != version("transformers")


@nightly
@pytest.mark.parametrize("backend", TP)
def test_smollm2_trains_with_nothing_changed_but_the_back_end(command, backend):
    quickstart = {"defaults": str(Path(__file__).parents[2] / "examples/configs/quickstart.yaml")}
    short = ["grpo.max_num_steps=3", "grpo.val_at_start=false", "grpo.val_at_end=false", "checkpointing.enabled=false"]
    result = command("grpo", quickstart, f"{GENERATION}.backend={backend}", "logger.log_dir=logs", *short)
    assert result.status == 0, result.err
    metrics = result.lines("metrics")
    print([(line["train/token_mult_prob_error"], line["timing/train/generation"]) for line in metrics])
    assert len(metrics) == 3 and all(line["train/grad_norm"] > 0 for line in metrics)
    assert max(line["train/token_mult_prob_error"] for line in metrics) < 1.001
