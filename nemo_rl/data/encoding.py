"""Tokenises a row into the kind of example that an algorithm needs, and applies the limits on length."""

import logging
from collections import defaultdict

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.conversations import Chat
from nemo_rl.data.chat.tokenizer import Tokenizer, processor_of
from nemo_rl.data.chat.turns import Omission
from nemo_rl.data.dataset import WARNINGS
from nemo_rl.data.documents import Documents
from nemo_rl.data.examples import Conversation, Example, Kind, Pair, Prompt, Unusable
from nemo_rl.data.formats.columns import ParsedRow
from nemo_rl.data.formats.images import TAG
from nemo_rl.data.formats.messages import IMAGE, Message
from nemo_rl.data.sources import Source

logger = logging.getLogger(__name__)


class Encoder:
    """Makes a `Prompt`, a `Conversation` or a `Pair` of a source's row, according to `kind`."""

    def __init__(
        self, data: DataConfig, policy: PolicyConfig, tokenizer: Tokenizer, kind: Kind, only_last_turn: bool
    ) -> None:
        self._chat = Chat(tokenizer, policy.tokenizer.chat_template_kwargs, data)
        self._kind, self._only_last_turn = kind, only_last_turn
        self._processor = processor_of(tokenizer)
        self._template_key = f"{policy.key('tokenizer')}.chat_template"
        self._named: defaultdict[Omission, set[str]] = defaultdict(set)
        self._separator = data.step_separator
        total, inputs = policy.max_total_sequence_length, data.max_input_seq_length
        self._limit = total - (kind == "prompt")  # A prompt must leave room for one token.
        self._setting = f"{policy.key('max_total_sequence_length')}={total}"
        self._too_long = "the prompt leaves no room to generate"
        if inputs and inputs < total:
            self._limit, self._setting = inputs, f"data.max_input_seq_length={inputs}"
            self._too_long = "the prompt is too long"
        self.documents = Documents(tokenizer, data, self._limit)

    def encode(self, source: Source, index: int) -> Example:
        """Tokenise one row, truncating a conversation that is too long. Raise `Unusable` if it has to be dropped."""
        if piece := self.documents.piece(source, index):
            return piece
        (sample, columns), where = source.read(index), source.where(index)
        if source.for_agent:
            return Prompt([], [], columns, source.env_name, where)
        if sample.text:
            return self.documents.whole(sample.text, where)
        if self._kind == "prompt":
            messages, images = (
                self._processor.insert_image_text(sample.context) if self._processor else (sample.context, [])
            )
            ids, whole = self._chat.prompt(messages, sample.tools, self._limit)
            if len(ids) > self._limit:
                size = f"{len(ids):,}" if whole else f"over {len(ids):,}"
                raise Unusable(self._too_long, f"it has {size} tokens; raise {self._setting}")
            prompt = Prompt(ids, sample.context, columns, source.env_name, where, sample.tools)
            if self._processor and images:
                prompt.images, _ = self._processor.locate_images(images, ids, self._limit)
                prompt.messages = list(map(_as_text, sample.context))
            return prompt
        if self._kind == "labelled solution":
            return self._solution(sample, where)
        sides = [self._conversation(sample, reply, where) for reply in sample.replies]
        if len(sides) == 1:
            sides[0].labels = sample.labels
            return sides[0]
        pair = Pair(sides[0], sides[1], where, sample.labels)
        if pair.chosen.token_ids == pair.rejected.token_ids:
            if pair.cut:
                raise Unusable("the replies are the same once cut", f"raise {self._setting}")
            raise Unusable("the replies differ only in what the chat template leaves out")
        return pair

    def _solution(self, sample: ParsedRow, where: str) -> Conversation:
        messages = [*sample.context, {"role": "assistant", "content": self._separator.join(sample.steps)}]
        ids, ends = self._chat.scored(messages, sample.tools, self._limit, sample.steps)
        labels: dict[int, bool] = {}
        for end, label in zip(ends, sample.labels, strict=True):
            if 0 < end < self._limit:
                labels[end] = label and labels.get(end, True)  # Steps of punctuation alone may share a token.
        if not labels:
            raise Unusable("no whole step is left once it is cut", f"raise {self._setting}")
        mask = [index in labels for index in range(min(len(ids), self._limit))]
        return Conversation(ids[: self._limit], mask, where, len(ids) > self._limit, tuple(labels.values()))

    def _conversation(self, sample: ParsedRow, reply: list[Message], where: str) -> Conversation:
        messages = sample.context + reply
        turns = [
            index
            for index in range(len(sample.context), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        if not turns:
            raise Unusable("there is no assistant turn to train on")
        turns = turns[-1:] if self._only_last_turn else turns
        messages, images = self._processor.insert_image_text(messages) if self._processor else (messages, [])
        ids, mask, omissions = self._chat.conversation(messages, sample.tools, turns, self._limit)
        for omission in omissions:
            self._warn(omission, where)
        images, limit = (
            self._processor.locate_images(images, ids, self._limit) if self._processor else ((), self._limit)
        )
        cut = len(ids) > limit
        if not any(mask[:limit]):
            if cut:
                raise Unusable("no trained token is left once it is cut", f"raise {self._setting}")
            raise Unusable("the assistant's turns come to no tokens")
        return Conversation(ids[:limit], mask[:limit], where, cut, images=images)

    def _warn(self, omission: Omission, where: str) -> None:
        """Name the first few rows that have each kind of omission."""
        named = self._named[omission]
        if len(named) < WARNINGS and where not in named:
            named.add(where)
            more = "; more rows like it are not named" * (len(named) == WARNINGS)
            logger.warning(f"{where}: {omission.what}; {omission.advice.format(key=self._template_key)}{more}")


def _as_text(message: Message) -> Message:
    """Replace a message's images with `<image>` tags, which is how reward functions and logs see them."""
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": message["content"].replace(IMAGE, TAG)}
