"""Times GRPO on replies of very uneven length, with and without partial rollouts.

    uv run benchmarks/long_tail.py [--steps 12] [--budget 32] [recipe overrides]

SmolLM2-135M-Instruct gets the quickstart's sums and 512 tokens of room. Some replies are one sentence, and a few go on
for hundreds of tokens. A step has six samples, since on a CPU a few more already keep the cores busy. The learning rate
is 0, so both runs train on the same samples, up to rounding. All of every step's time counts, with the prefill of
carried samples and the last step's wait. Of the tokens, only the sampled ones that were trained on count.
"""

import argparse
import json
import tempfile
from statistics import mean
from typing import Any

import numpy as np

import nemo_rl

AIM = 1.3


def alternating(completions: list[Any], **_: Any) -> list[float]:
    """No group's rewards are all equal, so every sample gets a backward pass."""
    return [float(index % 2) for index in range(len(completions))]


def train(steps: int, overrides: list[str]) -> tuple[list[int], dict[str, list[float]]]:
    """Return the number of trained tokens in each sample, and each metric's values."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 2, "max_num_steps": steps},
            "loss_fn": {"reference_policy_kl_penalty": 0, "use_importance_sampling_correction": True},
            "policy": {
                "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "max_total_sequence_length": 576,
                "optimizer": {"kwargs": {"lr": 0}},
                "generation": {"max_new_tokens": 512},
            },
            "data": {"train": {"dataset_name": "arithmetic"}},
            "logger": {"log_dir": folder},
        }
        run = nemo_rl.train(recipe, *overrides, reward=alternating)
        assert run
        lines = (line for file in run.path.glob("train_data_step*.jsonl") for line in file.read_text().splitlines())
        lengths = [sum(json.loads(line)["token_loss_mask"]) for line in lines]
        return lengths, {name: list(by_step.values()) for name, by_step in run.metrics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--budget", type=int, default=32, help="grpo.partial_rollout.token_budget")
    options, overrides = parser.parse_known_args()
    partial = ["grpo.partial_rollout.enabled=true", f"grpo.partial_rollout.token_budget={options.budget}"]
    # Whatever is slow the first time counts against partial rollouts.
    carried, whole = train(options.steps, partial + overrides), train(options.steps, overrides)

    lengths, shares = whole[0], (25, 50, 75, 90, 99, 100)
    quantiles = ", ".join(f"{share}%: {np.percentile(lengths, share, method='higher')}" for share in shares)
    print(f"\nLengths of {len(lengths)} samples: mean {mean(lengths):.0f}; {quantiles}\n")
    print("| Rollouts | Trained tokens | Seconds | In generation | Tokens a second | Groups carried | Mean age |")
    print("| --- " * 7 + "|")
    rates = []
    for name, (lengths, metrics) in {"Whole": whole, "Partial": carried}.items():
        seconds, generation = (sum(metrics[f"timing/train/{phase}"]) for phase in ("total_step_time", "generation"))
        share, age = mean(metrics.get("train/carried_share", [0])), mean(metrics["train/avg_trajectory_age"])
        rates.append(rate := sum(lengths) / seconds)
        print(
            f"| {name} | {sum(lengths):,} | {seconds:.0f} | {generation:.0f} | {rate:.1f} | {share:.0%} | {age:.2f} |"
        )
    print(f"\nPartial rollouts train on {rates[1] / rates[0]:.2f}× the tokens a second. The aim is {AIM}×.")


if __name__ == "__main__":
    main()
