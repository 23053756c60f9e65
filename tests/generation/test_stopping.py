"""Stop strings under a SentencePiece-style tokenizer, whose text for a token depends on its neighbours."""

import copy
import shutil

import pytest
from pydantic import ValidationError
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.stopping import StopRule
from tests import tiny

WORDS = {"▁a": 256, "▁END": 257}


def rule(folder, strings):
    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)} | WORDS, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    policy = PolicyConfig.model_validate({"model_name": folder, "generation": {"stop_strings": strings}})
    return StopRule(policy, AutoConfig.from_pretrained(folder), PreTrainedTokenizerFast(tokenizer_object=core))


@pytest.mark.parametrize(
    ("string", "completion"),
    [
        (" END", [WORDS["▁a"]] * 12 + [WORDS["▁END"]]),
        ("。", list("你好你好。".encode())),
        ("\n", list("🙂🙂🙂\n".encode())),
        ("\n\n", list("你好你好\n\n".encode())),
    ],
)
def test_the_token_that_completes_a_string_ends_the_sample(tiny_model, string, completion):
    stop = rule(tiny_model(), [string])
    assert [n for n in range(1, len(completion) + 1) if stop.ends(completion[:n])] == [len(completion)]


def banning(folder, words):
    """Under a tokenizer that has one token for " ab", the first id past the usual tiny model's."""
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([" ab"])
    policy = PolicyConfig.model_validate({"model_name": folder, "generation": {"bad_words": words}})
    return StopRule(policy, AutoConfig.from_pretrained(folder), tokenizer)


def test_a_bad_word_is_barred_after_a_space_too_if_the_model_has_that_token(tiny_model):
    a, b = tiny.tokenizer().encode("ab")
    assert banning(tiny_model(vocab_size=300), ["ab"]).banned == [[a, b], [tiny.VOCABULARY]]
    assert banning(tiny_model(), ["ab"]).banned == [[a, b]]


@pytest.mark.parametrize("words", [[""], ["a"] * 65, ["a" * 512]], ids=["empty", "many", "long"])
def test_bad_words_past_the_limits_are_refused(tiny_model, words):
    with pytest.raises((ValidationError, UserError), match="bad_words"):
        banning(tiny_model(), words)


def test_an_empty_stop_string_is_refused(tiny_model):
    with pytest.raises(ValidationError, match="stop_strings"):
        rule(tiny_model(), [""])


def test_a_broken_generation_config_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text("{")
    with pytest.raises(UserError, match=r"generation_config\.json is not a JSON object"):
        rule(str(folder), None)
