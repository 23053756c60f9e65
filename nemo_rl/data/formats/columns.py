"""Parses a row into messages, using a column map that says which column holds the prompt, the reply and so on."""

import re
from dataclasses import dataclass, fields
from typing import Any

from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.formats.answers import answer_text
from nemo_rl.data.formats.messages import (
    Message,
    as_label,
    as_structure,
    as_text,
    as_tools,
    as_turns,
    common_length,
    decoded,
)
from nemo_rl.data.readers.rows import BadRow, Row, fold, show


@dataclass(slots=True)
class ParsedRow:
    """A row parsed into messages, in one form for every data format. `context` is never trained on."""

    context: list[Message]
    replies: list[list[Message]]
    """The messages that may be trained on: no list for a prompt, one for a conversation and two for a pair."""
    tools: list[dict[str, Any]] | None
    ground_truth: str | None = None
    steps: tuple[str, ...] = ()
    """The steps of a labelled solution, which has these in place of `replies`."""
    labels: tuple[bool, ...] = ()
    """Whether each step is right, each reply of a safety pair is harmless, or a labelled completion is good."""
    text: str | None = None
    """A document of plain text, which has no messages."""

    @property
    def messages(self) -> list[Message]:
        return sum(self.replies, self.context)

    @property
    def has_system(self) -> bool:
        return (self.context or self.replies[0])[0]["role"] == "system"


