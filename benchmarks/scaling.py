"""How time and memory grow with the size of a step.

    uv run benchmarks/scaling.py [driver] [worker] [head]

driver: GRPO steps of 512 and 5,120 samples of 4,096 tokens, on 64 stand-in workers that answer at once.
worker: SFT steps of 16 and 160 samples on a small random Llama, under one token budget.
head:   log-probs and their gradient for 8,192 tokens, with a vocabulary of 150,000 and a hidden size of 576.

Each measurement has a process of its own. Memory is the rise of its peak resident set. Times are CPU seconds.
Sizes that are compared take turns for three rounds, and the median counts.
"""

import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.memory import fresh, save_model
from benchmarks.sides import random_rewards
from nemo_rl.cluster.quiet import silence_libraries

TOKENS, GROUP, WORKERS, ROUNDS = 4096, 16, 64, 3


def resident(field: str) -> float:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e9


class Watch:
    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        self._memory, self._start = resident("VmRSS"), time.process_time()

    def read(self) -> tuple[float, float]:
        return time.process_time() - self._start, resident("VmHWM") - self._memory


class StandIn:
    """A worker group, each of its objects and an engine. Arguments are serialised, as they would be for Ray."""

    size, device_type, store, local = WORKERS, "cpu", None, None

    def create(self, *_: Any) -> "StandIn":
        return self

    def call(self, method: str, *args: Any) -> list[Any]:
        return [{"step": (1.0, 1e-6), "rate": 1.0}.get(method)] * self.size

    def scatter(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        import torch

        from nemo_rl.cluster.actors import serialization
        from nemo_rl.training.spec import Inference

        self.sent = [serialization.pack(own) for own in args]
        if method == "forward_backward":
            return [{("loss", "tokens"): 0.0}] * self.size
        names = ("logprobs", "unfiltered_logprobs")
        return [[Inference({n: torch.zeros(len(m.batch.mask)) for n in names}, []) for m in own[0]] for own in args]

    def generate(self, requests: Sequence[Any], sampling: Any) -> list[list[Any]]:
        import numpy as np

        from nemo_rl.generation.interface import Completion

        draw = np.random.default_rng(0)

        def sample(tokens: int) -> Completion:
            return Completion(draw.integers(9, 49000, tokens).tolist(), (-draw.random(tokens)).tolist(), "length")

        return [[sample(request.max_new_tokens) for _ in request.seeds] for request in requests]

    def load_weights(self, weights: Any) -> None: ...

    def sleep(self) -> bool:
        return False


def driver(samples: int) -> tuple[float, float]:
    silence_libraries()
    from nemo_rl.algorithms.grpo import train
    from nemo_rl.cluster.actors import serialization  # noqa: F401, so that importing Ray is not timed
    from nemo_rl.cluster.interface import Cluster
    from nemo_rl.config.loading import load_recipe
    from nemo_rl.config.schema.recipe import GRPORecipe
    from nemo_rl.metrics import Step
    from nemo_rl.run.launch import Run
    from nemo_rl.run.loop import Steps
    from nemo_rl.run.terminal import console

    class StandInRun(Run):
        cluster = cached_property(lambda _: Cluster(group := StandIn(), group))
        generator = StandIn()

    class WatchedSteps(Steps):
        def __iter__(self) -> Iterator[Step]:
            steps = super().__iter__()
            step, watch = next(steps), Watch()
            yield step
            next(steps)  # the logs are written
            found.append(watch.read())

    console.quiet, found = True, []
    with tempfile.TemporaryDirectory() as folder:
        prompts = (" ".join(random.choices(["one", "two", "red", "cat"], k=480)) for _ in range(2 * samples // GROUP))
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
        recipe = {
            "grpo": {"num_prompts_per_step": samples // GROUP, "num_generations_per_prompt": GROUP},
            "policy": {
                "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "max_total_sequence_length": TOKENS,
                "train_micro_batch_size": 4,
            },
            "data": {"train": {"data_path": f"{folder}/rows.jsonl"}},
            "env": {"math": {"reward_function": f"{random_rewards.__code__.co_filename}:random_rewards"}},
            "logger": {"log_dir": folder},
        }
        Path(folder, "recipe.yaml").write_text(json.dumps(recipe))
        with StandInRun(load_recipe(Path(folder, "recipe.yaml"), [], GRPORecipe)) as run:
            run.steps = WatchedSteps(**vars(run.steps))
            run.train(train)
    return found[0]


def worker(samples: int) -> tuple[float, float]:
    silence_libraries()
    import torch

    from nemo_rl.batch import Batch
    from nemo_rl.cluster.local import LocalGroup
    from nemo_rl.config.schema.policy import PolicyConfig
    from nemo_rl.objectives.supervised import NLLLoss
    from nemo_rl.training.trainer import build_trainer

    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 4096})
        trainer = build_trainer(PolicyConfig(model_name=folder, max_total_sequence_length=2048), LocalGroup("cpu"))
        batch = Batch.from_lists(torch.randint(4096, (samples, 256)).tolist(), [[False] + [True] * 255] * samples)
        first = Watch()
        trainer.train(batch.select(range(16)), NLLLoss())
        start = time.process_time()
        trainer.train(batch, NLLLoss())
        return time.process_time() - start, first.read()[1]


def head(tokens: int) -> tuple[float, float]:
    silence_libraries()
    import torch

    from nemo_rl.objectives.interface import TokenLogprobs
    from nemo_rl.training.heads.logprobs import Vocabulary, token_logprobs

    hidden, weight = torch.randn(tokens, 576, requires_grad=True), torch.nn.Parameter(torch.randn(150_000, 576) / 24)
    targets, watch = torch.randint(len(weight), (tokens,)), Watch()
    token_logprobs(hidden, weight, None, targets, Vocabulary(len(weight)), TokenLogprobs())["logprobs"].sum().backward()
    seconds, memory = watch.read()
    return seconds, memory - weight.nbytes / 1e9  # less its gradient


def main() -> None:
    plans = {"driver": (driver, [512, 5120]), "worker": (worker, [16, 160]), "head": (head, [8192])}
    for name in sys.argv[1:] or plans:
        function, sizes = plans[name]
        rounds = [[fresh(function, size) for size in sizes] for _ in range(ROUNDS if len(sizes) > 1 else 1)]
        found = [median_low(own) for own in zip(*rounds, strict=True)]
        for size, (seconds, memory) in zip(sizes, found, strict=True):
            print(f"{name} at {size}: {seconds:.2f} s ({seconds / found[0][0]:.1f}×), {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
