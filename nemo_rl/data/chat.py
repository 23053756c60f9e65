"""Messages to token ids."""

from typing import Any


class Chat:
    def __init__(self, tokenizer: Any, kwargs: dict[str, Any] | None, data: Any) -> None:
        self._tokenizer, self._kwargs = tokenizer, kwargs or {}

    def prompt(self, messages: list, tools: list | None, limit: int) -> tuple[list[int], bool]:
        text = self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=True, **self._kwargs
        )
        return self._tokenizer(text, add_special_tokens=False)["input_ids"], True
