"""A small run, and what tests read from it."""

import json
from pathlib import Path

from nemo_rl.config.files import merge

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"prompt": f"{a} + {b}?", "answer": str(a + b)} for a in range(4) for b in range(4)]
CONFIG = {
    "grpo": {"max_num_steps": 2, "num_prompts_per_step": 2, "num_generations_per_prompt": 4},
    "loss_fn": {"reference_policy_kl_penalty": 0},
    "policy": {"optimizer": {"kwargs": {"lr": 1e-2}}, "generation": {"max_new_tokens": 4}},
    "logger": {"tensorboard_enabled": False},
    "cluster": {"device": "cpu"},
}
EVAL = {"generation": {"max_new_tokens": 4}, "cluster": {"device": "cpu"}}
SAVING = "checkpointing.enabled=true", "checkpointing.save_period=1"


def config(**sections):
    return merge(CONFIG, sections)


def letters(completions, **_):
    """The share of a reply's four tokens that are lower-case letters."""
    return [sum("a" <= char <= "z" for char in reply) / 4 for reply in completions]


def untimed(run):
    return {name: values for name, values in run.metrics.items() if not name.startswith("timing")}


def records(run, name):
    return [json.loads(line) for line in (run.path / f"{name}.jsonl").read_text().splitlines()]


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name
