"""The workloads of `gpu.py`: their data, and models of published shapes with random weights."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.sides import LR, turn
from nemo_rl.cluster.quiet import silence_libraries

_QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128}


def _shape(hidden: int, mlp: int, layers: int, heads: int, tied: bool) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"vocab_size": 151936, "tie_word_embeddings": tied}


SHAPES = {
    "Qwen2.5-1.5B": _shape(1536, 8960, 28, 12, tied=True) | {"model_type": "qwen2", "num_key_value_heads": 2},
    "Qwen3-1.7B": _shape(2048, 6144, 28, 16, tied=True) | _QWEN3,
    "Qwen3-8B": _shape(4096, 12288, 36, 32, tied=False) | _QWEN3,
}


@dataclass(frozen=True)
class Workload:
    """A step of GRPO if it has `samples`, and of SFT otherwise. The first of its `steps` is a warm-up."""

    model: str
    per_step: int
    examples: int
    """Worked GSM8K examples in each row. They come before GRPO's question, and are SFT's answer."""
    steps: int
    trl_micro_batch: int
    aim: float
    """The least ratio of TRL's time to ours."""
    samples: int = 0
    new_tokens: int = 0
    stops: int = 0
    """How many token ids end a sample. A random model draws all about evenly, so lengths are geometric."""
    lora_rank: int = 0
    liger: bool = False
    mfu_aim: float | None = None
    fp8: bool = False
    is_shrunk: bool = False

    @property
    def algorithm(self) -> str:
        return "grpo" if self.samples else "sft"

    @property
    def shape(self) -> dict[str, Any]:
        toy = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
        toy |= {"hidden_size": 128, "intermediate_size": 128} if self.fp8 else {}  # one block
        return SHAPES[self.model] | (toy if self.is_shrunk else {})

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(range(20000, 20000 + self.stops))

    def shrunk(self) -> "Workload":
        """A toy of the same kind, which a CPU runs in seconds."""
        most = {"per_step": 2, "examples": 1, "steps": 2, "samples": 2, "new_tokens": 32}
        sizes = {name: min(getattr(self, name), limit) for name, limit in most.items()}
        return replace(self, **sizes, stops=10 * self.stops, is_shrunk=True)

    def rows(self, gsm8k: list[dict[str, str]]) -> list[dict[str, Any]]:
        draw, rows = random.Random(0), []
        for row in gsm8k[: self.per_step * (self.steps + 1)]:
            worked = "".join(f"{own['question']}\n{own['answer']}\n\n" for own in draw.sample(gsm8k, self.examples))
            if self.algorithm == "grpo":
                rows.append({"prompt": turn("user", worked + row["question"])})
            else:
                rows.append({"prompt": turn("user", row["question"]), "completion": turn("assistant", worked)})
        return rows


WORKLOADS = {
    "math": Workload("Qwen2.5-1.5B", 32, examples=0, steps=3, trl_micro_batch=32, aim=4, samples=16, new_tokens=256),
    "context": Workload("Qwen3-1.7B", 16, examples=20, steps=3, trl_micro_batch=2, aim=8, samples=8, new_tokens=128),
    "tail": Workload(
        "Qwen3-1.7B", 16, examples=0, steps=2, trl_micro_batch=4, aim=4, samples=8, new_tokens=2048, stops=300
    ),
    "sft": Workload("Qwen3-1.7B", 32, examples=10, steps=5, trl_micro_batch=4, aim=1.3, liger=True, mfu_aim=0.45),
    "lora": Workload("Qwen3-8B", 16, examples=10, steps=4, trl_micro_batch=2, aim=1.2, lora_rank=32, liger=True),
}

FP8 = replace(WORKLOADS["tail"], steps=3, new_tokens=1024, stops=0, fp8=True)
"""It compares vLLM with itself, in these settings."""
FP8_SIDES = {
    "bf16": {"precision": "bfloat16"},
    "FP8 weights": {"precision": "fp8"},
    "FP8 weights and cache": {"precision": "fp8", "kv_cache_dtype": "fp8"},
}

_FUSIONS = ("apply_rope_fusion", "bias_activation_fusion", "gradient_accumulation_fusion")
MEGATRON_SIDES = {
    "Automodel": None,
    "Megatron": dict.fromkeys(_FUSIONS, True),
    "Megatron, unfused": dict.fromkeys(_FUSIONS, False) | {"attention_backend": "unfused"},
    "Megatron, optimizer on the host": dict.fromkeys(_FUSIONS, True)
    | {"optimizer": {"lr": LR["sft"], "weight_decay": 0, "optimizer_cpu_offload": True}},
}
"""The `megatron_cfg` of each side on which `megatron` runs the workload `sft`."""


def save_random_model(shape: dict[str, Any], tokenizer_name: str, folder: Path, gpu: bool) -> None:
    """Write a model with seeded random weights in bf16, and the tokenizer beside it."""
    silence_libraries()
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    torch.manual_seed(0)
    with torch.device("cuda" if gpu else "cpu"):
        config = AutoConfig.for_model(**shape, eos_token_id=tokenizer.eos_token_id)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
