"""Trains SmolLM2 on the quickstart task with each algorithm and seed, and draws the held-out accuracy.

    uv run benchmarks/learning.py [--steps 10] [--seeds 1 2] [--algorithms ppo] > docs/figures/algorithms.svg

Runs that are complete in `--folder` are not repeated. It exits with status 1 if any gains less than 25 points.
"""

import argparse
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tools.plot_curves import HEIGHT, WIDTH, curve, draw

RECIPES = Path(__file__).parents[1] / "examples/configs/recipes/llm"
TITLES = {"dapo": "DAPO", "gspo": "GSPO", "ppo": "PPO", "remax": "ReMax", "online-dpo": "Online DPO"}
METRIC, GAIN = "validation/accuracy", 0.25


def accuracies(name: str, seed: int, steps: int, root: Path) -> list[tuple[int, float]]:
    folder, command = root / f"{name}-{steps}-{seed}", "ppo" if name == "ppo" else "grpo"
    if not any(folder.glob("exp_*/model")):
        keys = [f"{command}.{key}" for key in (f"seed={seed}", f"max_num_steps={steps}", f"val_period={steps // 2}")]
        recipe = RECIPES / f"{name}-smollm2-135m-1n1g-arithmetic.yaml"
        arguments = [command, "--config", recipe, *keys, f"logger.log_dir={folder}"]
        subprocess.run(
            [sys.executable, "-m", "nemo_rl.cli.main", *arguments], check=True, stdout=sys.stderr, timeout=7200
        )
    return curve(max(folder.glob("exp_*/model")).parent, METRIC)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs=2, default=[1, 2])
    parser.add_argument("--algorithms", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--folder", type=Path, default=Path("logs/learning"))
    options = parser.parse_args()
    panels, gains = [], []
    for index, name in enumerate(options.algorithms):
        curves = {f"seed {seed}": accuracies(name, seed, options.steps, options.folder) for seed in options.seeds}
        print(f"{TITLES[name]}: {curves}", file=sys.stderr)
        gains += [points[-1][1] - points[0][1] for points in curves.values()]
        place = f"translate({index % 2 * WIDTH} {index // 2 * HEIGHT})"
        panels.append(f'<g transform="{place}">{draw(f"{TITLES[name]}: held-out accuracy", curves)}</g>')
    size = f"{2 * WIDTH} {(len(panels) + 1) // 2 * HEIGHT}"
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}">', *panels, "</svg>", sep="\n")
    return int(min(gains) < GAIN)


if __name__ == "__main__":
    sys.exit(main())