@dataclass(frozen=True, slots=True)
class ColumnMap:
    """A column map: for each role, such as `prompt` or `chosen`, the name of the column that holds it, if any.

    `name` is the format's name in messages, such as "Alpaca". `recognise` builds the map from a file's columns.
    """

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
    label: str | None = None
    """The column in which KTO data marks a reply as good or bad."""
    chosen_label: str | None = None
    rejected_label: str | None = None
    steps: str | None = None
    labels: str | None = None
    text: str | None = None
    cells: bool = False
    """Whether every value is text, as in CSV, so that a string may be a serialised list of messages."""
    optional_answer: bool = False
    """Whether a prompt with no answer is kept, because its reward does not need one."""

    @property
    def columns(self) -> dict[str, str]:
        """The name of each column that is used, by its role."""
        return {part.name: name for part in fields(self)[2:] if isinstance(name := getattr(self, part.name), str)}

    def __str__(self) -> str:
        parts = [f"{part} in `{column}`" for part, column in self.columns.items()]
        unanswered = self.kind == "prompt" and not self.answer and not self.chat
        return f"{self.name}: {', '.join(parts)}{', no answers' * unanswered}"

    def read(self, row: Row) -> ParsedRow:
        """Parse a row. Raise `BadRow` if it is malformed, and `Unusable` if it is to be dropped."""
        if self.text:
            return ParsedRow([], [], None, text=as_text(_required(row, self.text), self.text))
        labelled = self.label if self.kind == "labelled completion" else None
        if self.label and not labelled and str(_optional(row, self.label)).strip().lower() in ("false", "0"):
            raise Unusable(f"`{self.label}` marks the reply as bad")
        context, tools = self._context(row), self._tools(row)
        if self.kind == "pair":
            sample = ParsedRow(*self._pair(row, context), tools, labels=self._safety(row))
        elif self.steps and self.labels:
            steps, labels = _labelled_steps(row, self.steps, self.labels)
            sample = ParsedRow(context, [], tools, steps=steps, labels=labels)
        elif self.kind == "prompt":
            sample = self._prompt(row, context, tools)
        elif self.answer:
            whole = _join_turns(context, self._reply(row, _required(row, self.answer), self.answer, context))
            start = len(context) if whole[: len(context)] == context and len(whole) > len(context) else 0
            sample = ParsedRow(whole[:start], [whole[start:]], tools)
        else:
            start = len(context) - 1 if labelled else 0  # a label judges the last reply
            sample = ParsedRow(context[:start], [context[start:]], tools)
        if labelled:
            sample.labels = (as_label(_required(row, labelled), labelled),)
        if self.system and (system := _optional(row, self.system)) and not sample.has_system:
            sample.context.insert(0, {"role": "system", "content": as_text(system, self.system)})
        return sample

    def _context(self, row: Row) -> list[Message]:
        if self.chat:
            turns = as_turns(as_structure(_required(row, self.chat), self.chat), "user", self.chat)
        elif self.prompt:
            turns = as_turns(self._decoded(_required(row, self.prompt), "user"), "user", self.prompt)
        else:
            return []
        if not turns:
            raise BadRow(f"`{self.chat or self.prompt}` holds no messages")
        if self.context and (extra := _optional(row, self.context)) not in (None, ""):
            extra, asked = as_text(extra, self.context), turns[-1]["content"]
            if fold(self.context) == "input" or extra.strip() not in asked:  # A prompt may quote its passage already.
                turns[-1] = turns[-1] | {"content": f"{asked}\n\n{extra}"}
        if self.history and (history := _optional(row, self.history)):
            turns = _history(as_structure(history, self.history), self.history) + turns
        return turns

    def _decoded(self, cell: Any, role: str) -> Any:
        return decoded(cell, role, single=bool(self.chat)) if self.cells and isinstance(cell, str) else cell

    def _tools(self, row: Row) -> list[dict[str, Any]] | None:
        if self.tools:
            return as_tools(_optional(row, self.tools), self.tools)
        request = row.get(self.prompt) if self.prompt else None  # OpenAI's preference layout keeps them in `input`.
        request = self._decoded(request, "user")
        return as_tools(request.get("tools"), "tools") if isinstance(request, dict) else None

    def _prompt(self, row: Row, turns: list[Message], tools: list[dict[str, Any]] | None) -> ParsedRow:
        truth = (turns.pop()["content"] or None) if turns[-1]["role"] == "assistant" else None
        if not turns:
            raise BadRow("there is no message before the assistant's")
        if self.answer:
            try:
                truth = _ground_truth(_required(row, self.answer), self.answer)
            except (_Missing, Unusable):
                if not self.optional_answer:
                    raise
                truth = None
        return ParsedRow(turns, [], tools, answer_text(truth))

    def _pair(self, row: Row, context: list[Message]) -> tuple[list[Message], list[list[Message]]]:
        if self.ranked:
            cells = [(self.ranked, reply) for reply in _best_and_worst(_required(row, self.ranked), self.ranked)]
        else:
            cells = [(column, _required(row, column)) for column in (self.chosen, self.rejected) if column]
        chosen, rejected = (self._reply(row, cell, column, context) for column, cell in cells)
        if chosen == rejected:
            raise Unusable("the two replies are the same")
        if not (_starts_conversation(chosen) or _starts_conversation(rejected)):
            if not context:
                return _split_texts(chosen, rejected)
            return context, _without_prompt(context[-1], [chosen, rejected])
        chosen, rejected = _join_turns(context, chosen), _join_turns(context, rejected)
        shared = common_length(chosen[:-1], rejected[:-1])
        return chosen[:shared], [chosen[shared:], rejected[shared:]]

    def _safety(self, row: Row) -> tuple[bool, ...]:
        columns = filter(None, (self.chosen_label, self.rejected_label))
        safe = tuple(as_label(_required(row, column), column) for column in columns)
        if safe == (False, True):
            raise Unusable("the safer reply is labelled harmful, and the other harmless")
        return safe

    def _reply(self, row: Row, cell: Any, column: str, context: list[Message]) -> list[Message]:
        prompt = row.get(self.prompt) if self.prompt else None
        if isinstance(cell, str) and isinstance(prompt, str) and prompt.endswith("\n\nAssistant:"):
            cell = cell.removeprefix(" ")  # The space belongs to the transcript.
        value = self._decoded(cell, "assistant")
        if not (turns := as_turns(value, "assistant", column)):
            raise BadRow(f"`{column}` holds no messages")
        may_be_text = isinstance(value if self.kind == "pair" else cell, str)
        is_dialogue = may_be_text and context and _starts_conversation(turns)
        if is_dialogue and _role_and_text(context[-1]) not in map(_role_and_text, turns):
            return [{"role": "assistant", "content": as_text(cell, column)}]  # A dialogue written as the reply.
        return turns


class AgentColumns(ColumnMap):
    """The column map of rows that an agent reads itself. The whole row stands for the prompt, to tell rows apart."""

    def __str__(self) -> str:
        return "rows for an agent" + (f", answer in `{self.answer}`" if self.answer else "")

    def read(self, row: Row) -> ParsedRow:
        return self._prompt(row, [{"role": "user", "content": repr(row)}], None)


class _Missing(BadRow):
    """A required column is absent from the row, or null."""

    pass


def _optional(row: Row, column: str) -> Any:
    value = row[column] if column in row else next((v for name, v in row.items() if fold(name) == fold(column)), None)
    return value if value == value else None  # pandas writes a missing value as NaN.


