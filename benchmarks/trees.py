"""The time of a training step on an eight-turn episode: as one tree, and as its eight separate calls.

    uv run benchmarks/trees.py

The episode's template drops the reasoning of earlier turns, as Qwen3's does, so no prompt continues the last reply.
Token ids are random. The learning rate is 0, so that every step must give the same loss and gradient norm.
"""

import argparse
import random
import statistics
import time

import torch

from nemo_rl.batch import Batch
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.quiet import silence_libraries
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.interface import Completion
from nemo_rl.metrics import values
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.rollouts.tree import Call, batch_of_calls
from nemo_rl.training.trainer import build_trainer

MODEL, TURNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
# Tokens in the system prompt with its tools and the task, and then in each turn's three parts.
PROMPT, REASONING, TOOL_CALL, OBSERVATION = 600, 64, 32, 96
AIM = 3


def episode() -> list[Call]:
    draw = random.Random(0)

    def ids(count: int) -> list[int]:
        return [draw.randrange(100, 40_000) for _ in range(count)]

    history, calls = ids(PROMPT), []
    for _ in range(TURNS):
        reply = ids(REASONING + TOOL_CALL)
        calls.append(Call(history, Completion(reply, [0.0] * len(reply), "stop")))
        history = history + reply[REASONING:] + ids(OBSERVATION)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds, calls = parser.parse_args().rounds, episode()
    silence_libraries()
    policy = PolicyConfig.model_validate(
        {
            "model_name": MODEL,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 0.0}},
            "sequence_packing": {"train_mb_tokens": 2400},
        }
    )
    trainer, apart = build_trainer(policy, LocalGroup("cpu")), [[call] for call in calls]
    # Each form is (its batch, whether its samples share their common prefix).
    forms = {
        "One tree": (batch_of_calls([calls], [0]), True),
        "Separate calls": (batch_of_calls(apart, range(TURNS)), False),
        "Separate calls that share the first prompt": (batch_of_calls(apart, [0] * TURNS), True),
    }
    trainer.train(Batch.from_lists([[1] * 128], [[False] + [True] * 127]), NLLLoss())  # compiles the kernels
    seconds: dict[str, list[float]] = {name: [] for name in forms}
    metrics = {}
    for _ in range(rounds):
        for name, (batch, shared) in forms.items():
            policy.share_prefixes = shared
            start = time.process_time()
            metrics[name] = values(trainer.train(batch, NLLLoss()))
            seconds[name].append(time.process_time() - start)

    print(f"{torch.get_num_threads()} threads. The aim for separate calls is {AIM} times the tree's time.\n")
    print("| Form | Tokens in the batch | CPU seconds | Against the tree | Loss | Gradient norm |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, (batch, _) in forms.items():
        ratios = [own / tree for own, tree in zip(seconds[name], seconds["One tree"], strict=True)]
        print(
            f"| {name} | {len(batch.mask):,} | {statistics.median(seconds[name]):.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) "
            f"| {metrics[name]['loss']:.6f} | {metrics[name]['grad_norm']:.6f} |"
        )


if __name__ == "__main__":
    main()
