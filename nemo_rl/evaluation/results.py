"""Accumulates the scores of an evaluation, and writes `results.json` and `samples.jsonl`."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl import durable
from nemo_rl.config.schema.evaluation import EvalConfig
from nemo_rl.errors import UserError
from nemo_rl.evaluation.statistics import CONFIDENCE, Estimate, Tally, paired_difference, pass_at_k, reward_difference
from nemo_rl.metrics import Metrics, merge, values
from nemo_rl.rollouts.rollout import AGENT_COUNTS, Rollout

FORMAT_VERSION = 1
RESULTS, SAMPLES = "results.json", "samples.jsonl"


@dataclass
class Scores:
    """Accumulates the scored rollouts. `dropped` counts the rows that could not be used as prompts."""

    config: EvalConfig
    samples_per_prompt: int
    dropped: int
    tallies: list[Tally] = field(default_factory=list)
    mean_rewards: list[float] = field(default_factory=list)
    """Each prompt's, or NaN if none of its samples was scored."""
    metrics: Metrics = field(default_factory=dict)
    graded: bool = False
    """Whether any reward was neither 0 nor 1."""

    def add(self, rollout: Rollout) -> list[dict[str, Any]]:
        """Count a rollout's samples, and return their records for saving. A failed score has a reward of None."""
        records = rollout.records()
        for record, episode in zip(records, rollout.episodes, strict=True):
            reward = None if math.isnan(record["rewards"]) else record["rewards"]
            self.graded |= reward not in (None, 0, 1)
            record |= {
                "rewards": reward,
                "correct": None if reward is None else reward >= self.config.pass_threshold,
                "group": record["group"] + len(self.tallies),
                "source": episode.source,
                "ground_truth": episode.columns.get("ground_truth"),
            }
        for start in range(0, len(records), self.samples_per_prompt):
            verdicts = [record["correct"] for record in records[start : start + self.samples_per_prompt]]
            self.tallies.append(Tally(len(verdicts) - verdicts.count(None), verdicts.count(True)))
        self.mean_rewards += rollout.batch.samples["rewards"].view(-1, self.samples_per_prompt).nanmean(1).tolist()
        self.metrics = merge([self.metrics, rollout.metrics()])
        return records

    def estimates(self) -> dict[str, Estimate | None]:
        k = self.config.k_value
        return {"accuracy": pass_at_k(self.tallies, 1), f"pass@{k}": pass_at_k(self.tallies, k)}

    def differences(self, baseline: "Scores") -> dict[str, Estimate | None]:
        """Return each of `estimates` less the baseline's, which must have been scored on the same prompts.

        If either has graded rewards, the difference of those is added, since a threshold may hide it.
        """
        named = {"accuracy": 1, f"pass@{self.config.k_value}": self.config.k_value}
        found = {name: paired_difference(self.tallies, baseline.tallies, k) for name, k in named.items()}
        if self.graded or baseline.graded:
            found["mean_reward"] = reward_difference(self.mean_rewards, baseline.mean_rewards)
        return found

    def summary(self) -> dict[str, Any]:
        """Return the numbers that go into `results.json`."""
        means, samples = values(self.metrics), len(self.tallies) * self.samples_per_prompt
        return {
            "confidence": CONFIDENCE,
            "metrics": as_json(self.estimates()),
            "prompts": len(self.tallies),
            "dropped_rows": self.dropped,
            "samples": samples,
            "failed_scores": int(means["reward_failures"]),
            "accuracy_if_failures_are_wrong": sum(tally.correct for tally in self.tallies) / samples,
            "mean_reward": means.get("reward"),
            "mean_length": means["mean_gen_tokens_per_sample"],
            "truncation_rate": means["truncation_rate"],
            **{name: means[name] for name in ("mean_turns", *AGENT_COUNTS) if name in means},
        }


def as_json(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    return {name: estimate and asdict(estimate) for name, estimate in estimates.items()}


def save_path_problems(path: str | None) -> Iterator[str]:
    """Yield a problem if `eval.save_path` is a file or already holds results."""
    folder = Path(path or "").expanduser()
    if path and folder.exists() and not folder.is_dir():
        yield f"eval.save_path={path} is a file; name a folder"
    elif path and (taken := [name for name in (RESULTS, SAMPLES) if (folder / name).exists()]):
        yield f"eval.save_path={path} already holds {' and '.join(taken)}; name another folder"


class ResultsFolder:
    """Writes an evaluation's files. They have a `tmp_` prefix until `finish` is called."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._partial = {name: self.path / f"tmp_{name}" for name in (SAMPLES, RESULTS)}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._partial[SAMPLES].write_text("")
        except OSError as error:
            raise UserError(f"eval.save_path={path} cannot be written ({error.strerror}); name another") from error

    def add(self, records: Iterable[Mapping[str, Any]]) -> None:
        with self._partial[SAMPLES].open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, default=str) + "\n" for record in records)

    def finish(self, results: Mapping[str, Any]) -> None:
        self._partial[RESULTS].write_text(json.dumps({"format_version": FORMAT_VERSION, **results}, indent=1) + "\n")
        for name, partial in self._partial.items():
            durable.publish(partial, self.path / name)
