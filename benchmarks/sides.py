"""The two sides of `against_trl.py`. Each takes a step when its pipe says so, and sends back what it measured."""

import importlib
import json
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nemo_rl.cluster.quiet import silence_libraries

PROMPTS, SAMPLES, NEW_TOKENS, KL = 4, 8, 64, 0.01
BATCH, BETA = 8, 0.1
LR = {"grpo": 1e-6, "sft": 2e-5, "dpo": 2e-6}
# glibc otherwise hands large blocks back to the system at once, which slows TRL by a quarter.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


@dataclass(frozen=True)
class Job:
    algorithm: str
    model: str
    rows: list[dict[str, Any]]
    per_step: int
    steps: int
    folder: Path
    gpu: bool
    micro_batch: int


def random_rewards(completions: list[Any], **_: Any) -> list[float]:
    """So that every group is trained on."""
    return [random.random() for _ in completions]


def _now(job: Job) -> float:
    import torch

    if job.gpu:
        torch.accelerator.synchronize()
    return time.perf_counter()


def _peak(job: Job) -> int:
    import torch

    resident = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return torch.accelerator.max_memory_reserved() if job.gpu else resident


def recipe_of(job: Job) -> dict[str, Any]:
    tokens = 16384 if job.gpu else job.micro_batch
    policy = {
        "model_name": job.model,
        "precision": "bfloat16" if job.gpu else "float32",
        "max_total_sequence_length": 1280,
        "optimizer": {"kwargs": {"lr": LR[job.algorithm], "weight_decay": 0.0}},
        "sequence_packing": {"train_mb_tokens": tokens, "logprob_mb_tokens": 4 * tokens},
    }
    data = {"train": {"data_path": str(job.folder / "rows.jsonl")}, "shuffle": False}
    recipe: dict[str, Any] = {"policy": policy, "data": data, "logger": {"log_dir": str(job.folder)}}
    if job.algorithm == "grpo":
        policy["generation"] = {"backend": "builtin", "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        recipe["grpo"] = {"num_prompts_per_step": job.per_step, "num_generations_per_prompt": SAMPLES}
        recipe["loss_fn"] = {"reference_policy_kl_penalty": KL}
        recipe["env"] = {"math": {"reward_function": f"{__file__}:random_rewards"}}
    else:
        policy["train_global_batch_size"] = job.per_step
        recipe[job.algorithm] = {"reference_policy_kl_penalty": BETA} if job.algorithm == "dpo" else {}
    return recipe


def ours(job: Job, pipe: Connection) -> None:
    silence_libraries()
    import torch

    from nemo_rl.config.loading import load_recipe
    from nemo_rl.config.schema.recipe import RECIPES
    from nemo_rl.metrics import values
    from nemo_rl.run.loop import Run, Step, Validation
    from nemo_rl.run.terminal import console
    from nemo_rl.training.meter import matmul_rate

    device = torch.accelerator.current_accelerator() if job.gpu else torch.device("cpu")

    def rate() -> float:
        return matmul_rate(device, torch.bfloat16 if job.gpu else torch.float32, tries=41)

    class PacedRun(Run):
        def steps(self, validation: Validation) -> Iterator[Step]:
            steps = super().steps(validation)
            step = next(steps)
            pipe.send("ready")
            while pipe.recv() == "step":
                before, start = rate(), _now(job)
                yield step
                phases = {"training": step.seconds["policy_training"], "generation": step.seconds.get("generation", 0)}
                phases["reference"] = job.algorithm != "sft" and _now(job) - start - sum(phases.values())
                metrics, forward = values(step.metrics), self.policy.work.flops / 3
                step = next(steps)  # which writes the logs and fetches the next rows, as TRL's time includes
                found = {"seconds": _now(job) - start, "rate": (before + rate()) / 2, "peak": _peak(job)}
                for phase, own in phases.items():
                    flops = forward * (3 if phase == "training" else 1)
                    found |= {phase: own, f"{phase} share": flops / own / found["rate"]} if own else {}
                pipe.send(found | {"loss": metrics["loss"], "new_tokens": metrics.get("mean_gen_tokens_per_sample", 0)})

    console.quiet = True
    job.folder.mkdir()
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job.rows))
    (job.folder / "recipe.yaml").write_text(json.dumps(recipe_of(job)))
    with PacedRun(load_recipe(job.folder / "recipe.yaml", [], RECIPES[job.algorithm])) as run:
        importlib.import_module(f"nemo_rl.algorithms.{job.algorithm}").train(run)


def trl(job: Job, pipe: Connection) -> None:
    silence_libraries()
    import torch
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

    phases: dict[str, float] = {}

    def timed(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start, result = _now(job), method(*args, **kwargs)
            phases[phase] = _now(job) - start
            return result

        return run

    class Pace(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            pipe.send("ready")
            pipe.recv()
            self.start = _now(job)

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" not in logs:
                return
            found = {"seconds": _now(job) - self.start, "loss": logs["loss"], "peak": _peak(job)}
            if phases:
                found |= {"generation": phases["generation"], "reference": phases["rollout"] - phases["generation"]}
                found |= {"training": found["seconds"] - phases["rollout"]}
            pipe.send(found | {"new_tokens": logs.get("completions/mean_length", 0)})
            pipe.recv()
            self.start = _now(job)

    batch = job.per_step * (SAMPLES if job.algorithm == "grpo" else 1)
    micro_batch = min(job.micro_batch, batch)
    settings = {
        "output_dir": str(job.folder),
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": not job.gpu,
        "bf16": job.gpu,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "learning_rate": LR[job.algorithm],
        "lr_scheduler_type": "constant",
        "max_steps": job.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    common = {"train_dataset": Dataset.from_list(job.rows), "processing_class": tokenizer, "callbacks": [Pace()]}
    if job.algorithm == "grpo":
        lengths = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
        config = trl.GRPOConfig(**settings, **lengths, num_generations=SAMPLES, beta=KL, shuffle_dataset=False)
        trainer = trl.GRPOTrainer(job.model, random_rewards, config, **common)
        trainer._generate = timed("generation", trainer._generate)
        trainer._generate_and_score_completions = timed("rollout", trainer._generate_and_score_completions)
    else:
        settings |= {"train_sampling_strategy": "sequential", "max_length": 1280}
        if job.algorithm == "sft":
            trainer = trl.SFTTrainer(job.model, args=trl.SFTConfig(**settings), **common)
        else:
            trainer = trl.DPOTrainer(job.model, args=trl.DPOConfig(**settings, beta=BETA), **common)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
