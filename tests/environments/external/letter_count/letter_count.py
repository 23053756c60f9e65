"""A taskset on verifiers' public API. It writes down the reward that verifiers gives to each episode."""

import json
import os

import verifiers.v1 as vf
from verifiers.v1.envs.single_agent import SingleAgentEnv


class Shout(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "text"

    @vf.tool
    def shout(self, text: str) -> str:
        """Return the text in capitals."""
        return text.upper()


class Data(vf.TaskData):
    bonus: float


class Task(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def letters(self, trace: vf.Trace) -> float:
        if trace.last_reply == "crash":
            raise ValueError("the reward has a bug")
        return sum(ord(letter) % 32 for letter in trace.last_reply if letter.isascii() and letter.isalpha())

    @vf.reward(weight=2)
    async def bonus(self) -> float:
        return self.data.bonus


class Config(vf.TasksetConfig):
    with_tool: bool = False


class Letters(vf.Taskset[Task, Config]):
    def load(self):
        return [Task(Data(prompt=f"Write {n}.", bonus=n / 8), self.config.task) for n in range(4)]

    @classmethod
    def toolsets(cls, config):
        return [Shout(vf.ToolsetConfig())] if config.with_tool else []


class Recorded(SingleAgentEnv):
    async def finalize(self, task, episode):
        with open(os.environ.get("LETTER_COUNT_LOG", os.devnull), "a") as log:
            for trace in episode.traces:
                print(json.dumps([task.data.prompt, trace.last_reply, trace.reward]), file=log)


__all__ = ["Letters", "Recorded"]

if __name__ == "__main__":
    Shout.run()
