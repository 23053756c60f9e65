"""Our side and TRL's, for `against_trl.py` and `gpu.py`.

Each is a process that takes a step when its pipe says so, and sends back what it measured.
"""

import importlib
import json
import multiprocessing
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nemo_rl.cluster.quiet import silence_libraries

PROMPTS, SAMPLES, NEW_TOKENS, KL = 4, 8, 64, 0.01
BATCH, BETA = 8, 0.1
PHASES = ("generation", "reference", "training")
LR = {"grpo": 1e-6, "sft": 2e-5, "dpo": 2e-6}
# glibc otherwise hands large blocks back to the system at once, which slows TRL by a quarter.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
# TRL imports all of these libraries.
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}


@dataclass(frozen=True)
class Job:
    """What a side is to train. `rows` must last for one step more than `steps`."""

    algorithm: str
    model: str
    rows: list[dict[str, Any]]
    per_step: int
    steps: int
    folder: Path
    gpu: bool
    micro_batch: int | None
    """In samples for TRL and in tokens for us. With None, our side chooses."""
    samples: int = SAMPLES
    new_tokens: int = NEW_TOKENS
    stop_ids: tuple[int, ...] = ()
    """These end a sample. Without any, each sample has exactly `new_tokens`."""
    max_length: int = 1280
    lora_rank: int = 0
    liger: bool = False
    vllm_cfg: dict[str, Any] | None = None
    """With these keys our side generates on vLLM, and not on the built-in engine."""
    megatron_cfg: dict[str, Any] | None = None
    """With this, our side trains on Megatron."""


class Side:
    """A process that runs `ours` or `trl`. Waiting for it raises TimeoutError at the `deadline`, a `perf_counter`
    time, and EOFError if it has failed."""

    def __init__(self, target: Callable[[Job, Connection], None], job: Job, deadline: float | None = None) -> None:
        context, variables = multiprocessing.get_context("spawn"), dict(os.environ)
        self._job, self._deadline, (self._pipe, far_end) = job, deadline, context.Pipe()
        self._process = context.Process(target=target, args=(job, far_end))
        self.launched = time.perf_counter()
        os.environ |= NO_TELEMETRY | (TRL_ALLOCATOR if target is trl else {})
        self._process.start()
        os.environ.clear()
        os.environ |= variables
        far_end.close()

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not failure:
            self._pipe.send("end")
            self._process.join(30)
        self._process.kill()
        self._process.join()

    def wait_until_ready(self) -> float:
        """Return the seconds from the launch to the start of the first step."""
        self._receive()
        return time.perf_counter() - self.launched

    def step(self, label: str) -> dict[str, float]:
        """Take a step, and log its figures under `label`."""
        self._pipe.send("step")
        result, job = self._receive(), self._job
        print(label, {key: round(value, 6) for key, value in result.items()}, file=sys.stderr)
        if job.algorithm == "grpo" and not job.stop_ids and result["new_tokens"] != job.new_tokens:
            raise SystemExit(f"{label} generated {result['new_tokens']} tokens a sample, not {job.new_tokens}")
        return result

    def decoding(self) -> "Decoding":
        """Time our engine alone, on the first step's prompts."""
        self._pipe.send("decode")
        return self._receive()

    def _receive(self) -> Any:
        if not self._pipe.poll(self._deadline and max(0, self._deadline - time.perf_counter())):
            raise TimeoutError
        return self._pipe.recv()


