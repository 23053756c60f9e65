"""The peak memory of `nemo-rl sft` with LoRA for each `base_precision`, beside the estimate of `nemo-rl check`.

    uv run benchmarks/lora_memory.py

The model has the shape of Qwen2.5-0.5B, and random weights in bf16. Each run loads it, takes two steps and exports the
merged model. Its peak is the resident set of the whole process, mapped files included. A first run on a toy model shows
how much of that is Python and its libraries. The exit status is 1 if an estimate is off by more than 15%.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.memory import fresh
from nemo_rl.cluster.quiet import silence_libraries

SHAPE = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
TOY = {"hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512}
PRECISIONS, TOKENS, ESTIMATE_AIM = ("float32", "bfloat16", "nf4"), 256, 0.15


def save_models(folder: Path) -> int:
    """Write the model and the toy, and return the model's number of parameters."""
    silence_libraries()
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config

    from tests import tiny

    for name, shape in {"toy": TOY, "model": SHAPE}.items():
        torch.manual_seed(0)
        config = Qwen2Config(**shape, num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True)
        (model := AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(folder / name)
    tiny.tokenizer().save_pretrained(folder / "tokenizer")
    return model.num_parameters()


def recipe_of(folder: Path, model: str, precision: str) -> dict[str, Any]:
    adapters = {"enabled": True, "base_precision": precision}
    policy = {"model_name": str(folder / model), "tokenizer": {"name": str(folder / "tokenizer")}}
    policy |= {"max_total_sequence_length": TOKENS, "train_global_batch_size": 1}
    return {
        "sft": {"max_num_steps": 2},
        "policy": policy | {"dtensor_cfg": {"activation_checkpointing": True, "lora_cfg": adapters}},
        "data": {"train": {"data_path": str(folder / "rows.jsonl")}},
        "logger": {"log_dir": str(folder / "logs")},
        "cluster": {"device": "cpu"},
    }


def peak(folder: Path, recipe: dict[str, Any]) -> int:
    """Run the command, and return its peak in bytes."""
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "nemo_rl.cli.main", "sft", "--config", folder / "recipe.yaml"]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status or not any(folder.glob("logs/*/model/*.safetensors")):
        raise SystemExit("The run failed, or exported no model.")
    shutil.rmtree(folder / "logs")
    return 1024 * usage.ru_maxrss


def estimates(recipes: list[dict[str, Any]]) -> list[int]:
    silence_libraries()
    from nemo_rl.cluster.placement import plan
    from nemo_rl.config.schema.recipe import SFTRecipe
    from nemo_rl.models.loading import load_config
    from nemo_rl.preflight.memory_estimate import worker_memory

    return [
        sum(worker_memory(recipe, load_config(recipe.policy), plan(recipe.cluster), on_gpus=False).values())
        for recipe in map(SFTRecipe.model_validate, recipes)
    ]


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        parameters = fresh(save_models, folder := Path(name))
        (folder / "rows.jsonl").write_text(2 * (json.dumps({"input": "?", "output": "a" * (TOKENS - 8)}) + "\n"))
        recipes = [recipe_of(folder, "model", precision) for precision in PRECISIONS]
        runtime, *peaks = (peak(folder, recipe) for recipe in [recipe_of(folder, "toy", "float32"), *recipes])
        estimated = fresh(estimates, recipes)
    print(
        f"\n{parameters / 1e6:.0f}M parameters, {TOKENS} tokens. A toy model's run takes {runtime / 2**30:.2f} GiB.\n"
    )
    print("| `base_precision` | Peak, GiB | Share of fp32's | The same, less the toy's | Estimate, GiB | Its error |")
    print("| --- " * 6 + "|")
    errors = [estimate / own - 1 for estimate, own in zip(estimated, peaks, strict=True)]
    for precision, own, estimate, error in zip(PRECISIONS, peaks, estimated, errors, strict=True):
        shares = f"{own / peaks[0]:.2f} | {(own - runtime) / (peaks[0] - runtime):.2f}"
        print(f"| `{precision}` | {own / 2**30:.2f} | {shares} | {estimate / 2**30:.2f} | {error:+.0%} |")
    return int(max(map(abs, errors)) > ESTIMATE_AIM)


if __name__ == "__main__":
    sys.exit(main())
