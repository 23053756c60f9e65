"""Recognises a file's format, and builds its column map from its column names and the recipe's `*_key` settings."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.examples import Kind
from nemo_rl.data.formats.columns import ColumnMap
from nemo_rl.data.formats.messages import as_structure, as_turns, decoded
from nemo_rl.data.readers.rows import BadRow, Row, fold

# The usual names of each column, the likeliest first.
CHAT = ("messages", "conversations", "conversation", "chat")
PROMPT = ("prompt", "instruction", "input", "question", "problem", "query")
REPLY = ("output", "completion", "response", "solution", "generated_solution", "answer", "target")
ANSWER = ("ground_truth", "output", "answer", "expected_answer", "final_answer", "solution", "completion", "response")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred")
USUAL_NAMES = frozenset(CHAT + PROMPT + REPLY + ANSWER + CHOSEN + REJECTED + ("context", "completions", "system"))
USUAL_NAMES |= {"text"}


class Columns:
    """A file's column names, matched regardless of case."""

    def __init__(self, names: Iterable[str], config: DatasetConfig, key: str) -> None:
        self.names, self._config, self._key = list(dict.fromkeys(names)), config, key

    def find(self, *usual: str) -> str | None:
        """Return the column that matches the first of the `usual` names that the file has, if any."""
        for name in usual:
            matches = [name] if name in self.names else [found for found in self.names if fold(found) == fold(name)]
            if len(matches) > 1:
                raise BadRow(f"both `{matches[0]}` and `{matches[1]}` could be the column `{name}`; rename one")
            if matches:
                return matches[0]
        return None

    def given(self, *settings: str) -> str | None:
        """Return the column that the recipe names under the first of `settings` that is set, if any."""
        for setting in settings:
            if name := getattr(self._config, setting):
                if found := self.find(name):
                    return found
                raise BadRow(f"{self._key}.{setting}={name}, but the columns are {self}")
        return None

    def free(self, *usual: str) -> str | None:
        """Like `find`, but skip the columns to which the recipe has already given a role."""
        taken = {fold(name) for setting, name in self._config if setting.endswith("_key") and name}
        return self.find(*(name for name in usual if name not in taken))

    def missing(self, what: str, *settings: str, or_text: bool = False) -> BadRow:
        """Build the error that asks the user to set `settings`, because no column is known to hold `what`."""
        keys = " and ".join(f"{self._key}.{setting}" for setting in settings)
        other = f", or to train on plain text, {self._key}.text_key" * or_text
        return BadRow(f"cannot tell which of the columns {self} holds {what}; set {keys}{other}")

    def __str__(self) -> str:
        return ", ".join(f"`{name[:40]}`" for name in self.names[:20]) or "(none)"


def recognise(columns: Columns, kind: Kind, first: Row, *, adapted: bool = False) -> ColumnMap:
    """Build the column map of a file from its columns and its first row, or raise `BadRow`.

    `adapted` says that a named dataset's converter supplies the whole prompt, so that no other column is added to it.
    """
    if kind == "safety pair":
        return _with_safety(recognise(columns, "pair", first, adapted=adapted), columns, adapted)
    if kind == "labelled completion":
        return _labelled(columns, first, adapted)
    if kind == "conversation" and (text := columns.given("text_key")):
        return ColumnMap("plain text", kind, text=text)
    parts: dict[str, Any] = _prompt_columns(columns, kind)
    if parts.get("prompt") and not adapted:
        parts |= _rest_of_prompt(columns, parts["prompt"], first)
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
            others = {name for name in columns.names if isinstance(first.get(name), str)} - set(parts.values())
            reply = first.get(parts["chosen"])
            if not chat and not prompt and others and isinstance(reply, str) and not _holds_turns(reply):
                raise columns.missing("the prompt", "prompt_key")  # Likelier than a prompt inside both texts.
            plain = name == "prompt/completion"
            return ColumnMap("chosen/rejected" if plain else f"{name} with chosen/rejected", kind, **parts)
        if ranked := columns.find("completions"):
            parts |= {"chosen": None, "rejected": None, "ranked": ranked}
            return ColumnMap("ranked completions", kind, **parts)
        _refuse_plain_text(columns, chat or prompt)
        raise columns.missing("the better and the worse reply", "chosen_key", "rejected_key")

    if kind == "labelled solution":
        steps, labels = columns.given("output_key") or columns.find("completions", "steps"), columns.find("labels")
        if not (steps and labels and (chat or prompt)):
            raise BadRow(
                "a process reward model needs Math-Shepherd's `input` and `label`, or a prompt with the lists "
                f"`completions` and `labels`, but the columns are {columns}"
            )
        return ColumnMap("labelled steps", kind, steps=steps, labels=labels, **parts)

    answer = columns.given("output_key")
    if kind == "prompt":
        if not answer and (answer := columns.find("reward_model")):
            name = "verl"
        answer = answer or columns.find(*ANSWER, "target", "label")
    elif not answer and not (chat and _ends_in_reply(first, chat)):
        answer = columns.find(*REPLY, *CHOSEN, "ground_truth")
        if not answer and not chat and prompt:
            raise columns.missing("the reply", "output_key", or_text=True)
    if not chat and not prompt and not (kind == "conversation" and fold(answer) in CHOSEN):
        if kind != "conversation":
            raise columns.missing("the prompt", "input_key")
        if (text := columns.find("text")) and answer in (None, text):
            return ColumnMap("plain text", kind, text=text)
        raise columns.missing(*(("the prompt", "input_key") if answer else ("the reply", "output_key")), or_text=True)
    if kind == "conversation" and not adapted and (label := columns.free("label", "kto_tag")):
        marks = ("true", "false", "0", "1") if fold(answer) == "completion" else ("true", "false") if chat else ()
        parts["label"] = label if str(first.get(label)).strip().lower() in marks else None
    return ColumnMap(name, kind, answer=answer, **parts)