def _required(row: Row, column: str) -> Any:
    value = _optional(row, column)
    if value is None:
        raise _Missing(f"the row has no value for `{column}`; fill it in or remove the row")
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
    if not isinstance(value, dict | list):
        return as_text(value, column)
    if (text := answer_text(value)) is None:
        raise Unusable(f"`{column}` is empty")
    return text


def _labelled_steps(row: Row, *columns: str) -> tuple[tuple[str, ...], tuple[bool, ...]]:
    steps, labels = (as_structure(_required(row, column), column) for column in columns)
    if not (isinstance(steps, list) and isinstance(labels, list) and len(steps) == len(labels)):
        raise BadRow(
            f"`{columns[0]}` must be a list of steps, and `{columns[1]}` a list with a label for each, but they are "
            f"{show(steps)} and {show(labels)}"
        )
    texts = tuple(as_text(step, columns[0]).strip() for step in steps)
    if not (texts and all(texts)):
        raise Unusable("the solution has an empty step, or none")
    return texts, tuple(as_label(label, columns[1]) for label in labels)


def _starts_conversation(turns: list[Message]) -> bool:
    return turns[0]["role"] in ("system", "user")


def _role_and_text(turn: Message) -> tuple[str, str]:
    return turn["role"], turn["content"].strip()


def _join_turns(context: list[Message], turns: list[Message]) -> list[Message]:
    """Return the whole conversation, whether `turns` follow the context, repeat all of it or repeat its end."""
    if not context or not _starts_conversation(turns):
        return context + turns
    system = next(([side[0]] for side in (turns, context) if side[0]["role"] == "system"), [])
    context, turns = (side[side[0]["role"] == "system" :] for side in (context, turns))
    before, after = list(map(_role_and_text, context)), list(map(_role_and_text, turns))
    for start, turn in enumerate(before if after else []):
        if turn == after[0] and before[start:] == after[: len(before) - start]:
            return system + context[:start] + turns
    if before[:1] == after[:1] or (before and before[-1] in after[1:] and before[-1][0] == "user"):
        return system + turns
    # A last question that the replies word differently gives way to theirs.
    return system + (context[:-1] if context and context[-1]["role"] == "user" else context) + turns


def _without_prompt(prompt: Message, replies: list[list[Message]]) -> list[list[Message]]:
    """Strip the prompt from the start of both replies, if both repeat it up to a word boundary and then go on."""
    start, rests = prompt["content"].rstrip(), []
    for first, *others in replies:
        rest = first["content"].removeprefix(start)
        if rest == first["content"] or not rest.strip() or (start[-1] + rest[0]).isalnum():
            return replies
        rests.append([first | {"content": rest.removeprefix(prompt["content"][len(start) :])}, *others])
    return rests


def _history(history: Any, column: str) -> list[Message]:
    """Parse Alpaca's `history`, which holds the earlier turns as [question, reply] pairs."""
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return as_turns(history, "user", column)
    return [
        {"role": role, "content": as_text(content, column)}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _best_and_worst(value: Any, column: str) -> list[Any]:
    """Return NeMo-RL's two ranked `completions` as [chosen, rejected]. The lower rank is the better."""
    entries = as_structure(value, column)
    if not isinstance(entries, list) or len(entries) != 2:
        raise BadRow(f"`{column}` must hold two ranked completions, but it is {show(value)}")
    if not all(isinstance(e, dict) and isinstance(e.get("rank"), int | float) and "completion" in e for e in entries):
        raise BadRow(f"each of `{column}` needs a numeric `rank` and a `completion`")
    if entries[0]["rank"] == entries[1]["rank"]:
        raise Unusable("neither reply is preferred")
    return [entry["completion"] for entry in sorted(entries, key=lambda entry: entry["rank"])]


def _split_texts(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Split a pair of plain texts that has no prompt column. The words that both begin with become the prompt."""
    texts = chosen[0]["content"], rejected[0]["content"]
    words = [re.findall(r"\s*\S+", text.rstrip()) for text in texts]
    shared = common_length(words[0][:-1], words[1][:-1])
    if not shared or len(chosen) > 1 or len(rejected) > 1:
        raise BadRow("there is no prompt column, and the replies do not begin with a shared prompt; set `prompt_key`")
    prompt = "".join(words[0][:shared])
    replies = [[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts]
    return [{"role": "user", "content": prompt}], replies
