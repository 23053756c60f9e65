import csv
import io
import json

import pytest

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.sources import Source
from nemo_rl.errors import UserError

S, Q, A, B = (
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "Q"), ("assistant", "A"), ("assistant", "B")]
)
HUMAN, GPT_A, GPT_B = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}, {"from": "gpt", "value": "B"}
Q2 = {"role": "user", "content": "Q2"}
PAIR = ("u:Q", "a:A", "a:B")
HH = "\n\nHuman: Q\n\nAssistant:"

LAYOUTS = [
    ("prompt", {"input": "Q", "output": "A"}, "prompt/completion", ("u:Q", "A")),
    ("prompt", {"problem": "Q", "solution": "long", "answer": "A"}, "prompt/completion", ("u:Q", "A")),
    ("prompt", {"question": "Q", "answer": "Steps.\n#### 1,000"}, "prompt/completion", ("u:Q", "1,000")),
    ("prompt", {"question": "Q", "answer": "#### A heading"}, "prompt/completion", ("u:Q", "#### A heading")),
    ("prompt", {"prompt": "Q"}, "no answers", ("u:Q", None)),
    ("prompt", {"messages": [S, Q, A]}, "OpenAI messages", ("s:S | u:Q", "A")),
    ("prompt", {"prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "A"}}, "verl", ("u:Q", "A")),
    ("conversation", {"messages": [S, Q, A, Q, B]}, "OpenAI messages", ("", "s:S | u:Q | a:A | u:Q | a:B")),
    ("conversation", {"messages": [Q, A], "prompt": "Q", "answer": "4"}, "OpenAI messages", ("", "u:Q | a:A")),
    ("conversation", {"messages": [Q], "response": "A"}, "OpenAI messages", ("u:Q", "a:A")),
    ("conversation", {"conversations": [HUMAN, GPT_A], "system": "S"}, "ShareGPT", ("s:S", "u:Q | a:A")),
    ("conversation", {"instruction": "Q", "input": "I", "output": "A"}, "Alpaca", ("u:Q\n\nI", "a:A")),
    ("conversation", {"instruction": "Q", "context": "", "response": "A"}, "Alpaca", ("u:Q", "a:A")),
    (
        "conversation",
        {"instruction": "Q", "output": "A", "history": [["q", "a"]]},
        "Alpaca",
        ("u:q | a:a | u:Q", "a:A"),
    ),
    ("conversation", {"prompt": [Q, A, Q], "completion": [B]}, "prompt/completion", ("u:Q | a:A | u:Q", "a:B")),
    ("conversation", {"problem": "Q", "solution": "A", "answer": "4"}, "prompt/completion", ("u:Q", "a:A")),
    ("conversation", {"input": "Q", "output": '[{"value": 3}]'}, "prompt/completion", ("u:Q", 'a:[{"value": 3}]')),
    ("conversation", {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]}, "prompt/completion", ("u:Q", "a:A")),
    ("pair", {"prompt": "Q", "chosen": "A", "rejected": "B"}, "chosen/rejected", PAIR),
    ("pair", {"prompt": [Q], "chosen": [A], "rejected": [B]}, "chosen/rejected", PAIR),
    ("pair", {"chosen": [Q, A], "rejected": [Q, B]}, "chosen/rejected", PAIR),
    ("pair", {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, "chosen/rejected", PAIR),
    ("pair", {"chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, "chosen/rejected", PAIR),
    ("pair", {"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B]}, "chosen/rejected", ("u:Q | a:A | u:Q", "a:A", "a:B")),
    (
        "pair",
        {"chosen": "It is blue.", "rejected": "It is black."},
        "chosen/rejected",
        ("u:It is", "a: blue.", "a: black."),
    ),
    ("conversation", {"context": "C", "input": "Q", "output": "A"}, "context in", ("u:Q\n\nC", "a:A")),
    ("conversation", {"context": "C", "prompt": "Q", "response": "A"}, "context in", ("u:Q\n\nC", "a:A")),
    ("conversation", {"context": "C", "prompt": "C Q", "response": "A"}, "context in", ("u:C Q", "a:A")),
    ("conversation", {"prompt": "Q", "completion": "A", "label": True}, "label in", ("u:Q", "a:A")),
    ("conversation", {"prompt": "Q", "completion": "A", "label": False}, "label in", "`label` marks the reply as bad"),
    ("conversation", {"messages": [Q, A], "label": False}, "label in", "`label` marks the reply as bad"),
    ("pair", {"prompt": "It is", "chosen": "It is A", "rejected": "It is B"}, "chosen", ("u:It is", "a: A", "a: B")),
    ("pair", {"prompt": "It is", "chosen": "It is A", "rejected": "B"}, "chosen", ("u:It is", "a:It is A", "a:B")),
    ("pair", {"prompt": "A", "chosen": "Ant", "rejected": "Ape"}, "chosen", ("u:A", "a:Ant", "a:Ape")),
    (
        "pair",
        {"prompt": [S, Q, B, Q2], "chosen": [Q2, A], "rejected": [Q2, B]},
        "chosen",
        ("s:S | u:Q | a:B | u:Q2", "a:A", "a:B"),
    ),
    ("conversation", {"prompt": [Q, B, Q2], "completion": [Q2, A]}, "prompt", ("u:Q | a:B | u:Q2", "a:A")),
    ("pair", {"chosen": HH.lstrip() + " A", "rejected": HH.lstrip() + " B"}, "chosen", PAIR),
    ("pair", {"prompt": HH.lstrip(), "chosen": " A", "rejected": " B"}, "chosen", PAIR),
    ("pair", {"prompt": "Q", "chosen": "A", "rejected": "A"}, "chosen", "the two replies are the same"),
    ("pair", {"chosen": [Q, A], "rejected": [Q, A]}, "chosen", "the two replies are the same"),
    ("pair", {"prompt": HH, "chosen": " A", "rejected": " B"}, "chosen/rejected", PAIR),
    ("pair", {"chosen": HH + " A", "rejected": HH + " B"}, "chosen/rejected", PAIR),
    ("pair", {"instruction": "Q", "input": "", "output": "x", "chosen": "A", "rejected": "B"}, "Alpaca with", PAIR),
    ("pair", {"conversations": [HUMAN], "chosen": GPT_A, "rejected": GPT_B}, "ShareGPT with", PAIR),
    (
        "pair",
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        "chosen/rejected",
        PAIR,
    ),
    (
        "pair",
        {"context": [Q], "completions": [{"rank": 1, "completion": [B]}, {"rank": 0, "completion": [A]}]},
        "ranked completions",
        PAIR,
    ),
]


@pytest.mark.parametrize(("kind", "row", "name", "expected"), LAYOUTS)
def test_a_usual_layout_is_read_and_named(write, read, kind, row, name, expected):
    path = write([row])
    assert read(path, kind) == [expected]
    assert name in Source(DatasetConfig(data_path=path), "data.train", kind).layout


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize(("kind", "row", "name", "expected"), LAYOUTS)
def test_a_layout_survives_being_saved_as_csv(write, read, kind, row, name, expected, spell):
    out = io.StringIO()
    csv.writer(out).writerows([row, [cell if isinstance(cell, str) else spell(cell) for cell in row.values()]])
    assert read(write(out.getvalue(), "rows.csv"), kind) == [expected]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
@pytest.mark.parametrize(
    "reply",
    [
        '{"messages": "hello", "status": 200}',
        '{"messages": []}',
        json.dumps({"messages": [Q, A]}),
        json.dumps(A),
        json.dumps([Q, A]),
        "Human: Q\n\nAssistant: A",
    ],
)
def test_a_reply_that_looks_like_messages_stays_as_typed(write, read, reply, name):
    out = io.StringIO()
    csv.writer(out).writerows([("input", "output"), ("Write", reply)])
    path = write(out.getvalue() if name == "rows.csv" else [{"input": "Write", "output": reply}], name)
    assert read(path, "conversation") == [("u:Write", f"a:{reply}")]


@pytest.mark.parametrize("key", ["input_key", "prompt_key"])
def test_naming_alpacas_instruction_keeps_its_input(write, read, key):
    path = write([{"instruction": "Q", "input": "I", "output": "A"}])
    assert read(path, **{key: "instruction"}) == [("u:Q\n\nI", "A")]
    assert read(path, **{key: "instruction"}, output_key="input") == [("u:Q", "I")]


def test_keys_name_unusual_columns(write, read):
    path = write([{"ask": "Q", "good": "A", "bad": "B", "turns": [Q, B], "rules": "S"}])
    assert read(path, input_key="ask", output_key="good") == [("u:Q", "A")]
    assert read(path, "pair", prompt_key="ask", chosen_key="good", rejected_key="bad") == [PAIR]
    assert read(path, "conversation", chat_key="turns", system_key="rules") == [("s:S", "u:Q | a:B")]


@pytest.mark.parametrize(
    ("kind", "row", "keys", "message"),
    [
        ("prompt", {"text": "Q"}, {}, r"`text` holds the prompt; set data.train.input_key"),
        ("prompt", {"question": "Q", "problem": "P"}, {}, r"holds the prompt; set data.train.input_key"),
        ("prompt", {"input": "Q"}, {"output_key": "y"}, r"data.train.output_key=y, but the columns are `input`"),
        ("conversation", {"input": "Q"}, {}, r"holds the reply; set data.train.output_key"),
        ("pair", {"text": "Q A"}, {}, r"only SFT trains on plain text, as in `text`"),
        ("conversation", {"text": "Q", "answer": "A"}, {}, r"set data.train.input_key, or .* data.train.text_key"),
        ("conversation", {"body": "Q A"}, {}, r"or to train on plain text, data.train.text_key"),
        ("pair", {"input": "Q", "output": "A"}, {}, r"set data.train.chosen_key and data.train.rejected_key"),
        ("pair", {"ask": "Q", "chosen": "It is so", "rejected": "It is not"}, {}, r"set data.train.prompt_key"),
        ("pair", {"chosen": "A", "rejected": "B"}, {}, r"no prompt column"),
        ("conversation", {"messages": [{"role": "robot", "content": "A"}]}, {}, r"the role 'robot'"),
        ("conversation", {"messages": [Q, {"role": "assistant"}]}, {}, r"has no content"),
        ("conversation", {"messages": []}, {}, r"holds no messages"),
        ("conversation", {"messages": [Q] * 10_001}, {}, r"limit of 10,000"),
        ("prompt", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, r"set policy.is_vlm=true"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_the_fix(write, read, kind, row, keys, message):
    with pytest.raises(UserError, match=rf"rows.jsonl:1: .*{message}"):
        read(write([row]), kind, **keys)


def test_an_empty_cell_drops_its_row(write, read):
    assert read(write("input,output\nQ, \nQ,0\n", "rows.csv")) == ["`output` is empty", ("u:Q", "0")]


def test_sharegpt_and_openai_tool_calls_come_to_the_same(write):
    schema = {"name": "f", "parameters": {"type": "object"}}
    openai = {
        "messages": [
            Q,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
            },
            {"role": "tool", "content": [{"type": "text", "text": "2"}]},
        ],
        "tools": [{"type": "function", "function": schema}],
    }
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'}
    sharegpt = {"conversations": [HUMAN, call, {"from": "observation", "value": "2"}], "tools": json.dumps([schema])}
    for row in (openai, sharegpt):
        sample, _ = Source(DatasetConfig(data_path=write([row])), "data.train", "conversation").read(0)
        calls = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
        turns = [Q, {"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "2"}]
        assert (sample.replies, sample.tools) == ([turns], openai["tools"])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Solve {} now", "Solve {x} {} now"),
        ("{}\r\nUse \\boxed{{}}.", "{x} {}\nUse \\boxed{}."),
        ("Use \\boxed{} for {}", "Use \\boxed{} for {x} {}"),
        ('Reply {"a": {"b": 1}} to {}', 'Reply {"a": {"b": 1}} to {x} {}'),
    ],
)
def test_braces_other_than_the_slot_stay_text(write, read, template, expected):
    files = {"prompt_file": write(template.encode("utf-16"), "p.txt"), "system_prompt_file": write("{S}", "s.txt")}
    assert read(write([{"input": "{x} {}"}]), **files) == [(f"s:{{S}} | u:{expected}", None)]


def test_a_prompt_file_needs_one_slot(write, read):
    with pytest.raises(UserError, match=r"prompt_file=.* must hold one \{\} .* holds 0"):
        read(write([{"input": "Q"}]), prompt_file=write("Use \\boxed{}", "p.txt"))


def test_a_rows_own_system_message_wins(write, read):
    path = write([{"messages": [S, Q, A]}, {"messages": [Q, A]}])
    rows = read(path, "conversation", system_prompt_file=write("F", "s.txt"), prompt_file=write("<{}>", "p.txt"))
    assert rows == [("", "s:S | u:<Q> | a:A"), ("s:F", "u:<Q> | a:A")]
