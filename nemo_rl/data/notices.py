"""Warnings about data that loads, but perhaps not as the recipe's author meant. Each function yields messages."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.formats.columns import ColumnMap, ParsedRow
from nemo_rl.data.formats.messages import decoded
from nemo_rl.data.formats.recognition import ANSWER, CHOSEN, PROMPT, REPLY, Columns
from nemo_rl.data.origins import Origin
from nemo_rl.data.readers.rows import BadRow, Row, Rows, fold

_UNREAD: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "prompt": ("prompts to generate from", ("chosen_key", "rejected_key")),
    "conversation": ("SFT", ("chosen_key", "rejected_key", "env_name")),
    "pair": ("preference pairs", ("output_key", "env_name")),
    "safety pair": ("safety pairs", ("output_key", "env_name")),
    "labelled completion": ("KTO", ("env_name",)),
    "labelled solution": ("labelled steps", ("chosen_key", "rejected_key", "env_name")),
}

# JSON reads the \f of \frac as a form feed. Each such character has its name, and a pattern for the command that it
# begins. Tabs and line breaks are common, so they count only before a known command.
_ESCAPES = {
    "\a": ("a bell", re.compile(r"(\a[a-z]+)")),
    "\b": ("a backspace", re.compile(r"(\x08[a-z]+)")),
    "\f": ("a form feed", re.compile(r"(\f[a-z]+)")),
    "\v": ("a vertical tab", re.compile(r"(\v[a-z]+)")),
    "\r": ("a carriage return", re.compile(r"(\r[a-z]+)")),
    "\t": ("a tab", re.compile(r"(\t(?:imes|heta|frac|ilde|riangle|herefore|ext[a-z]{0,2}(?=\{)))(?![a-z])")),
    "\n": ("a line break", re.compile(r"(\n(?:abla|otin|ewline|leq|geq|eq(?![_(.]| =)))(?![a-z])")),
}
# These may also begin a line of prose or code, so they count only between dollar signs.
_SHORT_LATEX = re.compile(r"\$[^$\t\n]{0,80}+(\t(?:anh?|au|op?|ext)|\n(?:eg?|u|ot|mid))(?![A-Za-z.):])[^$\n]{0,80}+\$")
_LETTERS = str.maketrans("\a\b\f\v\r\t\n", "abfvrtn")


def ignored_keys(origin: Origin, kind: Kind, *, for_agent: bool = False) -> Iterator[str]:
    """Warn about each key of a dataset that is set but has no effect."""
    config, (purpose, unread) = origin.config, _UNREAD[kind]
    reasons = dict.fromkeys(unread, f"for {purpose}")
    if kind != "conversation":
        reasons["text_key"] = f"for {purpose}"
    order = ("chat_key", "prompt_key", "input_key") if "pair" in kind else ("chat_key", "input_key", "prompt_key")
    given = [setting for setting in order if getattr(config, setting)]
    reasons |= {name: f"beside {given[0]}" for name in given if getattr(config, name) != getattr(config, given[0])}
    if for_agent:
        unread = (*order, "system_key", "tool_key", "image_key", "prompt_file", "system_prompt_file")
        reasons |= dict.fromkeys(unread, "on an agent, which writes its own prompts from the row")
    if not origin.has_splits:
        reasons |= dict.fromkeys(("split", "subset"), "without a folder or a Hub dataset to choose from")
    if not origin.files and not origin.hub:
        reasons["encoding"] = "on rows that code makes"
    if config.task_config and not (origin.named and origin.named.tasks):
        reasons["task_config"] = "except on reasoning_gym"
    if not origin.validating and not config.split_validation_size:
        reasons |= dict.fromkeys(("seed", "name"), "without split_validation_size")
    for name, reason in reasons.items():
        if (value := getattr(config, name)) != type(config).model_fields[name].default:
            yield f"{origin.key}.{name}={value} has no effect {reason}"


def ignored_by_plain_text(config: DatasetConfig, key: str) -> Iterator[str]:
    """Warn about each key that is set, but applies only to conversations."""
    for name in ("prompt_file", "system_prompt_file", "input_key", "chat_key", "system_key", "tool_key"):
        if value := getattr(config, name):
            yield f"{key}.{name}={value} has no effect on plain text"


def data_section_warnings(data: DataConfig, kind: Kind) -> Iterator[str]:
    """Warn about keys of `data` that have no effect, and about prompt files that only training has."""
    if kind == "prompt" and data.add_eos:
        yield "data.add_eos=true has no effect for prompts to generate from"
    if kind == "prompt" and not data.add_generation_prompt:
        yield "data.add_generation_prompt=false has no effect for prompts to generate from"
    if kind != "labelled solution" and data.step_separator != "\n":
        yield "data.step_separator has no effect unless rm.objective=process"
    for name in ("prompt_file", "system_prompt_file"):
        if any(getattr(config, name) for config in data.datasets("train").values()):
            for key, config in data.datasets("validation").items():
                if not getattr(config, name):
                    yield f"Training has a {name} and {key} has none; to give it to both, set data.default.{name}"


def ambiguous_answers(layout: ColumnMap, columns: Columns, key: str) -> Iterator[str]:
    """Warn if another column could have been taken for the answer."""
    usual = (*ANSWER, "target", "label") if layout.kind == "prompt" else (*REPLY, *CHOSEN, "ground_truth", "label")
    others = [name for name in columns.names if fold(name) in usual and name not in layout.columns.values()]
    if layout.answer and others:
        what = "answer" if layout.kind == "prompt" else "reply"
        yield f"{key}: the {what} is read from `{layout.answer}`, not `{others[0]}`; set {key}.output_key to choose"


def unused_text(layout: ColumnMap, columns: Columns, rows: Iterable[Row], key: str) -> Iterator[str]:
    """Warn about a column whose name suggests that it is part of the prompt, but that the model never sees."""
    usual, used = (*PROMPT, "context", "passage"), layout.columns.values()
    unused = [name for name in columns.names if fold(name) in usual and name not in used]
    for row in rows if unused else ():
        try:
            sample = layout.read(row)
        except (BadRow, Unusable):
            continue
        seen = "\n".join(turn["content"] for turn in sample.messages)
        for name in list(unused):
            value = row.get(name)
            if value.strip() not in seen if isinstance(value, str) else value and fold(name) == "context":
                unused.remove(name)
                yield (
                    f"{key}: the column `{name}` is filled, but the model does not see it; if it belongs to the "
                    f"prompt, join it to `{layout.chat or layout.prompt or layout.chosen or layout.answer}`, "
                    f"or set {key}.system_key={name}"
                )


def messages_as_text(layout: ColumnMap, first: Row, key: str) -> Iterator[str]:
    """Warn about a string that holds serialised messages. Outside CSV, it is used as plain text."""
    for name in () if layout.cells else (layout.prompt, layout.chosen):
        if name and isinstance(value := first.get(name), str) and decoded(value, "user") is not value:
            yield f"{key}: `{name}` is a string that spells out messages, and is used as text; save messages as a list"


class SuspectText:
    """Counts the rows whose text is probably not what its author meant, and keeps the first of each kind.

    `special` lists the names of the tokenizer's special tokens.
    """

    def __init__(self, special: Iterable[str]) -> None:
        self._special = re.compile("|".join(map(re.escape, filter(str.strip, special))) or "(?!)")
        self._first: dict[str, tuple[str, str]] = {}
        self._counts: Counter[str] = Counter()

    def read(self, sample: ParsedRow, answer: Any, rows: Rows, index: int) -> None:
        """Look at one row, given its `answer` as it is in the file, since reading one strips it."""
        messages = sample.messages
        text = "\0".join(_strings([*messages, *sample.steps, answer]))
        patterns = [pattern for character, (_, pattern) in _ESCAPES.items() if character in text]  # This is far faster.
        for pattern in (*patterns, _SHORT_LATEX):
            if found := pattern.search(text):
                self._count("latex", found[1][:40], rows, index)
                break
        if self._special.search(text):
            said = "\0".join(message["content"] for message in messages if message["role"] != "assistant")
            if found := self._special.search(said):
                self._count("special", found[0], rows, index)

    def _count(self, kind: str, found: str, rows: Rows, index: int) -> None:
        self._counts[kind] += 1
        if kind not in self._first:
            self._first[kind] = rows.source(index), found

    def warnings(self) -> Iterator[str]:
        for kind, (where, found) in self._first.items():
            more = f" ({self._counts[kind]:,} rows are like it)" * (self._counts[kind] > 1)
            if kind == "latex":
                name, command = _ESCAPES[found[0]][0], "\\" + found.translate(_LETTERS)
                yield (
                    f"{where}: the LaTeX command {command} seems to have a single backslash, so it is read as {name} "
                    f"and `{found[1:]}`; in JSON, write \\{command}{more}"
                )
            else:
                yield (
                    f"{where}: a user, system or tool message holds {found}, which the model reads as that special "
                    f"token, not as text; remove it unless that is meant{more}"
                )


def _strings(values: Iterable[Any]) -> list[str]:
    """Return every string among the values, however deep in lists and mappings."""
    found = []
    for value in values:
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, (dict, list)):
            found += _strings(value.values() if isinstance(value, dict) else value)
    return found
