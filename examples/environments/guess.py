"""A multi-turn game: find a secret number from hints. A game's state is carried from turn to turn in its metadata."""

import random
import re
from typing import Any

from nemo_rl.environments.interface import EnvironmentInterface, EnvironmentReturn, MessageLog

HIGHEST = 7
"""Halving the range finds any secret in three guesses."""


def games() -> list[dict[str, Any]]:
    """Generate the dataset. A row's columns become the metadata of its game's first step."""
    draw, prompt = random.Random(0), f"I am thinking of a number from 1 to {HIGHEST}. Guess it. Reply with one number."
    return [{"prompt": prompt, "secret": draw.randint(1, HIGHEST), "low": 1, "high": HIGHEST} for _ in range(1000)]


class Guess(EnvironmentInterface[dict[str, Any]]):
    """The right guess earns 1. A reply with no number, or one that the hints have ruled out, costs `cfg.penalty`."""

    def __init__(self, cfg: dict[str, Any]) -> None:
        self.penalty = cfg.get("penalty", 0.0)

    def step(
        self, message_log_batch: list[MessageLog], metadata: list[dict[str, Any]]
    ) -> EnvironmentReturn[dict[str, Any]]:
        observations, rewards, terminateds = [], [], []
        for log, game in zip(message_log_batch, metadata, strict=True):
            found = re.search(r"[0-9]{1,9}", log[-1]["content"])
            guess = int(found[0]) if found else None
            if guess is None or not game["low"] <= guess <= game["high"]:
                reward = -self.penalty
            else:
                reward = float(guess == game["secret"])
                game |= {"low": guess + 1} if guess < game["secret"] else {"high": guess - 1}
            hint = f"No. It is from {game['low']} to {game['high']}. Reply with one number."
            observations.append({"role": "environment", "content": hint})
            rewards.append(reward)
            terminateds.append(guess == game["secret"])
        return EnvironmentReturn(observations, metadata, [None] * len(rewards), rewards, terminateds)
