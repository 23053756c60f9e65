"""What a large GRPO step costs the driver, with rollout workers and without.

    uv run benchmarks/driver.py [TOKENS:ROLLOUT_WORKERS:TRAINERS ...]

A step has 5,120 samples in groups of 16, each with a prompt of 480 tokens and filled up to TOKENS. It has a reference
model. Ray, its object store, the rollout workers, the tokenizer, the reward and the log of samples are real. The 4
engines draw random tokens at once, and the trainers read their micro-batches and compute nothing.

The driver's time is CPU seconds of all its threads, Ray's too, until the step's samples have been written. Its memory
is the rise of its peak resident set. A short first step comes before, in which it imports what it needs. Ray's
threads also work while nothing happens, so the part of the time that an idle driver would have spent is given too.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.memory import fresh
from benchmarks.scaling import Watch, resident
from nemo_rl.backend import Backend, TrainingWorker
from nemo_rl.cluster import progress
from nemo_rl.cluster.quiet import silence_libraries
from nemo_rl.generation.interface import Completion, QueuedRequest, StoredCompletions
from nemo_rl.training.spec import Inference

SAMPLES, GROUP, ENGINES = 5120, 16, 4
IDLE_S = 10


class Idle:
    """Has every method, and does nothing in it."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_: {"step": (1.0, 1e-6), "can_rescale": True, "abandoned_passes": 0}.get(name)


class StandInTrainer(Idle):
    infer_stored = TrainingWorker.infer_stored

    def infer(self, micro_batches: Sequence[Any], *_: Any) -> list[Inference]:
        names = ("logprobs", "unfiltered_logprobs")
        return [Inference({name: torch.zeros(len(own.batch.mask)) for name in names}, []) for own in micro_batches]

    def forward_backward(self, forward_only: Sequence[Any], trained: Sequence[Any], *_: Any) -> dict[Any, float]:
        """Every trained token that arrives has a loss of 1, so the step's loss is 1 if all of them do."""
        return {("loss", "tokens"): sum(int(own.batch.mask.sum()) for own in (*forward_only, *trained))}


BACKEND = Backend("a stand-in", lambda rank, spec: StandInTrainer())


class StandInEngine(Idle):
    def __init__(self, rank: Any) -> None:
        self._draw, self._most = np.random.default_rng(rank.index), 4

    def advance(self, requests: Sequence[QueuedRequest], to_the_end: bool) -> dict[int, Any]:
        for queued in requests:
            shape = GROUP, min(self._most, queued.request.max_new_tokens)
            rows: Any = self._draw.integers(9, 49000, shape), -self._draw.random(shape)
            rows = rows if queued.request.stored else [own.tolist() for own in rows]
            group = [Completion(ids, logprobs, "length") for ids, logprobs in zip(*rows, strict=True)]
            progress.report({queued.number: StoredCompletions(group) if queued.request.stored else group})
            progress.tick()
        self._most = sys.maxsize
        return {}


class Measured(Exception):
    pass


def measure(tokens: int, rollout_workers: int, trainers: int) -> dict[str, float]:
    silence_libraries()
    from nemo_rl.algorithms.grpo import train
    from nemo_rl.config.loading import load_recipe
    from nemo_rl.config.schema.recipe import GRPORecipe
    from nemo_rl.generation.generator import EngineTraits, WorkerGenerator
    from nemo_rl.run.launch import Run
    from nemo_rl.run.terminal import console

    class NoRefits(WorkerGenerator):
        def _refit(self, weights: Any) -> None: ...

    class StandInRun(Run):
        @cached_property
        def generator(self) -> WorkerGenerator:
            workers = self.cluster.generation
            return NoRefits(workers, workers.create(StandInEngine), EngineTraits(49152))

    def others() -> float:
        processes = (own for own in psutil.Process().children(recursive=True) if "CPUWorker" in " ".join(own.cmdline()))
        return sum(sum(own.cpu_times()[:2]) for own in processes)

    def on_step(step: int, metrics: dict[str, float]) -> None:
        assert metrics["train/loss"] == 1, "the trainers did not get every token"
        if workers := run.rollouts._runner.workers:
            scored = others()
            futures.wait(workers._writes)
            found["scoring"], found["writing"] = scored - found.get("others", 0), others() - scored
        if step == 1:
            found.update(others=others(), resident=resident("VmRSS"), start=time.monotonic(), watch=Watch())
            return
        found["seconds"], found["memory"] = found.pop("watch").read()
        found["wall"] = time.monotonic() - found["start"]
        idle = Watch()
        time.sleep(IDLE_S)
        found["idle"] = idle.read()[0] / IDLE_S * found["wall"]
        raise Measured

    console.quiet, found = True, {}
    with tempfile.TemporaryDirectory() as folder:
        prompts = (" ".join(random.choices(["one", "two", "red", "cat"], k=450)) for _ in range(3 * SAMPLES // GROUP))
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
        recipe = {
            "grpo": {"num_prompts_per_step": SAMPLES // GROUP, "num_generations_per_prompt": GROUP},
            "policy": {
                "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "hf_config_overrides": {"max_position_embeddings": tokens},
                "trainer": "benchmarks.driver.BACKEND",
                "max_total_sequence_length": tokens,
                "sequence_packing": {"train_mb_tokens": max(tokens, 16384)},
                "generation": {"colocated": {"enabled": False, "resources": {"gpus_per_node": ENGINES}}},
            },
            "data": {"train": {"data_path": f"{folder}/rows.jsonl", "env_name": "format"}},
            "cluster": {"device": "cpu", "gpus_per_node": trainers + ENGINES, "rollout_workers": rollout_workers},
            "logger": {"log_dir": folder, "profile": {"peak_tflops": 1}},
        }
        Path(folder, "recipe.yaml").write_text(json.dumps(recipe))
        loaded = load_recipe(Path(folder, "recipe.yaml"), [], GRPORecipe)
        with suppress(Measured), StandInRun(loaded, on_step=on_step) as run:
            run.train(train)
    return found


def main() -> None:
    for case in sys.argv[1:] or ["4096:0:8", "4096:1:8", "4096:1:2", "32768:2:8"]:
        tokens, workers, trainers = map(int, case.split(":"))
        own = fresh(measure, tokens, workers, trainers)
        print(
            f"{tokens:,} tokens, {workers} rollout worker(s), {trainers} trainers: "
            f"the driver takes {own['seconds']:.2f} s "
            f"({own['idle']:.2f} s if idle) in {own['wall']:.0f} s, and {1000 * own['memory']:.0f} MB more than its "
            f"{1000 * own['resident']:.0f}. Rollout workers score for {own.get('scoring', 0):.0f} s "
            f"and write for {own.get('writing', 0):.0f} s.",
            flush=True,
        )


if __name__ == "__main__":
    from benchmarks.driver import main  # so that workers can import these classes by name

    main()
