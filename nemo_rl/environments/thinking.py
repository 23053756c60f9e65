"""Tells a reasoning model's answer from its thinking, which no built-in reward may take for the answer."""

import re

MARKERS = {
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")},
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|channel>": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "to=self<|message|>": "to=user<|message|>",  # Muse
}
"""What opens a model's thinking, and what closes it."""

_OPENINGS, _CLOSINGS = ([*map(re.escape, side)] for side in (MARKERS, MARKERS.values()))
# A marker in quotes, as in a program's string, is only mentioned. Patterns that start with text are searched faster.
_QUOTE = "[\"'`]"
_OPENING = re.compile("|".join(f"{own}(?<!{_QUOTE}{own})" for own in _OPENINGS))
_CLOSING = re.compile("|".join(f"{own}(?:(?<!{_QUOTE}{own})|(?!{_QUOTE}))" for own in _CLOSINGS))
_LEFT_OPEN = re.compile(rf"(?:{'|'.join(_OPENINGS)}|<\|channel>thought)\s*\Z")


def is_in_a_marker(token: str) -> bool:
    """Whether a special token is needed to tell where the thinking is."""
    return any(token in marker for pair in MARKERS.items() for marker in pair)


def without_thinking(reply: str, prompt_end: str = "") -> str:
    """Return what follows the reply's thinking, or if nothing does, what precedes it.

    Thinking that is never closed lasts to the end of the reply. `prompt_end` shows whether the prompt has opened it.
    """
    pieces = _CLOSING.split(reply)
    for index in reversed(range(len(pieces))):
        said, *opened = _OPENING.split(pieces[index], maxsplit=1)
        # What a marker closes, though none has opened it, is thinking from its start.
        if said.strip() and (opened or index == len(pieces) - 1) and (index or not _LEFT_OPEN.search(prompt_end)):
            return said
    return ""
