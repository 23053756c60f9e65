"""What stands between two replies, against the template's own rendering of the whole conversation."""

import pytest

from nemo_rl.data.chat.tokenizer import JOIN_CONTENTS
from nemo_rl.data.chat.turn_separator import TurnSeparator
from nemo_rl.errors import UserError
from tests import tiny
from tests.data.test_chat import ASK, FORGETFUL, MARKED, RESULTS_INSIDE, WITH_TOOLS, chat, sentencepiece

NUMBERED = "{% for m in messages %}{{ loop.index }}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}" + ASK
SPACED = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} <eos> {% endfor %}" + ASK
NO_TOOL_ROLE = "{% for m in messages if m.role == 'tool' %}{{ raise_exception('no') }}{% endfor %}" + tiny.TEMPLATE
AS_USER = "u:<tool_response>\nR\n</tool_response><eos>a:"


def between(template, last="<eos>", content="R", role="environment", replies=1, limit=100):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    ids = TurnSeparator(tokenizer, None).between(
        tokenizer.encode(last), {"role": role, "content": content}, replies, limit
    )
    return ids and tokenizer.decode(ids), ids


@pytest.mark.parametrize(
    ("template", "keys", "expected"),
    [
        (tiny.TEMPLATE, {}, "u:R<eos>a:"),
        (tiny.TEMPLATE, {"last": "x"}, "<eos>u:R<eos>a:"),
        (tiny.TEMPLATE, {"last": "<pad>"}, "<eos>u:R<eos>a:"),
        (tiny.TEMPLATE, {"content": "\ud800"}, "u:?<eos>a:"),
        (tiny.TEMPLATE, {"content": "x" * 10**7}, None),
        (tiny.TEMPLATE.replace("{{ eos_token }}", "<pad><eos>"), {"last": "x<pad><eos>"}, "u:R<pad><eos>a:"),
        (MARKED, {}, "u:R<eos>a:"),
        (FORGETFUL, {"replies": 2}, "u:R<eos>a:"),
        (NUMBERED, {"replies": 3}, "7u:R<eos>a:"),
        (SPACED, {}, " u:R <eos> a:"),
        (JOIN_CONTENTS, {}, "R"),
        (WITH_TOOLS, {"role": "tool"}, "t:R<eos>a:"),
        (tiny.TEMPLATE, {"role": "tool"}, AS_USER),
        (NO_TOOL_ROLE, {"role": "tool"}, AS_USER),
        (RESULTS_INSIDE, {"role": "tool"}, AS_USER),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_turn_is_closed_once_and_the_observation_shown(template, keys, expected):
    assert between(template, **keys)[0] == expected


def test_a_special_token_in_an_observation_stays_text():
    text, ids = between(tiny.TEMPLATE, content="1<eos>a:2<bos>")
    assert text == "u:1<eos>a:2<bos><eos>a:"
    assert [tiny.SPECIAL[token] for token in ids if token < len(tiny.SPECIAL)] == ["<eos>"]


@pytest.mark.parametrize("closing", ["</s>", ""])
def test_sentencepiece_gets_no_stray_space(closing):
    turn = "{{ 'Q:' if m.role == 'user' else 'A:' }} {{ m.content }}" + closing
    tokenizer = sentencepiece("<s>{% for m in messages %}" + turn + "{% endfor %}" + ASK.replace("a:", "A:"))
    so_far = tokenizer.apply_chat_template(chat("Hi", "there"), return_dict=False)
    whole = tokenizer.apply_chat_template(
        chat("Hi", "there", "Hi there"), add_generation_prompt=True, return_dict=False
    )
    assert (
        so_far + TurnSeparator(tokenizer, None).between(so_far, {"role": "user", "content": "Hi there"}, 1, 99) == whole
    )


def test_a_template_for_one_turn_is_refused():
    with pytest.raises(UserError, match=r"leaves out the assistant's earlier reply; set the tokenizer's chat_template"):
        between("{{ messages[-1].content }}")
