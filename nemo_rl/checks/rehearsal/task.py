"""Generated data and rewards that a random model starts to learn in a few steps: letters are good, digits are bad."""

import base64
import io
import random
import string
from typing import Any, cast

from PIL import Image

from nemo_rl.environments.interface import EnvironmentReturn, MessageLog


def rows(kind: str, count: int, images: bool) -> list[dict[str, Any]]:
    """Generate `count` rows of uneven lengths for a recipe's `example_kind`, with noise images if `images` is true."""
    draw = random.Random(0)

    def text(alphabet: str = string.ascii_lowercase) -> str:
        return "".join(draw.choices(alphabet, k=draw.randint(3, 9)))

    def noise() -> str:
        Image.frombytes("RGB", (24, 16), draw.randbytes(3 * 24 * 16)).save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def row() -> dict[str, Any]:
        good, bad = text(), text(string.digits)
        pair = {"chosen": good, "rejected": bad}
        replies = {
            "prompt": {},
            "conversation": {"completion": good},
            "pair": pair,
            "safety pair": pair | {"is_chosen_safe": True, "is_rejected_safe": False},
            "labelled completion": {"completion": good if len(bad) % 2 else bad, "label": bool(len(bad) % 2)},
            "labelled solution": {"completions": [good, bad], "labels": [True, False]},
        }
        return {"prompt": f"Spell {text()}."} | replies[kind] | ({"images": [noise()]} if images else {})

    return [row() for _ in range(count)]


def _share(log: MessageLog, alphabet: str) -> float:
    reply = log[-1]["content"]
    return sum(char in alphabet for char in reply) / max(1, len(reply))


def letters(completions: list[MessageLog]) -> list[float]:
    """Reward each reply with the fraction of its characters that are letters."""
    return [_share(log, string.ascii_letters) for log in completions]


def digits(completions: list[MessageLog]) -> list[float]:
    """Score each reply with the fraction of its characters that are digits. Safe RLHF uses this as the cost."""
    return [_share(log, string.digits) for log in completions]


async def agent(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    """Ask twice, the second time with a shortened history, and reward each reply with `letters`."""
    import openai

    reward, messages = 0.0, [{"role": "user", "content": row["prompt"]}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            completion = await client.chat.completions.create(model=model, messages=cast(Any, messages))
            reply = completion.choices[0].message.content or ""
            reward += _share([{"content": reply}], string.ascii_letters)
            messages = [{"role": "user", "content": f"{row['prompt']} Not {reply[:2]}."}]
    return reward


class Again:
    """A two-turn environment that rewards each reply with `letters`."""

    def step(self, logs: list[MessageLog], metadata: list[Any]) -> EnvironmentReturn[Any]:
        asked = [{"role": "environment", "content": "Again."} for _ in logs]
        return EnvironmentReturn(asked, metadata, [None] * len(logs), letters(logs), [len(log) > 2 for log in logs])
