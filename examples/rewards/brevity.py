"""A reward function: the right number, in as few tokens as possible.

env:
  brevity:
    reward_function: examples/rewards/brevity.py:right_and_brief
    reward_input: messages
data:
  default:
    env_name: brevity
"""

import re


def right_and_brief(
    completions: list[list[dict[str, str]]], completion_ids: list[list[int]], ground_truth: list[str], **_: object
) -> list[float | None]:
    rewards = []
    for completion, ids, reference in zip(completions, completion_ids, ground_truth, strict=True):
        expected = last_integer(str(reference))
        if expected is None:
            rewards.append(None)  # counted as a failure, and left out of the group's baseline
        elif last_integer(completion[0]["content"]) == expected:
            rewards.append(1 - min(len(ids), 500) / 1000)
        else:
            rewards.append(0.0)
    return rewards


def last_integer(text: str) -> str | None:
    integers = re.findall(r"-?\d+", text.replace(",", ""))
    return integers[-1] if integers else None
