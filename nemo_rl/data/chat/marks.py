"""Finds where a chat template has put each part of each message, by rendering once more with marks around the parts."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.messages import IMAGE, Message, common_length

type PartKind = Literal["text", "reasoning", "tool call"]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
NOT_FOUND = "an assistant turn cannot be found in the text", "the chat template must print each message's content"

_FIELDS: dict[str, PartKind] = {name: "reasoning" for name in REASONING_FIELDS}
_FIELDS |= {"refusal": "text", "function_calls": "tool call"}
# A mark is all digits, so that no filter of a template escapes it or changes its case.
_PREFIX = str(uuid.uuid4().int)[:16]
_MARK = re.compile(rf"{_PREFIX}([0-9]{{9}})")
# Templates split a message at tags such as </think>, and test for them at its ends, so tags stay outside the marks.
_TAG = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\])")
_REASONING_END = re.compile(r"</[\w:]{0,20}(?i:think|thought|reason)\w{0,20}>|\[/THINK\]|<channel\|>")
_BLOCK_START = re.compile(r"\{%([-+]?)\s*generation\s*([-+]?)%\}")
_BLOCK_END = re.compile(r"\{%([-+]?)\s*endgeneration\s*([-+]?)%\}")


@dataclass(slots=True, eq=False)
class Part:
    """A stretch of a message between tags, or the name of a tool that it calls.

    `before` and `after` are the tags and white space beside it in the message. `start` and `end` are its offsets in the
    rendered text, or -1 where the template has left that end out.
    """

    message: int
    kind: PartKind
    text: str
    before: str = ""
    after: str = ""
    start: int = -1
    end: int = -1


class MarkedConversation:
    """A copy of a conversation, `messages`, in which each of its `parts` stands between two numbered marks."""

    def __init__(self, messages: list[Message]) -> None:
        self.parts: list[Part] = []
        self.messages = [self._marked(index, message) for index, message in enumerate(messages)]

    def locate(self, marked: str, text: str) -> tuple[list[tuple[Part, int]], list[tuple[int, int]]]:
        """Set each part's offsets in `text`, given the rendering of the `marked` copy.

        Return each mark's part and offset, in the order of the text, and the spans of the `{% generation %}` blocks.
        """
        found, block_edges = [], []
        for number, offset in _offsets(marked, text):
            if not number:
                block_edges.append(offset)
                continue
            part, edge = self.parts[number // 2 - 1], "end" if number % 2 else "start"
            if getattr(part, edge) < 0:
                setattr(part, edge, offset)
            elif part.kind == "tool call":  # The tool's result repeats the name.
                continue
            found.append((part, offset))
        return found, list(zip(block_edges[::2], block_edges[1::2], strict=False))

    def _marked(self, index: int, message: Message) -> Message:
        content, marked = message["content"], dict(message)
        stretches, end = list(_stretches(content)), len(content.rstrip())
        if message["role"] != "assistant":
            whole = end - len(content.strip()), end
            return marked | {"content": self._with_marks(index, "text", content, stretches or [whole])}
        for name, kind in _FIELDS.items():
            if isinstance(value := message.get(name), str):
                marked[name] = self._with_marks(index, kind, value, list(_stretches(value)))
        if "tool_calls" not in message and (not stretches or stretches[-1][1] < end):
            stretches.append((end, end))  # This shows the turn's place even if the template drops all that it says.
        marked["content"] = self._with_marks(index, "text", content, stretches)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._marked_call(index, call) for call in message["tool_calls"]]
        return marked

    def _marked_call(self, index: int, call: Message) -> Message:
        name = call["function"]["name"]
        return call | {"function": call["function"] | {"name": self._wrapped(Part(index, "tool call", name))}}

    def _with_marks(self, index: int, kind: PartKind, text: str, stretches: list[tuple[int, int]]) -> str:
        reasoning_end = max((found.end() for found in _REASONING_END.finditer(text)), default=0)
        edges = [0, *(edge for stretch in stretches for edge in stretch), len(text)]
        gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        written = [gaps[0]]
        for (start, end), before, after in zip(stretches, gaps, gaps[1:], strict=False):
            own = "reasoning" if start < reasoning_end else kind
            written += self._wrapped(Part(index, own, text[start:end], before, after)), after
        return "".join(written)

    def _wrapped(self, part: Part) -> str:
        self.parts.append(part)
        return _mark(2 * len(self.parts)) + part.text + _mark(2 * len(self.parts) + 1)


def with_marked_blocks(source: str) -> str:
    """Return a template's source with a mark at each end of its `{% generation %}` blocks, and no other change."""
    source = _BLOCK_START.sub(rf"{{%\1 generation %}}{_mark(0)}{{% if true \2%}}", source)
    return _BLOCK_END.sub(rf"{{%\1 endif %}}{_mark(0)}{{% endgeneration \2%}}", source)


def _mark(number: int) -> str:
    return f"{_PREFIX}{number:09}"


def _stretches(text: str) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) of each image, and of the text between tags without the white space around it."""
    offset = 0
    for number, segment in enumerate(text.split(IMAGE)):
        for index, piece in enumerate([segment] if number % 2 else _TAG.split(segment)):
            if index % 2 == 0 and piece.strip():
                yield offset + len(piece) - len(piece.lstrip()), offset + len(piece.rstrip())
            offset += len(piece)
        offset += len(IMAGE)


def _offsets(marked: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the number of each mark, and the offset in `text` that corresponds to its place in `marked`."""
    pieces, offset = _MARK.split(marked), 0
    for piece, number, following in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
        if text.startswith(piece, offset):
            offset += len(piece)
        else:  # The marks have changed what the template writes here, as when it tests for empty content.
            same = common_length(piece, text[offset : offset + len(piece)])
            offset = text.find(following, offset + max(same - len(following), 0))
        if offset < 0:
            raise Unusable(*NOT_FOUND)
        yield int(number), offset
