"""What is trained on, and what is reported, under small templates that each mishandle a turn in their own way."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chat.conversations import Chat
from nemo_rl.data.chat.delimiters import end_token_ids
from nemo_rl.data.examples import Conversation
from tests import tiny
from tests.data.test_chat import ASK, CALL, FORGETFUL, MARKED, USES_TOOL, WITH_TOOLS, chat, shown, tool

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
THINKING = "<think>x</think>A"


def template(turn, ask=ASK):
    return "{{ '' if not tools else tools[0].function.name }}{% for m in messages %}" + turn + "{% endfor %}" + ask


NEVER_THINKS = template("{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}<eos>")
OWN_FIELD = template("{{ m.role[0] }}:{{ m.thinking }}{{ m.content }}<eos>")
CALL_OR_TEXT = template("{{ m.role[0] }}:{{ m.content if not m.tool_calls }}" + CALLS + "<eos>")
FIRST_CALL = WITH_TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
NO_END = template("<{{ m.role }}>{{ m.content }}" + CALLS, "{{ '<assistant>' if add_generation_prompt }}")
TEXT_AFTER_RESULT = template(
    "{% if m.role == 'tool' %}{{ m.content }}<bos>{{ loop.previtem.content }}"
    "{% elif m.tool_calls %}a:" + CALLS + "<pad>"
    "{% else %}{{ m.role[0] ~ ':' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}<eos>{% endif %}",
    "{{ 'a:' if add_generation_prompt and messages[-1].role != 'tool' }}",
)


def replying(**message):
    return [*chat("Q"), {"role": "assistant", "content": "A"} | message]


@pytest.mark.parametrize(
    ("source", "messages", "expected", "warning"),
    [
        (NEVER_THINKS, chat("Q", THINKING), "u:Q<eos>a:[A<eos>]", "reasoning, which is not trained on; set policy"),
        (NEVER_THINKS, chat("Q", "<think>x</think>"), "u:Q<eos>a:[<eos>]", "the assistant's reasoning"),
        (NEVER_THINKS, chat("Q", "<think>A</think>A"), "u:Q<eos>a:[A<eos>]", "the assistant's reasoning"),
        (FORGETFUL, chat("Q", THINKING, "R"), "u:Q<eos>a:[A<eos>]u:R<eos>", "end a row at each turn with reasoning"),
        (FORGETFUL, replying(reasoning="x"), "u:Q<eos>a:[<think></think>A<eos>]", "between <think> and </think>"),
        (OWN_FIELD, replying(reasoning_content="x"), "u:Q<eos>a:[A<eos>]", "in the message's `thinking`"),
        (OWN_FIELD, replying(thinking="x", reasoning="x"), "u:Q<eos>a:[xA<eos>]", None),
        (CALL_OR_TEXT, replying(**CALL), 'u:Q<eos>a:[f{"x": 1}<eos>]', "text beside a tool call"),
        (
            WITH_TOOLS.replace("arguments | tojson", "arguments.x"),
            replying(tool_calls=[{"name": "f", "arguments": {"x": 1, "y": "Oslo"}}]),
            "u:Q<eos>a:[Af1<eos>]",
            "an argument of a tool call",
        ),
        (FIRST_CALL, replying(tool_calls=CALL["tool_calls"] * 2), 'u:Q<eos>a:[Af{"x": 1}<eos>]', "tool calls"),
        (
            template("{{ m.role[0] }}:{{ m.content | replace('B', '') }}<eos>"),
            chat("Q", "ABC"),
            "u:Q<eos>a:[AC<eos>]",
            "some of the assistant's text",
        ),
        (
            template("{{ m.role[0] }}:{{ m.content | upper | tojson }}<eos>"),
            chat("q", "a\nb"),
            'u:"Q"<eos>a:["A\\nB"<eos>]',
            None,
        ),
        (
            template("{{ m.role[0] }}:{{ m.content }}\n"),
            chat("Q", "A", "R", "B"),
            "u:Q\na:[A\n]u:R\na:[B\n<eos>]",
            "no token that stops sampling",
        ),
        (
            template("{% if m.role != 'system' or loop.first %}{{ m.role[0] }}:{{ m.content }}<eos>{% endif %}"),
            [*chat("Q"), {"role": "system", "content": "S"}, chat("", "A")[1]],
            "u:Q<eos>a:[A<eos>]",
            "leaves out a system message",
        ),
        (
            MARKED.replace("{% generation %}", "{{ m.thinking }}{% generation %}"),
            replying(thinking="x"),
            "u:Q<eos>a:x[A<eos>]",
            "block leaves out the assistant's reasoning",
        ),
        (
            MARKED.replace("<eos>{% endgeneration %}", "{% endgeneration %}<eos>"),
            chat("Q", "A", "R", "B"),
            "u:Q<eos>a:[A<eos>]u:R<eos>a:[B<eos>]",
            None,
        ),
        (template("{{ m.role[0] }}:{{ m.content }}<eos>", "a:"), chat("Q", "A"), "u:Q<eos>a:[A<eos>]a:", None),
        (
            template("{{ m.role[0] }}:{{ m.content or 'nothing' }}{{ m.content | length }}<eos>"),
            chat("Q", "A", "R", "B"),
            "u:Q1<eos>a:[A1<eos>]u:R1<eos>a:[B1<eos>]",
            None,
        ),
        (WITH_TOOLS, [*chat("Q"), CALL, CALL], 'u:Q<eos>a:[f{"x": 1}<eos>]a:[f{"x": 1}<eos>]', None),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_all_that_was_said_is_trained_or_named(load, tokenizer, caplog, source, messages, expected, warning):
    tokenizer.chat_template = source
    assert shown(tokenizer, load([{"messages": messages}]).train[0]) == expected
    assert [warning in line and "rows.jsonl:1: " in line for line in caplog.messages] == [True] * bool(warning)


def test_what_is_left_out_of_a_turn_that_is_not_trained_gets_no_warning(load, tokenizer, caplog):
    tokenizer.chat_template = FORGETFUL
    load([{"messages": chat("Q", THINKING, "R", THINKING)}], only_last_turn=True).train[0]
    assert caplog.messages == []


def test_only_the_first_rows_are_named(load, tokenizer, caplog):
    tokenizer.chat_template = NEVER_THINKS
    assert len(load([{"messages": chat("Q", THINKING)}] * 9).train.usable()) == 9
    assert ["more rows like it" in line for line in caplog.messages] == [False, False, True]


def test_a_pair_is_reported_too_and_dropped_if_nothing_else_differs(load, tokenizer, caplog):
    tokenizer.chat_template = NEVER_THINKS
    rows = [{"prompt": "Q", "chosen": THINKING, "rejected": rejected} for rejected in "BA"]
    dataset = load(rows, "pair").train
    assert "rows.jsonl:1: the chat template leaves out the assistant's reasoning" in caplog.text
    assert dataset[1].reason == "the replies differ only in what the chat template leaves out"


def test_the_next_roles_marker_is_trained_where_nothing_else_ends_a_turn(load, tokenizer, caplog):
    tokenizer.add_tokens(["<user>", "<assistant>", "<tool>"], special_tokens=True)
    tokenizer.add_tokens(["</answer>"])
    tokenizer.chat_template = NO_END
    rows = [
        USES_TOOL | {"messages": [*USES_TOOL["messages"], *chat("R", "B</answer>")]},
        {"messages": replying(**CALL)},
    ]
    assert [shown(tokenizer, example) for example in load(rows).train.usable()] == [
        'f<user>Q<assistant>[f{"x": 1}<tool>]2<assistant>[A<user>]R<assistant>[B</answer><eos>]',
        '<user>Q<assistant>[Af{"x": 1}<tool>]',
    ]
    assert caplog.messages == []
    assert tokenizer.convert_ids_to_tokens(end_token_ids(tokenizer, None)) == ["<eos>", "<user>", "<tool>"]


def test_text_that_the_template_moves_after_a_result_is_trained_with_its_own_turn(load, tokenizer):
    tokenizer.chat_template = TEXT_AFTER_RESULT
    question, call, result, answer = USES_TOOL["messages"]
    rows = [
        {"messages": [question, call | {"content": "B", "weight": first}, result, answer | {"weight": second}]}
        for first, second in [(1, 1), (1, 0), (0, 1)]
    ]
    assert [shown(tokenizer, example) for example in load(rows).train.usable()] == [
        'u:Q<eos>a:[f{"x": 1}<pad>]2<bos>[BA<eos>]',
        'u:Q<eos>a:[f{"x": 1}<pad>]2<bos>[B]A<eos>',
        'u:Q<eos>a:f{"x": 1}<pad>2<bos>B[A<eos>]',
    ]


def test_a_token_that_also_ends_the_reasoning_does_not_stop_sampling(load, tokenizer, caplog):
    thought = "{{ m.thinking ~ '<pad>' if m.thinking }}"
    tokenizer.chat_template = template(
        "{{ m.role[0] }}:" + thought + "{{ m.content }}{{ '<bos>' if loop.last else '<pad>' }}"
    )
    assert tokenizer.convert_ids_to_tokens(end_token_ids(tokenizer, None)) == ["<eos>", "<bos>"]
    load([{"messages": chat("Q", "A", "R", "B")}])
    assert "no token that stops sampling" in caplog.text


FRAGMENTS = ["a:", "u:", "<eos>", "<b>", "[X]", " ", "\n", "A", "7", "</think>"]
CONTENTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


@pytest.mark.parametrize("trim", [False, True])
def test_any_content_gets_the_mask_of_its_turns_joined(trim):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template("{{ m.role[0] }}:{{ m.content" + " | trim" * trim + " }}<eos>")
    encoder = Chat(tokenizer, None, DataConfig())

    @given(st.lists(st.tuples(st.sampled_from(["user", "assistant"]), CONTENTS), min_size=1, max_size=6))
    def check(turns):
        turns = [("user", "Q"), *turns]
        messages = [{"role": role, "content": content} for role, content in turns]
        trained = [index for index, (role, _) in enumerate(turns) if role == "assistant"]
        ids, mask, omissions = encoder.conversation(messages, None, trained, 999)
        forms = {"user": "u:{}<eos>", "assistant": "a:[{}<eos>]"}
        expected = "".join(forms[role].format(content.strip() if trim else content) for role, content in turns)
        assert (shown(tokenizer, Conversation(ids, mask, "")), omissions) == (expected, [])

    check()


@pytest.mark.parametrize("source", [WITH_TOOLS, FORGETFUL, MARKED], ids=["plain", "rewriting", "marked"])
def test_the_messages_rendered_grow_in_step_with_a_rows_length(load, tokenizer, monkeypatch, source):
    tokenizer.chat_template, rendered, apply = source, [], tokenizer.apply_chat_template

    def counting(messages, **options):
        rendered.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    dataset = load([{"messages": USES_TOOL["messages"] * 250, "tools": [tool("f")]}], length=10**6).train
    rendered.clear()
    assert shown(tokenizer, dataset[0]).count("A<eos>]") == 250
    assert sum(rendered) <= 2 * 1001
