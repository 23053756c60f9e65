"""Trains SmolLM2 on the quickstart task with each algorithm and seed, and draws the held-out accuracy.

    uv run benchmarks/learning.py [--steps 10] [--seeds 1 2] [--algorithms ppo] > docs/figures/algorithms.svg

Runs that are complete in `--folder` are not repeated. It exits with status 1 if any gains less than 25 points.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from nemo_rl.reporting.chart import chart
from nemo_rl.reporting.folder import RunFolder
from nemo_rl.reporting.page import figure

RECIPES = Path(__file__).parents[1] / "examples/configs/recipes/llm"
TITLES = {"dapo": "DAPO", "gspo": "GSPO", "ppo": "PPO", "remax": "ReMax", "online-dpo": "Online DPO"}
METRIC, GAIN = "validation/accuracy", 0.25


def accuracies(name: str, seed: int, steps: int, root: Path) -> dict[int, float]:
    folder, command = root / f"{name}-{steps}-{seed}", "ppo" if name == "ppo" else "grpo"
    if not any(folder.glob("exp_*/model")):
        keys = [f"{command}.{key}" for key in (f"seed={seed}", f"max_num_steps={steps}", f"val_period={steps // 2}")]
        recipe = RECIPES / f"{name}-smollm2-135m-1n1g-arithmetic.yaml"
        arguments = [command, "--config", recipe, *keys, f"logger.log_dir={folder}"]
        subprocess.run(
            [sys.executable, "-m", "nemo_rl.cli.main", *arguments], check=True, stdout=sys.stderr, timeout=7200
        )
    return RunFolder(max(folder.glob("exp_*/model")).parent).metrics[METRIC]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs=2, default=[1, 2])
    parser.add_argument("--algorithms", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--folder", type=Path, default=Path("logs/learning"))
    options = parser.parse_args()
    panels, gains = [], []
    for name in options.algorithms:
        curves = {f"seed {seed}": accuracies(name, seed, options.steps, options.folder) for seed in options.seeds}
        print(f"{TITLES[name]}: {curves}", file=sys.stderr)
        gains += [curve[max(curve)] - curve[min(curve)] for curve in curves.values()]
        panels.append(chart(f"{TITLES[name]}: held-out accuracy", list(curves.values()), options.steps))
    print(figure(panels, [f"seed {seed}" for seed in options.seeds]))
    return int(min(gains) < GAIN)


if __name__ == "__main__":
    sys.exit(main())
