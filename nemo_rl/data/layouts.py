"""Works out from a file's columns which of them holds what, and reads its rows by that."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.messages import Message, as_structure, as_text, as_tools, as_turns
from nemo_rl.data.readers.rows import BadRow, Row, fold, show

# The usual names of each column, the likeliest first.
CHAT = ("messages", "conversations", "conversation", "chat")
PROMPT = ("prompt", "instruction", "input", "question", "problem", "query")
REPLY = ("output", "completion", "response", "solution", "answer", "target", "chosen")
ANSWER = ("ground_truth", "output", "answer", "expected_answer", "final_answer", "solution", "completion", "response")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred")
USUAL_NAMES = frozenset(CHAT + PROMPT + REPLY + ANSWER + CHOSEN + REJECTED + ("context", "completions", "system"))

_FINAL_ANSWER = re.compile(r"####\s*(-?[\d.,/]+)\s*\Z")


@dataclass(slots=True)
class Sample:
    """A row, whatever its layout."""

    context: list[Message]
    replies: list[list[Message]]
    """The turns that may be trained on: none for a prompt, one list for a conversation, chosen and rejected for a pair."""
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
        return f"{self.name}: {', '.join(parts)}" + (
            ", no answers" if self.kind == "prompt" and not self.answer else ""
        )

    def read(self, row: Row) -> Sample:
        context, tools = self._context(row), self._tools(row)
        if self.kind == "pair":
            sample = Sample(*self._pair(row, context), tools)
        elif self.kind == "prompt":
            sample = self._prompt(row, context, tools)
        elif self.answer:
            reply = as_turns(_required(row, self.answer), "assistant", self.answer)
            sample = Sample(context, [_after(context, reply)], tools)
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
        truth = turns.pop()["content"] if turns[-1]["role"] == "assistant" else None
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
        raw = row.get(self.prompt) if self.prompt else None
        if isinstance(raw, str) and raw.endswith("\n\nAssistant:"):  # The space belongs to the transcript.
            cells = [(column, cell.removeprefix(" ") if isinstance(cell, str) else cell) for column, cell in cells]
        chosen, rejected = (as_turns(cell, "assistant", column) for column, cell in cells)
        if not chosen or not rejected:
            raise BadRow("a reply holds no messages")
        if chosen[0]["role"] in ("system", "user") and rejected[0]["role"] in ("system", "user"):
            # Each side repeats the prompt, so a separate prompt adds nothing, unless it is the turns before.
            earlier = context if context and context[-1]["role"] in ("assistant", "system") else []
            chosen, rejected = earlier + _after(earlier, chosen), earlier + _after(earlier, rejected)
            shared = 0
            while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
                shared += 1
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
        return (context, [chosen, rejected]) if context else _split_texts(chosen, rejected)


class Columns:
    """A file's column names, matched regardless of case."""

    def __init__(self, names: Iterable[str], config: DatasetConfig, key: str) -> None:
        self.names, self._config, self._key = list(dict.fromkeys(names)), config, key

    def find(self, *usual: str) -> str | None:
        for name in usual:
            matches = [name] if name in self.names else [found for found in self.names if fold(found) == fold(name)]
            if len(matches) > 1:
                raise BadRow(f"both `{matches[0]}` and `{matches[1]}` could be the column `{name}`; rename one")
            if matches:
                return matches[0]
        return None

    def given(self, *settings: str) -> str | None:
        """The column that the recipe names under the first of `settings` that is set."""
        for setting in settings:
            if name := getattr(self._config, setting):
                if found := self.find(name):
                    return found
                raise BadRow(f"{self._key}.{setting}={name}, but the columns are {self}")
        return None

    def missing(self, what: str, *settings: str) -> BadRow:
        keys = " and ".join(f"{self._key}.{setting}" for setting in settings)
        return BadRow(f"cannot tell which of the columns {self} holds {what}; set {keys}")

    def __str__(self) -> str:
        return ", ".join(f"`{name[:40]}`" for name in self.names[:20]) or "(none)"


