"""Times steps here and in TRL, alternately, on the same model, data, precision and threads.

    uv run --group bench benchmarks/against_trl.py grpo --data gsm8k/train.jsonl
    uv run --group bench benchmarks/against_trl.py sft --data gsm8k/train.jsonl --steps 10
    uv run --group bench benchmarks/against_trl.py dpo --data politeness.json --steps 10

Each side is one process that takes a step when told to and sleeps meanwhile. The first step is not timed.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PROMPTS, SAMPLES, NEW_TOKENS, KL = 4, 8, 64, 0.01
BATCH, BETA = 8, 0.1
LR = {"grpo": 1e-6, "sft": 2e-5, "dpo": 2e-6}
# glibc otherwise hands large blocks back to the system at once, which slows TRL by a quarter.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def random_rewards(completions: list[Any], **_: Any) -> list[float]:
    """So that every group is trained on."""
    return [random.random() for _ in completions]


def read_rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    def turn(role: str, content: str) -> list[dict[str, str]]:
        return [{"role": role, "content": content}]

    text = Path(args.data).read_text(encoding="utf-8")
    if args.algorithm == "dpo":
        return [
            {"prompt": turn("user", f"{row['instruction']}\n\n{row['input']}".strip())}
            | {side: turn("assistant", row[side]) for side in ("chosen", "rejected")}
            for row in json.loads(text)[: BATCH * args.steps]
        ]
    rows = [json.loads(line) for line in text.splitlines()[: BATCH * args.steps]]
    if args.algorithm == "grpo":
        return [{"prompt": turn("user", row["question"])} for row in rows]
    return [{"prompt": turn("user", row["question"]), "completion": turn("assistant", row["answer"])} for row in rows]


def report(pipe: Connection, start: float, loss: float, tokens: float | None) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    pipe.send({"seconds": time.perf_counter() - start, "loss": loss, "new_tokens": tokens, "peak": peak})


def ours(args: argparse.Namespace, folder: Path, pipe: Connection) -> None:
    from nemo_rl.cluster.quiet import silence_libraries

    silence_libraries()
    import importlib

    from nemo_rl.config.loading import load_recipe
    from nemo_rl.config.schema.recipe import RECIPES
    from nemo_rl.metrics import values
    from nemo_rl.run.loop import Run, Step, Validation
    from nemo_rl.run.terminal import console

    class PacedRun(Run):
        def steps(self, validation: Validation) -> Iterator[Step]:
            for step in super().steps(validation):
                if step.number == 1:
                    pipe.send("ready")
                pipe.recv()
                start = time.perf_counter()
                yield step
                metrics = values(step.metrics)
                report(pipe, start, metrics["loss"], metrics.get("mean_gen_tokens_per_sample"))
                if step.number == args.steps:
                    return

    console.quiet = True
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in read_rows(args)))
    policy = {
        "model_name": args.model,
        "precision": "float32",
        "max_total_sequence_length": 1024,
        "optimizer": {"kwargs": {"lr": LR[args.algorithm], "weight_decay": 0.0}},
    }
    data = {"train": {"data_path": str(folder / "rows.jsonl")}, "shuffle": False}
    recipe: dict[str, Any] = {"policy": policy, "data": data, "logger": {"log_dir": str(folder)}}
    recipe["cluster"] = {"device": "cpu"}
    if args.algorithm == "grpo":
        policy["generation"] = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        recipe["grpo"] = {"num_prompts_per_step": PROMPTS, "num_generations_per_prompt": SAMPLES}
        recipe["loss_fn"] = {"reference_policy_kl_penalty": KL}
        recipe["env"] = {"math": {"reward_function": f"{__file__}:random_rewards"}}
    else:
        policy["train_global_batch_size"] = BATCH
        recipe[args.algorithm] = {"reference_policy_kl_penalty": BETA} if args.algorithm == "dpo" else {}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    with PacedRun(load_recipe(folder / "recipe.yaml", [], RECIPES[args.algorithm])) as run:
        importlib.import_module(f"nemo_rl.algorithms.{args.algorithm}").train(run)


def theirs(args: argparse.Namespace, folder: Path, pipe: Connection) -> None:
    from nemo_rl.cluster.quiet import silence_libraries

    silence_libraries()
    import torch
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

    class Pace(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            pipe.send("ready")

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            pipe.recv()
            self.start = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                report(pipe, self.start, logs["loss"], logs.get("completions/mean_length"))

    batch = PROMPTS * SAMPLES if args.algorithm == "grpo" else BATCH
    settings = {
        "output_dir": str(folder / "trl"),
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": args.trl_micro_batch,
        "gradient_accumulation_steps": batch // args.trl_micro_batch,
        "learning_rate": LR[args.algorithm],
        "lr_scheduler_type": "constant",
        "max_steps": args.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    common = {"train_dataset": Dataset.from_list(read_rows(args)), "processing_class": tokenizer, "callbacks": [Pace()]}
    if args.algorithm == "grpo":
        lengths = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
        config = trl.GRPOConfig(**settings, **lengths, num_generations=SAMPLES, beta=KL, shuffle_dataset=False)
        trainer = trl.GRPOTrainer(args.model, random_rewards, config, **common)
    else:
        settings["train_sampling_strategy"] = "sequential"
        if args.algorithm == "sft":
            trainer = trl.SFTTrainer(args.model, args=trl.SFTConfig(**settings), **common)
        else:
            trainer = trl.DPOTrainer(args.model, args=trl.DPOConfig(**settings, beta=BETA), **common)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm", choices=LR)
    parser.add_argument(
        "--data", required=True, help="GSM8K's JSONL, or for DPO, Alpaca columns with chosen and rejected"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trl-micro-batch", type=int, default=4, choices=[1, 2, 4, 8])
    args = parser.parse_args()

    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {"ours": [], "TRL": []}
    with tempfile.TemporaryDirectory() as folder:
        for name, side, variables in [("ours", ours, {}), ("TRL", theirs, TRL_ALLOCATOR)]:
            os.environ |= variables
            pipes[name], far_end = context.Pipe()
            context.Process(target=side, args=(args, Path(folder), far_end), daemon=True).start()
            far_end.close()
            pipes[name].recv()
        for step in range(1, args.steps + 1):
            for name, pipe in pipes.items():
                pipe.send("step")
                results[name].append(result := pipe.recv())
                print(f"step {step:2} {name:4} {result['seconds']:6.2f} s  loss {result['loss']:.6f}")
                if args.algorithm == "grpo" and result["new_tokens"] != NEW_TOKENS:
                    raise SystemExit(f"{name} generated {result['new_tokens']} tokens a sample, not {NEW_TOKENS}")
        for process in context.active_children():
            process.join(30)

    medians = {}
    for name, steps in results.items():
        seconds = [step["seconds"] for step in steps[1:]]
        medians[name] = statistics.median(seconds)
        spread = f"{min(seconds):.2f}–{max(seconds):.2f}"
        print(f"{name:4} median {medians[name]:.2f} s ({spread}), peak {steps[-1]['peak']:.1f} GiB")
    print(f"ours is {medians['TRL'] / medians['ours']:.2f}× as fast")
    if args.algorithm != "grpo":
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(*results.values(), strict=True))
        print(f"the losses differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
