"""Tiny runs with checkpoints, in this process or in their own, and what they leave."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

from nemo_rl.cli.main import main

ROOT = Path(__file__).parents[2]
# A random model never solves a task, and equal rewards would leave no gradient.
REWARD = "def varied(completion_ids):\n    return [sum(ids) % 7 / 6 for ids in completion_ids]\n"
BATCH, EPOCH = 4, 3


def rows():
    """Three batches and a remainder, with one row that is too long to use."""
    draw = random.Random(0)
    texts = [["".join(draw.choices("abcde ", k=draw.randint(2, 9))) for _ in range(3)] for _ in range(18)]
    texts[5][0] = "long " * 30
    return texts


class TinyRun:
    """A recipe in a folder of its own, with everything that has state: a KL term, a scheduler, epochs and a best."""

    def __init__(self, folder, algorithm, model, steps=6, workers=1):
        self.folder, self.algorithm = Path(folder), algorithm
        self.checkpoints, self.logs = self.folder / "checkpoints", self.folder / "logs"
        self.folder.mkdir(parents=True, exist_ok=True)
        keys = ("prompt", "chosen", "rejected") if algorithm in ("dpo", "rm") else ("input", "output")
        lines = [json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows()]
        (self.folder / "train.jsonl").write_text("".join(lines[:15]))
        (self.folder / "validation.jsonl").write_text("".join(lines[15:]))
        scheduler = [
            {"name": "torch.optim.lr_scheduler.LinearLR", "kwargs": {"start_factor": 0.2, "total_iters": 3}},
            {"name": "torch.optim.lr_scheduler.CosineAnnealingLR", "kwargs": {"T_max": 1000}},
            {"milestones": [3]},
        ]
        recipe = {
            algorithm: {"max_num_steps": steps, "max_num_epochs": -1, "val_period": 2, "val_at_start": True},
            "policy": {
                "model_name": str(model),
                "train_global_batch_size": BATCH,
                "max_total_sequence_length": 64,
                "optimizer": {"kwargs": {"lr": 1e-3}},
                "scheduler": scheduler,
            },
            "data": {"train": {"data_path": "train.jsonl"}, "validation": {"data_path": "validation.jsonl"}},
            "checkpointing": {"enabled": True, "checkpoint_dir": "checkpoints", "save_period": 2, "keep_top_k": 2},
            "logger": {"log_dir": "logs", "num_val_samples_to_print": 0},
            "cluster": {"device": "cpu", "gpus_per_node": workers},
        }
        if algorithm == "grpo":
            (self.folder / "reward.py").write_text(REWARD)
            recipe["grpo"] |= {"num_prompts_per_step": BATCH, "num_generations_per_prompt": 4}
            recipe["policy"] |= {"train_global_batch_size": 2 * BATCH, "generation": {"max_new_tokens": 5}}
            recipe["data"]["default"] = {"env_name": "varied"}
            recipe["env"] = {"varied": {"reward_function": "reward.py:varied"}}
            recipe["loss_fn"] = {"reference_policy_kl_penalty": 0.1}
        (self.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    def arguments(self, overrides):
        return [self.algorithm, "--config", "recipe.yaml", *(f"++{override}" for override in overrides)]

    def __call__(self, *overrides, steps=None):
        """Run in this process, and return the exit status."""
        limit = [f"{self.algorithm}.max_num_steps={steps}"] if steps else []
        with contextlib.chdir(self.folder):
            return main(self.arguments([*overrides, *limit]))

    def start(self, *overrides, stdout=None):
        return Process(self.folder, self.arguments(overrides), stdout)

    def saved(self):
        return sorted(int(path.name[5:]) for path in self.checkpoints.glob("step_*"))

    @property
    def log(self):
        return max(self.logs.glob("exp_*"))

    def metrics(self, log=None):
        lines = ((log or self.log) / "metrics.jsonl").read_text().splitlines()
        return [{k: v for k, v in json.loads(line).items() if not k.startswith("timing/")} for line in lines]

    def outcome(self):
        """All that a finished run leaves but timings, in a form that is equal only if every bit is."""
        found = {"metrics": self.metrics()} | {path.name: path.read_text() for path in self.log.glob("*_step*.jsonl")}
        last = self.checkpoints / f"step_{self.saved()[-1]}" / "policy"
        for folder in (self.log / "model", last / "weights", last / "optimizer"):
            for path in folder.glob("*.safetensors"):
                with safe_open(path, "numpy") as file:
                    names = file.keys()
                    found |= {f"{folder.name}/{path.name}/{name}": file.get_tensor(name).tobytes() for name in names}
        return found


def tensors_in(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def differences(ours, expected):
    return sorted(name for name in ours.keys() | expected.keys() if ours.get(name) != expected.get(name))


class Process:
    """`nemo-rl` as the leader of a process group. A context manager, which leaves no process behind."""

    def __init__(self, folder, arguments, stdout=None):
        self._output = folder / f"output_{len(list(folder.glob('output_*')))}.txt"
        self._family = set()
        with self._output.open("w") as file:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "nemo_rl.cli.main", *arguments],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
                stdout=stdout or file,
                stderr=stdout or file,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.family()
        self.popen.kill()
        self.finish()

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def family(self):
        """Its descendants now. `finish` checks that they end."""
        found = []
        if self.popen.poll() is None:
            found = psutil.Process(self.popen.pid).children(recursive=True)
        self._family.update(found)
        return found

    def until(self, condition, seconds=500):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.popen.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.002)
        return found

    def signal(self, number):
        os.killpg(self.popen.pid, number)

    def finish(self, seconds=500):
        status, deadline = self.popen.wait(seconds), time.monotonic() + 60
        while left := [process for process in self._family if _alive(process)]:
            assert time.monotonic() < deadline, f"{left} outlived the run"
            time.sleep(0.05)
        return status


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