def recognise(columns: Columns, kind: Kind, first: Row) -> Layout:
    """The layout of a file with these columns and this first row."""
    parts = _prompt_columns(columns, kind)
    parts["system"] = columns.given("system_key") or columns.find("system", "system_prompt")
    parts["tools"] = columns.given("tool_key") or columns.find("tools", "functions")
    chat, prompt = parts.get("chat"), parts.get("prompt")
    name = "prompt/completion"
    if chat:
        name = "ShareGPT" if re.search(r"""['"]from['"]: """, str(first.get(chat))) else "OpenAI messages"
    elif prompt and fold(prompt) == "instruction":
        name = "Alpaca"

    if kind == "pair":
        parts["chosen"] = columns.given("chosen_key") or columns.find(*CHOSEN)
        parts["rejected"] = columns.given("rejected_key") or columns.find(*REJECTED)
        if parts["chosen"] and parts["rejected"]:
            plain = name == "prompt/completion"
            return Layout("chosen/rejected" if plain else f"{name} with chosen/rejected", kind, **parts)
        if ranked := columns.find("completions"):
            parts |= {"chosen": None, "rejected": None, "ranked": ranked}
            return Layout("ranked completions", kind, **parts)
        raise columns.missing("the better and the worse reply", "chosen_key", "rejected_key")

    answer = columns.given("output_key")
    if kind == "prompt":
        if not answer and (answer := columns.find("reward_model")):
            name = "verl"
        answer = answer or columns.find(*ANSWER, "target", "label")
    elif not answer:
        # Beside whole conversations, a column such as `answer` or `solution` repeats their last turn.
        answer = columns.find(*CHOSEN) if chat else columns.find(*REPLY, *CHOSEN, "ground_truth")
        if not answer and not chat:
            raise columns.missing("the reply", "output_key")
    if not chat and not prompt and not (kind == "conversation" and fold(answer) in CHOSEN):
        raise columns.missing("the prompt", "input_key")
    return Layout(name, kind, answer=answer, **parts)


def _prompt_columns(columns: Columns, kind: Kind) -> dict[str, str | None]:
    if chat := columns.given("chat_key"):
        return {"chat": chat}
    settings = ("prompt_key", "input_key") if kind == "pair" else ("input_key", "prompt_key")
    if prompt := columns.given(*settings):
        return {"prompt": prompt}
    if (chat := columns.find(*CHAT)) and not (kind == "pair" and columns.find("prompt")):
        return {"chat": chat}
    found = {name: column for name in PROMPT if (column := columns.find(name))}
    if "instruction" in found and found.keys() <= {"instruction", "input"}:
        extra = found.get("input") or columns.find("context")
        return {"prompt": found["instruction"], "context": extra, "history": columns.find("history")}
    if "input" in found and "instruction" not in found and columns.find("output"):
        return {"prompt": found["input"]}
    if "prompt" in found:
        return {"prompt": found["prompt"]}
    if len(found) > 1:
        raise columns.missing("the prompt", settings[0])
    if found:
        return {"prompt": next(iter(found.values())), "context": columns.find("context")}
    return {"prompt": columns.find("context")}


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


def _after(context: list[Message], turns: list[Message]) -> list[Message]:
    """`turns` without the context, if they repeat it."""
    if not turns:
        raise BadRow("the reply holds no messages")
    if turns[0]["role"] in ("system", "user") and context and context[-1]["role"] == "user":
        first_reply = next((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), len(turns))
        shared = len(context) if turns[: len(context)] == context else first_reply
        context[:] = turns[:shared]
        return turns[shared:]
    return turns[len(context) :] if turns[: len(context)] == context else turns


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
    words = [re.findall(r"\s*\S+", text) for text in texts]
    shared = 0
    while shared < min(map(len, words)) - 1 and words[0][shared] == words[1][shared]:
        shared += 1
    if not shared or len(chosen) > 1 or len(rejected) > 1:
        raise BadRow("there is no prompt column, and the replies do not begin with a shared prompt; set `prompt_key`")
    prompt = "".join(words[0][:shared])
    replies = [[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts]
    return [{"role": "user", "content": prompt}], replies
