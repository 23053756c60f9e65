"""An agent on OpenAI's client, which knows nothing of training. It answers, and is then asked for the number alone."""

import re
from typing import Any

from openai import AsyncOpenAI


async def solve(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages: list[Any] = [{"role": "user", "content": row["question"]}]
        first = await client.chat.completions.create(model=model, messages=messages)
        messages += [first.choices[0].message, {"role": "user", "content": "Give only the number."}]
        second = await client.chat.completions.create(model=model, messages=messages)
    return float(re.findall(r"\d+", second.choices[0].message.content or "") == [row["answer"]])
