"""Reads a row, given which of its columns holds what."""

import json
import re
from dataclasses import dataclass, fields
from typing import Any

from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.messages import Message, as_structure, as_text, as_tools, as_turns
from nemo_rl.data.readers.rows import BadRow, Row, fold, show

_FINAL_ANSWER = re.compile(r"####\s*(-?[\d.,/]+)\s*\Z")


@dataclass(slots=True)
class Sample:
    """A row, whatever its layout."""

    context: list[Message]
    replies: list[list[Message]]
    """What may be trained on: nothing for a prompt, one list for a conversation, and two for a pair."""
    tools: list[dict[str, Any]] | None
    ground_truth: str | None = None


@dataclass(frozen=True, slots=True)
class Layout:
    """The column that plays each part."""

    name: str
    kind: Kind
    chat: str | None = None
    prompt: str | None = None
    context: str | None = None
    """Text that follows the prompt in the user's message: Alpaca's `input`."""
    history: str | None = None
    system: str | None = None
    tools: str | None = None
    answer: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    ranked: str | None = None

    def __str__(self) -> str:
        parts = [f"{part.name} in `{column}`" for part in fields(self)[2:] if (column := getattr(self, part.name))]
        unanswered = self.kind == "prompt" and not self.answer and not self.chat
        return f"{self.name}: {', '.join(parts)}{', no answers' * unanswered}"

    def read(self, row: Row) -> Sample:
        context, tools = self._context(row), self._tools(row)
        if self.kind == "pair":
            sample = Sample(*self._pair(row, context), tools)
        elif self.kind == "prompt":
            sample = self._prompt(row, context, tools)
        elif self.answer:
            whole = _continued(context, self._reply(row, _required(row, self.answer), self.answer))
            start = len(context) if whole[: len(context)] == context and len(whole) > len(context) else 0
            sample = Sample(whole[:start], [whole[start:]], tools)
        else:
            sample = Sample([], [context], tools)
        if self.system and (system := _optional(row, self.system)):
            opening = sample.context or sample.replies[0]
            if opening[0]["role"] != "system":
                sample.context.insert(0, {"role": "system", "content": as_text(system, self.system)})
        return sample

    def _context(self, row: Row) -> list[Message]:
        if self.chat:
            turns = as_turns(as_structure(_required(row, self.chat), self.chat), "user", self.chat)
        elif self.prompt:
            turns = as_turns(_required(row, self.prompt), "user", self.prompt)
        else:
            return []
        if not turns:
            raise BadRow(f"`{self.chat or self.prompt}` holds no messages")
        if self.context and (extra := _optional(row, self.context)) not in (None, ""):
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{as_text(extra, self.context)}"}
        if self.history and (history := _optional(row, self.history)):
            turns = _history(as_structure(history, self.history), self.history) + turns
        return turns

    def _tools(self, row: Row) -> list[dict[str, Any]] | None:
        if self.tools:
            return as_tools(_optional(row, self.tools), self.tools)
        request = row.get(self.prompt) if self.prompt else None  # OpenAI's preference layout keeps them in `input`.
        return as_tools(request.get("tools"), "tools") if isinstance(request, dict) else None

    def _prompt(self, row: Row, turns: list[Message], tools: list[dict[str, Any]] | None) -> Sample:
        truth = (turns.pop()["content"] or None) if turns[-1]["role"] == "assistant" else None
        if not turns:
            raise BadRow("there is no message before the assistant's")
        if self.answer:
            truth = _ground_truth(_required(row, self.answer), self.answer)
        if truth and "####" in truth and (final := _FINAL_ANSWER.search(truth)):
            truth = final[1]
        return Sample(turns, [], tools, truth)

    def _pair(self, row: Row, context: list[Message]) -> tuple[list[Message], list[list[Message]]]:
        if self.ranked:
            cells = [(self.ranked, reply) for reply in _best_and_worst(_required(row, self.ranked), self.ranked)]
        else:
            cells = [(column, _required(row, column)) for column in (self.chosen, self.rejected) if column]
        chosen, rejected = (self._reply(row, cell, column) for column, cell in cells)
        if not (_opens(chosen) or _opens(rejected)):
            return (context, [chosen, rejected]) if context else _split_texts(chosen, rejected)
        chosen, rejected, shared = _continued(context, chosen), _continued(context, rejected), 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        return chosen[:shared], [chosen[shared:], rejected[shared:]]

    def _reply(self, row: Row, cell: Any, column: str) -> list[Message]:
        prompt = row.get(self.prompt) if self.prompt else None
        if isinstance(cell, str) and isinstance(prompt, str) and prompt.endswith("\n\nAssistant:"):
            cell = cell.removeprefix(" ")  # The space belongs to the transcript.
        if turns := as_turns(cell, "assistant", column):
            return turns
        raise BadRow(f"`{column}` holds no messages")


