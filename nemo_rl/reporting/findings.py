"""Detects signs that a run is going wrong, such as entropy collapse, and words the report's warnings."""

import math
from collections.abc import Iterator
from statistics import median
from typing import Any

from nemo_rl.reporting.folder import RunFolder

WINDOW = 5
"""A run is judged by the median of its last steps, so that one odd step raises nothing."""
_COUNTS = {
    "train/skipped_updates": ("Skipped updates", "had a gradient that was not finite. Lower the learning rate."),
    "train/reward_failures": ("Failed scores", "had samples that could not be scored. The run's output says why."),
    "train/agent_errors": ("Agent errors", "had an agent that failed. Its samples, under No reward, say why."),
    "train/agent_timeouts": ("Agent time-outs", "had an agent that took longer than timeout_seconds."),
    "train/agent_bad_requests": ("Bad requests", "had requests that the endpoint refused. The run's output says why."),
}


def findings(run: RunFolder, samples: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield the title and the text of each warning. `samples` are those of the last training step."""

    def series(name: str) -> list[float]:
        return [value for value in run.metrics.get(f"train/{name}", {}).values() if math.isfinite(value)]

    def level(name: str, steps: slice = slice(-WINDOW, None)) -> float:
        return median(series(name)[steps] or [math.nan])

    if (error := level("token_mult_prob_error")) > 1.05:
        change = "raise token_budget or lower" if series("carried_share") else "lower max_trajectory_age_steps or"
        stale = f"Samples come from older weights, so {change} the learning rate."
        fresh = "Run `nemo-rl verify`, and give the engine the trainer's precision."
        advice = stale if level("avg_trajectory_age") > 0 else fresh
        yield "Sampler drift", f"Sampler and trainer differ on a token's probability by a factor {error:.3g}. {advice}"
    if (now := level("approx_entropy")) < (first := level("approx_entropy", slice(3))) / 5:
        advice = "Unless the task is solved, lower the learning rate or raise the KL penalty."
        yield "Entropy collapse", f"Entropy fell from {first:.2g} to {now:.2g} nats, so samples barely vary. {advice}"
    if (cut := level("truncation_rate")) > 0.5:
        advice = "Raise max_new_tokens and max_total_sequence_length, or check the stop tokens."
        yield "Most completions cut off", f"{cut:.0%} of completions end at the limit on length. {advice}"
    if same := _same_rewards(samples, series("reward")[-WINDOW:]):
        advice = "Check the reward, or use prompts that the model sometimes solves and sometimes fails."
        yield "No reward variance", f"{same}, which leaves little to learn from. {advice}"
    for name, (title, text) in _COUNTS.items():
        if steps := [step for step, count in run.metrics.get(name, {}).items() if count > 0]:
            yield title, f"{len(steps)} step(s), starting with step {steps[0]}, {text}"
    if steps := [step for step, loss in run.metrics.get("train/loss", {}).items() if math.isnan(loss)]:
        yield "Loss not finite", f"The loss was not finite in {len(steps)} step(s), starting with step {steps[0]}."


def _same_rewards(samples: list[dict[str, Any]], means: list[float]) -> str | None:
    groups: dict[str, list[float]] = {}
    for sample in samples:
        if math.isfinite(sample["rewards"]):
            groups.setdefault(str(sample.get("group")), []).append(sample["rewards"])
    if equal := [len(set(rewards)) == 1 for rewards in groups.values() if len(rewards) > 1]:
        many = sum(equal) >= 0.9 * len(equal)
        return f"In {sum(equal)} of the last step's {len(equal)} groups all rewards are equal" if many else None
    constant = len(means) > 2 and len(set(means)) == 1
    return f"The mean reward is {means[0]:g} in each of the last {len(means)} steps" if constant else None
