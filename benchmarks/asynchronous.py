"""Times two of the quickstart's prompts a step behind a slow environment, in step and asynchronously.

    uv run benchmarks/asynchronous.py [--delay 7] [--steps 10] [--bounds 1 2] [recipe overrides]

The synchronous run has the whole machine on one worker, which is its best layout. An asynchronous run divides the same
cores between a training worker and a generation worker.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

QUICKSTART = Path(__file__).parents[1] / "examples/configs/quickstart.yaml"
APART = [
    "cluster.gpus_per_node=2",
    "policy.generation.colocated.enabled=false",
    "policy.generation.colocated.resources.gpus_per_node=1",
]


def slow_reward(completions: list[Any], **_: Any) -> list[float]:
    """Waits as for a remote judge. No group's rewards are all equal, so every step does a whole backward pass."""
    time.sleep(float(os.environ["BENCHMARK_DELAY_S"]))
    return [float(index % 2) for index in range(len(completions))]


def step_times(steps: int, delay: float, overrides: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"grpo.max_num_steps={steps}", f"logger.log_dir={folder}", "policy.optimizer.kwargs.lr=1e-7"]
        settings += [
            "grpo.num_prompts_per_step=2",
            "grpo.val_period=0",
            "grpo.val_at_start=false",
            "grpo.val_at_end=false",
        ]
        settings += ["data.train.env_name=slow", f"env.slow.reward_function={Path(__file__).absolute()}:slow_reward"]
        settings += ["loss_fn.use_importance_sampling_correction=true", *overrides]
        command = [Path(sys.executable).with_name("nemo-rl"), "grpo", "--config", QUICKSTART, *settings]
        variables = os.environ | {"BENCHMARK_DELAY_S": str(delay)}
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL, timeout=3600)
        lines = Path(folder, "exp_001/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["timing/train/total_step_time"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay", type=float, default=7, help="seconds that scoring a rollout takes")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--bounds", type=int, nargs="+", default=[1, 2])
    options, overrides = parser.parse_known_args()
    runs = {"Synchronous": overrides} | {
        f"Asynchronous, bound {bound}": [
            *APART,
            "grpo.async_grpo.enabled=true",
            f"grpo.async_grpo.max_trajectory_age_steps={bound}",
            *overrides,
        ]
        for bound in options.bounds
    }
    print("| Run | Seconds a step, after the first | As fast | With the first step |\n| --- | --- | --- | --- |")
    baseline = None
    for name, own in runs.items():
        seconds = step_times(options.steps, options.delay, own)
        steady, whole = statistics.mean(seconds[1:]), sum(seconds)
        baseline = baseline or (steady, whole)
        print(f"| {name} | {steady:.1f} | {baseline[0] / steady:.2f}× | {baseline[1] / whole:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