def _optional(row: Row, column: str) -> Any:
    value = row[column] if column in row else next((v for name, v in row.items() if fold(name) == fold(column)), None)
    return value if value == value else None  # pandas writes a missing value as NaN.


def _required(row: Row, column: str) -> Any:
    value = _optional(row, column)
    if value is None:
        raise BadRow(f"the row has no value for `{column}`; fill it in or remove the row")
    if isinstance(value, str) and (not value or value.isspace()):
        raise Unusable(f"`{column}` is empty")
    return value


def _ground_truth(value: Any, column: str) -> str:
    if isinstance(value, str) and fold(column) == "reward_model" and value.lstrip().startswith("{"):
        value = as_structure(value, column)
    if isinstance(value, dict) and fold(column) == "reward_model":
        value = _required(value, "ground_truth")
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]:
        return as_turns(value, "assistant", column)[-1]["content"]
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, column)


def _opens(turns: list[Message]) -> bool:
    return turns[0]["role"] in ("system", "user")


def _continued(context: list[Message], turns: list[Message]) -> list[Message]:
    """The whole conversation, whether `turns` follow the context or repeat it."""
    if not context or not _opens(turns) or (context[-1]["role"] != "user" and context[0] != turns[0]):
        return context + turns
    return context[:1] + turns if context[0]["role"] == "system" != turns[0]["role"] else turns


def _history(history: Any, column: str) -> list[Message]:
    """Alpaca's earlier turns, as [question, reply] pairs."""
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return as_turns(history, "user", column)
    return [
        {"role": role, "content": as_text(content, column)}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _best_and_worst(value: Any, column: str) -> list[Any]:
    """NeMo-RL's `completions`: the lower the rank, the better."""
    entries = as_structure(value, column)
    if not isinstance(entries, list) or len(entries) != 2:
        raise BadRow(f"`{column}` must hold two ranked completions, but it is {show(value)}")
    if not all(isinstance(e, dict) and isinstance(e.get("rank"), int | float) and "completion" in e for e in entries):
        raise BadRow(f"each of `{column}` needs a numeric `rank` and a `completion`")
    if entries[0]["rank"] == entries[1]["rank"]:
        raise Unusable("neither reply is preferred")
    return [entry["completion"] for entry in sorted(entries, key=lambda entry: entry["rank"])]


def _split_texts(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Two plain texts with no prompt: the whole words that they begin with alike are the prompt."""
    texts = chosen[0]["content"], rejected[0]["content"]
    words = [re.findall(r"\s*\S+", text.rstrip()) for text in texts]
    shared = 0
    while shared < min(map(len, words)) - 1 and words[0][shared] == words[1][shared]:
        shared += 1
    if not shared or len(chosen) > 1 or len(rejected) > 1:
        raise BadRow("there is no prompt column, and the replies do not begin with a shared prompt; set `prompt_key`")
    prompt = "".join(words[0][:shared])
    replies = [[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts]
    return [{"role": "user", "content": prompt}], replies