@dataclass(frozen=True)
class Decoding:
    """The seconds that generation took beyond its prefill, with each group's prompt and its samples' lengths."""

    seconds: float
    prompts: list[list[int]]
    lengths: list[list[int]]


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def read_jsonl(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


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
    tokens = job.micro_batch
    policy: dict[str, Any] = {
        "model_name": job.model,
        "precision": "bfloat16" if job.gpu else "float32",
        "max_total_sequence_length": job.max_length,
        "optimizer": {"kwargs": {"lr": LR[job.algorithm], "weight_decay": 0.0}},
    }
    if tokens:
        policy["sequence_packing"] = {"train_mb_tokens": tokens, "logprob_mb_tokens": 4 * tokens}
    if job.lora_rank:
        policy["dtensor_cfg"] = {"lora_cfg": {"enabled": True, "dim": job.lora_rank, "match_all_linear": True}}
    if job.megatron_cfg is not None:
        policy["megatron_cfg"] = {"enabled": True} | job.megatron_cfg
    data = {"train": {"data_path": str(job.folder / "rows.jsonl")}, "shuffle": False}
    recipe: dict[str, Any] = {"policy": policy, "data": data, "logger": {"log_dir": str(job.folder)}}
    if job.algorithm == "grpo":
        policy["generation"] = {"backend": "builtin", "max_new_tokens": job.new_tokens, "ignore_eos": True}
        policy["generation"]["stop_token_ids"] = job.stop_ids or None
        recipe["grpo"] = {"num_prompts_per_step": job.per_step, "num_generations_per_prompt": job.samples}
        recipe["loss_fn"] = {"reference_policy_kl_penalty": KL}
        if job.vllm_cfg:
            policy["generation"] |= {"backend": "vllm", "vllm_cfg": job.vllm_cfg}
            recipe["loss_fn"]["use_importance_sampling_correction"] = True
        recipe["env"] = {"math": {"reward_function": f"{__file__}:random_rewards"}}
    else:
        policy["train_global_batch_size"] = job.per_step
        recipe[job.algorithm] = {"reference_policy_kl_penalty": BETA} if job.algorithm == "dpo" else {}
    return recipe


def _time_decoding(job: Job, run: Any) -> Decoding:
    """A sample's first token comes from the prefill, so decoding is what generating the others adds."""
    from benchmarks.engine import forget_prefixes
    from nemo_rl.generation.interface import Request, Sampling

    chats = [row["prompt"] for row in job.rows[: job.per_step]]
    prompts = run.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    seeds, seconds = [range(at * job.samples, (at + 1) * job.samples) for at in range(len(prompts))], []
    for limit in (1, job.new_tokens):
        forget_prefixes(run.generator, run.policy.weights())
        requests, start = [Request(*own, limit) for own in zip(prompts, seeds, strict=True)], _now(job)
        groups = run.generator.generate(requests, Sampling())
        seconds.append(_now(job) - start)
    return Decoding(seconds[1] - seconds[0], prompts, [[len(own.token_ids) for own in group] for group in groups])


def ours(job: Job, pipe: Connection) -> None:
    silence_libraries()
    import torch

    from nemo_rl.config.loading import load_recipe
    from nemo_rl.config.schema.recipe import RECIPES
    from nemo_rl.metrics import Step, values
    from nemo_rl.run.launch import Run
    from nemo_rl.run.loop import Steps
    from nemo_rl.run.terminal import console
    from nemo_rl.training.profiler import matmul_rate

    device = torch.accelerator.current_accelerator() if job.gpu else torch.device("cpu")

    def rate() -> float:
        return matmul_rate(device, torch.bfloat16 if job.gpu else torch.float32, tries=41)

    class PacedSteps(Steps):
        def __iter__(self) -> Iterator[Step]:
            steps = super().__iter__()
            step = next(steps)
            pipe.send("ready")
            while (order := pipe.recv()) != "end":
                if order == "decode":
                    pipe.send(_time_decoding(job, run))
                    continue
                before, start = rate(), _now(job)
                yield step
                phases = {"training": step.seconds["policy_training"], "generation": step.seconds.get("generation", 0)}
                phases["reference"] = job.algorithm != "sft" and _now(job) - start - sum(phases.values())
                metrics, work = values(step.metrics), self.policy.work.flops
                step = next(steps)  # which writes the logs and fetches the next rows, as TRL's time includes
                found = {"seconds": _now(job) - start, "rate": (before + rate()) / 2, "peak": _peak(job)}
                for phase, own in phases.items():
                    flops = work if phase == "training" else work / 3
                    found |= {phase: own, f"{phase} share": flops / own / found["rate"]} if own else {}
                found |= {"flops": work, "prob_error": metrics.get("token_mult_prob_error", 0)}
                pipe.send(found | {"loss": metrics["loss"], "new_tokens": metrics.get("mean_gen_tokens_per_sample", 0)})

    console.quiet = True
    job.folder.mkdir()
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job.rows))
    (job.folder / "recipe.yaml").write_text(json.dumps(recipe_of(job)))
    with Run(load_recipe(job.folder / "recipe.yaml", [], RECIPES[job.algorithm])) as run:
        run.steps = PacedSteps(**vars(run.steps))
        run.train(importlib.import_module(f"nemo_rl.algorithms.{job.algorithm}").train)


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

    batch = job.per_step * (job.samples if job.algorithm == "grpo" else 1)
    micro_batch = min(job.micro_batch or batch, batch)
    settings = {
        "output_dir": str(job.folder),
        "model_init_kwargs": {"dtype": torch.bfloat16 if job.gpu and job.lora_rank else torch.float32},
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
        "use_liger_kernel": job.liger,
    }
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    common = {"train_dataset": Dataset.from_list(job.rows), "processing_class": tokenizer, "callbacks": [Pace()]}
    if job.lora_rank:
        from peft import LoraConfig

        common["peft_config"] = LoraConfig(r=job.lora_rank, target_modules="all-linear")
    if job.algorithm == "grpo":
        ending = {"eos_token_id": list(job.stop_ids)} if job.stop_ids else {"min_new_tokens": job.new_tokens}
        lengths = {"max_completion_length": job.new_tokens, "generation_kwargs": ending}
        config = trl.GRPOConfig(**settings, **lengths, num_generations=job.samples, beta=KL, shuffle_dataset=False)
        trainer = trl.GRPOTrainer(job.model, random_rewards, config, **common)
        if job.stop_ids:  # TRL cuts samples at these, and would otherwise train on the padding after a stop.
            trainer.eos_token_ids = list(job.stop_ids)
        trainer._generate = timed("generation", trainer._generate)
        trainer._generate_and_score_completions = timed("rollout", trainer._generate_and_score_completions)
    else:
        settings |= {"train_sampling_strategy": "sequential", "max_length": job.max_length}
        if job.algorithm == "sft":
            trainer = trl.SFTTrainer(job.model, args=trl.SFTConfig(**settings), **common)
        else:
            trainer = trl.DPOTrainer(job.model, args=trl.DPOConfig(**settings, beta=BETA), **common)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