def _labelled(columns: Columns, first: Row, adapted: bool) -> ColumnMap:
    """Recognise KTO's rows: pairs, or else conversations with a label."""
    label = columns.free("label", "kto_tag")
    paired = columns.find(*CHOSEN) and columns.find(*REJECTED) and not (label and columns.find("completion"))
    if columns.given("chosen_key", "rejected_key") or (
        not columns.given("output_key") and (paired or (not label and columns.find("completions")))
    ):
        return recognise(columns, "pair", first, adapted=adapted)
    if not label or (found := recognise(columns, "conversation", first, adapted=adapted)).text:
        raise BadRow(
            "KTO needs `prompt`, `completion` and a `label` that says whether the completion is good, or pairs of "
            f"`chosen` and `rejected`, but the columns are {columns}"
        )
    return replace(found, kind="labelled completion", label=label)


def _with_safety(pair: ColumnMap, columns: Columns, adapted: bool) -> ColumnMap:
    chosen, rejected = columns.find("is_chosen_safe"), columns.find("is_rejected_safe")
    if not (chosen and rejected):
        raise BadRow(
            "a cost model needs PKU-SafeRLHF's columns, or `is_chosen_safe` and `is_rejected_safe` beside a pair whose "
            f"chosen reply is the safer, but the columns are {columns}"
        )
    if adapted and (pair.chosen, pair.rejected) != ("chosen", "rejected"):
        raise BadRow("`safer_response_id` orders these replies and their labels; remove chosen_key and rejected_key")
    return replace(pair, chosen_label=chosen, rejected_label=rejected)


def _refuse_plain_text(columns: Columns, prompt: str | None) -> None:
    if (text := columns.find("text")) and prompt in (None, text):
        raise BadRow(
            f"only SFT trains on plain text, as in `{text}`; give pairs of `chosen` and `rejected`. "
            f"The columns are {columns}"
        )


def _holds_turns(text: str) -> bool:
    return len(as_turns(decoded(text, "assistant"), "assistant", "chosen")) > 1


def _ends_in_reply(row: Row, chat: str) -> bool:
    """Whether the conversation ends with the assistant. If so, a column such as `answer` only repeats that turn."""
    turns = as_turns(as_structure(row[chat], chat), "user", chat) if row.get(chat) else []
    return not turns or turns[-1]["role"] == "assistant"


def _prompt_columns(columns: Columns, kind: Kind) -> dict[str, str | None]:
    if chat := columns.given("chat_key"):
        return {"chat": chat}
    settings = ("prompt_key", "input_key") if kind == "pair" else ("input_key", "prompt_key")
    if prompt := columns.given(*settings):
        return {"prompt": prompt}
    if (chat := columns.find(*CHAT)) and not (kind == "pair" and columns.find("prompt")):
        return {"chat": chat}
    found = {name: column for name in PROMPT if (column := columns.free(name))}
    if "instruction" in found and found.keys() <= {"instruction", "input"}:
        return {"prompt": found["instruction"]}
    if "input" in found and "instruction" not in found and columns.find("output"):
        return {"prompt": found["input"]}
    if "prompt" in found:
        return {"prompt": found["prompt"]}
    if len(found) > 1:
        raise columns.missing("the prompt", settings[0])
    return {"prompt": next(iter(found.values()), None) or columns.find("context")}


def _rest_of_prompt(columns: Columns, prompt: str, first: Row) -> dict[str, str | None]:
    if fold(prompt) == "instruction":
        return {"context": columns.free("input", "context"), "history": columns.free("history")}
    context = columns.free("context")
    # A column that the recipe names is taken alone.
    if not context or context == prompt or not columns.free(fold(prompt)):
        return {}
    structured = any(isinstance(first.get(name), dict | list) for name in (prompt, context))
    return {} if structured else {"context": context}
