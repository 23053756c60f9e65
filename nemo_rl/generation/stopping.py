"""Stop tokens and stop strings, which end a sample before its length limit, and bad words, which it may not say."""

import bisect
import json
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.delimiters import end_token_ids, token_list
from nemo_rl.data.chat.tokenizer import text_only
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion
from nemo_rl.models.source import source_of

_MOST_BANNED_TOKENS = 1024  # vLLM's limit


class StopRule:
    """The recipe's stop tokens, stop strings and bad words, and the end tokens of the model and its chat template."""

    def __init__(self, policy: PolicyConfig, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        generation, key = policy.generation, policy.key("generation")
        self.token_ids: set[int] = set(generation.stop_token_ids or ())
        vocabulary = config.get_text_config().vocab_size
        if self.token_ids and max(self.token_ids) >= vocabulary:
            raise UserError(
                f"{key}.stop_token_ids has {max(self.token_ids)}, which the model can never sample; "
                f"its ids are below {vocabulary}"
            )
        if not generation.ignore_eos:
            self.token_ids.update(_listed_end_tokens(policy, config))
            trained = end_token_ids(tokenizer, policy.tokenizer.chat_template_kwargs)
            self.token_ids.update(token for token in trained if token < vocabulary)
        texts = [space + word for word in generation.bad_words or () for space in ("", " ")]
        spellings = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        self.banned = [ids for ids in spellings if ids and max(ids) < vocabulary]  # the model cannot say the others
        if (count := sum(map(len, self.banned))) > _MOST_BANNED_TOKENS:
            raise UserError(
                f"{key}.bad_words come to {count} tokens, each with and without a space before it; "
                f"shorten them to {_MOST_BANNED_TOKENS}"
            )
        self.strings = generation.stop_strings or []
        self._tokenizer = text_only(tokenizer)
        self._known_ids = len(tokenizer)
        # A token is at least a byte. One more, since some decoders drop the first token's leading space.
        self._reach = 1 + max((len(string.encode()) for string in self.strings), default=0)

    def ends(self, completion: Sequence[int]) -> bool:
        """Whether the newest token ends this completion. Ask after every token."""
        if completion[-1] in self.token_ids:
            return True
        if not self.strings:
            return False
        text = self._recent_text(completion)
        return any(string in text for string in self.strings)

    def _recent_text(self, completion: Sequence[int]) -> str:
        # A model's vocabulary may be larger than its tokenizer's. The extra ids have no text.
        known = (token for token in reversed(completion) if token < self._known_ids)
        tail = list(islice(known, self._reach + 3))[::-1]
        # Byte-fallback decoders garble a whole run of bytes that starts inside a character, so skip up to three.
        text = ""
        for start in range(max(len(tail) - self._reach, 0) + 1):
            text = str(self._tokenizer.decode(tail[start:], clean_up_tokenization_spaces=False))
            if not text.startswith("\N{REPLACEMENT CHARACTER}"):
                break
        return text


def cut_at(tokenizer: PreTrainedTokenizerBase, completion: Completion, strings: Sequence[str]) -> Completion:
    """Cut a reply after the token that completes one of `strings`, where an engine would have stopped it."""

    def holds_one(size: int) -> bool:
        text = tokenizer.decode(np.array(completion.token_ids[:size], int), clean_up_tokenization_spaces=False)
        return any(string in text for string in strings)

    if not strings or not holds_one(len(completion.token_ids)):
        return completion
    size = bisect.bisect_left(range(len(completion.token_ids)), True, lo=1, key=holds_one)
    return Completion(completion.token_ids[:size], completion.logprobs[:size], "stop")


def _listed_end_tokens(policy: PolicyConfig, config: PreTrainedConfig) -> Iterable[int]:
    sources = [getattr(config.get_text_config(), "eos_token_id", None)]
    file = source_of(policy).companions / "generation_config.json"
    if file.is_file():
        # Not through GenerationConfig, which also judges sampling settings that we do not use.
        try:
            sources.append(json.loads(file.read_bytes()).get("eos_token_id"))
        except (ValueError, AttributeError) as error:
            raise UserError(f"{file} is not a JSON object ({error}); repair or remove it") from None
    for ids in sources:
        yield from token_list(ids)
