"""An environment that does on each turn what its row's `script` says."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.environments.interface import EnvironmentReturn


@dataclass
class Place:
    """The driver cannot import this class under the name that it has in the scorer's process."""

    script: list
    turn: int = 0


class Scripted:
    def step(self, logs, metadata):
        return EnvironmentReturn(*map(list, zip(*map(self.one, logs, metadata), strict=True)))

    def one(self, log, place):
        place = Place(place["script"]) if isinstance(place, dict) else place
        line = place.script[place.turn]
        while "after" in line and not Path(line["after"]).exists():
            time.sleep(0.01)
        if "exit" in line:
            os._exit(line["exit"])
        said = line.get("say", "ok").replace("LOG", "|".join(f"{m['role'][0]}={m['content']}" for m in log))
        return (
            line.get("observation", {"role": "environment", "content": said}),
            {"next": Place(place.script, place.turn + 1), "none": None, "lambda": lambda: 0}[line.get("state", "next")],
            line.get("stop"),
            line.get("reward", 0),
            place.turn + 1 == len(place.script),
        )


def rows():
    script = [{"say": "é?", "reward": 1}, {"say": "more", "reward": 2}, {"reward": 4}]
    return [{"prompt": f"Count to {n}.", "script": script} for n in range(8)]


class Varied(Scripted):
    """A reply adds under 1 to the script's reward, so that there is something to learn."""

    def one(self, log, place):
        observation, place, stop, reward, ended = super().one(log, place)
        return observation, place, stop, reward + sum(map(ord, log[-1]["content"])) % 7 / 70, ended
