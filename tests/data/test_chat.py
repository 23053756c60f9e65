import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from nemo_rl.data.chat.tokenizer import JOIN_CONTENTS
from nemo_rl.data.examples import Dropped
from nemo_rl.errors import UserError

ASK = "{% if add_generation_prompt %}a:{% endif %}"
MARKED = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<eos>{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}\n{% endfor %}"
    + ASK
)
# Reasoning is kept in the last turn alone, where an empty block stands in for none.
FORGETFUL = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' and not loop.last %}"
    "{{ m.content.split('</think>')[-1] }}"
    "{% elif m.role == 'assistant' and '</think>' not in m.content %}<think></think>{{ m.content }}"
    "{% else %}{{ m.content }}{% endif %}<eos>{% endfor %}" + ASK
)
ENDS_OTHERWISE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}"
    "{{ '<eos>' if loop.last and m.role == 'assistant' else '<pad>' }}{% endfor %}" + ASK
)
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<eos>{% endfor %}"
    + ASK
)
# A tool's result stands inside the turn that called it.
RESULTS_INSIDE = (
    "{% for m in messages if m.role != 'tool' %}{{ m.role[0] }}:{{ m.content }}{% if m.tool_calls %}"
    "{{ m.tool_calls[0].function.arguments | tojson }}<pad>"
    "{% for r in messages if r.role == 'tool' %}{{ r.content }}{% endfor %}{% endif %}<eos>{% endfor %}" + ASK
)


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
USES_TOOL = {"messages": [*chat("Q"), CALL, {"role": "tool", "content": "2"}, chat("", "A")[1]], "tools": [tool("f")]}


def shown(tokenizer, example):
    """The text, with trained tokens in brackets."""
    text, inside = "", False
    for token, trained in zip(example.token_ids, example.loss_mask, strict=True):
        text += ("[" if trained else "]") * (trained != inside) + "\0"
        inside = trained
        text = text.replace("\0", tokenizer.decode([token]))
    return text + "]" * inside


def sentencepiece(template):
    """Puts a space before any text that it is given, and a BOS unless told not to."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁Hi", "▁there", ".\n", *"HQ:UAabeghilorst.\n"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Replace("▁", " ")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.mark.parametrize(
    ("template", "contents", "expected"),
    [
        (None, ["Q", "A", "R", "B"], "<bos>u:Q<eos>a:[A<eos>]u:R<eos>a:[B<eos>]"),
        (None, ["a:", "a:", "a:", "a:"], "<bos>u:a:<eos>a:[a:<eos>]u:a:<eos>a:[a:<eos>]"),
        (None, ["Q", "", "R"], "<bos>u:Q<eos>a:[<eos>]u:R<eos>"),
        (MARKED, ["Q", "A", "R", "B"], "u:Q<eos>a:[A<eos>]u:R<eos>a:[B<eos>]"),
        (
            FORGETFUL,
            ["Q", "<think>x</think>A", "A", "<think>y</think>A"],
            "u:Q<eos>a:[A<eos>]u:A<eos>a:[<think>y</think>A<eos>]",
        ),
        (FORGETFUL, ["Q", "A", "R", "B"], "u:Q<eos>a:[A<eos>]u:R<eos>a:[<think></think>B<eos>]"),
        (ENDS_OTHERWISE, ["Q", " A ", "R", "B\n"], "u:Q<pad>a:[A<pad>]u:R<pad>a:[B<eos>]"),
    ],
)
def test_ids_are_the_templates_and_only_assistant_turns_are_trained(load, tokenizer, template, contents, expected):
    tokenizer.chat_template = template or tokenizer.chat_template
    example = load([{"messages": chat(*contents)}]).train[0]
    assert example.token_ids == tokenizer.apply_chat_template(chat(*contents), return_dict=False)
    assert shown(tokenizer, example) == expected


def test_generation_markers_decide_where_there_are_any(load, tokenizer):
    tokenizer.chat_template = MARKED.replace("{% endgeneration %}", "{% endgeneration %}<pad>")
    example = load([{"messages": chat("Q", "A", "R", "B")}]).train[0]
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    assert example.loss_mask == tokenizer.apply_chat_template(chat("Q", "A", "R", "B"), **options)["assistant_masks"]


def test_there_is_one_bos_and_no_stray_space(load):
    template = "<s>{% for m in messages %}{{ 'Q:' if m.role == 'user' else 'A:' }} {{ m.content }}</s>{% endfor %}"
    tokenizer = sentencepiece(template + "{% if add_generation_prompt %}A:{% endif %}")
    rows = [{"messages": chat("Hi", "Hi there", "Hi", "there")}]
    example = load(rows, tokenizer=tokenizer, add_bos=True, add_eos=True).train[0]
    assert example.token_ids == tokenizer.apply_chat_template(rows[0]["messages"], return_dict=False)
    assert shown(tokenizer, example) == "<s>Q: Hi</s>A:[ Hi there</s>]Q: Hi</s>A:[ there</s>]"
    asked = tokenizer.apply_chat_template(rows[0]["messages"][:3], add_generation_prompt=True, return_dict=False)
    assert load(rows, "prompt", tokenizer=tokenizer).train[0].token_ids == asked


def test_a_token_that_spans_a_turns_end_is_trained(load):
    turns = "{% for m in messages %}{{ '\\nQ:' if m.role == 'user' else 'a:' }}{{ m.content }}{% endfor %}"
    tokenizer = sentencepiece(turns + ASK)
    example = load([{"messages": chat("a", "b.", "a")}], tokenizer=tokenizer).train[0]
    assert shown(tokenizer, example).endswith("[b.\n]Q:a")


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, "<s>Hi[ there</s>]"), ({"add_bos": False, "add_eos": False}, " Hi[ there]")]
)
def test_without_a_template_the_tokenizers_bos_and_an_eos_are_added(load, keys, expected):
    tokenizer = sentencepiece(JOIN_CONTENTS)
    example = load([{"input": "Hi", "output": " there"}], tokenizer=tokenizer, **keys).train[0]
    assert shown(tokenizer, example) == expected


def test_a_tokenizer_without_offsets_gets_the_same_mask(load):
    tokenizer = ByT5Tokenizer(chat_template=FORGETFUL.replace("<eos>", "</s>"))
    example = load([{"messages": chat("Q", "<think>x</think>A", "R", "<think>y</think>B")}], tokenizer=tokenizer).train[
        0
    ]
    assert shown(tokenizer, example) == "u:Q</s>a:[A</s>]u:R</s>a:[<think>y</think>B</s>]"


def test_the_final_eos_is_trained_when_it_is_also_the_pad(load, tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    example = load([{"input": "Q", "output": "A"}]).train[0]
    assert (example.token_ids[-1], example.loss_mask[-1]) == (tokenizer.pad_token_id, True)


def test_the_first_token_is_never_trained(load, tokenizer):
    tokenizer.chat_template = JOIN_CONTENTS
    assert shown(tokenizer, load([{"messages": chat("", "AB")[1:]}]).train[0]) == "A[B<eos>]"


def test_settings_choose_what_is_trained(load, tokenizer):
    rows = [{"messages": chat("Q", "A", "R", "B")}]
    last = "<bos>u:Q<eos>a:A<eos>u:R<eos>a:[B<eos>]"
    assert shown(tokenizer, load(rows, only_last_turn=True).train[0]) == last
    assert (
        shown(tokenizer, load(rows, add_generation_prompt=False).train[0])
        == "<bos>u:Q<eos>[a:A<eos>]u:R<eos>[a:B<eos>]"
    )
    rows[0]["messages"][1]["weight"] = 0
    assert shown(tokenizer, load(rows).train[0]) == last


def test_a_pair_trains_only_what_follows_its_prompt(load, tokenizer):
    pair = load([{"chosen": chat("Q", "A", "R", "B"), "rejected": chat("Q", "A", "R", "C")}], "pair").train[0]
    assert shown(tokenizer, pair.chosen) == "<bos>u:Q<eos>a:A<eos>u:R<eos>a:[B<eos>]"
    assert shown(tokenizer, pair.rejected) == "<bos>u:Q<eos>a:A<eos>u:R<eos>a:[C<eos>]"


def test_calls_are_trained_and_their_results_are_not(load, tokenizer, caplog):
    tokenizer.chat_template = WITH_TOOLS
    expected = json.dumps([tool("f")]) + 'u:Q<eos>a:[f{"x": 1}<eos>]t:2<eos>a:[A<eos>]'
    assert shown(tokenizer, load([USES_TOOL]).train[0]) == expected
    assert "chat template" not in caplog.text
    tokenizer.chat_template = RESULTS_INSIDE
    assert shown(tokenizer, load([USES_TOOL]).train[0]).endswith('u:Q<eos>a:[{"x": 1}<pad>]2<eos>a:[A<eos>]')
    tokenizer.chat_template = RESULTS_INSIDE.replace(
        "{% if m.tool_calls %}", "{% if m.tool_calls %}{{ '<bos>' if loop.last }}"
    )
    assert shown(tokenizer, load([USES_TOOL]).train[0]).endswith('u:Q<eos>a:[{"x": 1}<pad>]2<eos>a:[A<eos>]')


def test_a_template_that_knows_no_tools_gets_them_as_text_and_says_so(load, tokenizer, caplog):
    assert shown(tokenizer, load([USES_TOOL]).train[0]) == (
        f"<bos>s:You can call these tools:\n{json.dumps(tool('f'))}<eos>u:Q<eos>"
        'a:[<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><eos>]'
        "u:<tool_response>\n2\n</tool_response><eos>a:[A<eos>]"
    )
    assert "does not show tools" in caplog.text and "does not show tool calls" in caplog.text


def test_a_template_without_a_system_role_gets_it_in_the_first_user_message(load, tokenizer, caplog):
    tokenizer.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + tokenizer.chat_template
    example = load([{"system": "S", "input": "Q", "output": "A"}]).train[0]
    assert shown(tokenizer, example) == "<bos>u:S\n\nQ<eos>a:[A<eos>]"
    assert "no system role" in caplog.text


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_tools_with_different_parameters_render_as_written(load, tokenizer, write, name):
    tokenizer.chat_template = WITH_TOOLS
    rows = [{"messages": chat("Q", "A"), "tools": [tool("f", **{key: {"type": "string"}})]} for key in ("city", "date")]
    path = write(rows, name)
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    for row, example in zip(rows, load({"data_path": path}).train.usable(), strict=True):
        assert tokenizer.decode(example.token_ids) == json.dumps(row["tools"]) + "u:Q<eos>a:A<eos>"


def test_a_row_that_the_template_refuses_is_dropped_with_its_words(load, tokenizer):
    tokenizer.chat_template = "{{ raise_exception('Too many') if messages | length > 2 }}" + tokenizer.chat_template
    dropped = load([{"messages": chat("Q", "A")}, {"messages": chat("Q", "A", "R", "B")}]).train[1]
    assert str(dropped).endswith("rows.jsonl:2: the chat template refuses it (Too many)")


def test_half_a_character_in_a_tool_drops_its_row(load):
    dataset = load([USES_TOOL, USES_TOOL | {"tools": [tool("\ud83d")]}]).train
    assert dataset[1].reason == "it holds half of a character"


def test_long_conversations_are_cut_and_those_left_without_a_label_are_dropped(load, tokenizer, caplog):
    rows = [
        {"input": "Q", "output": "ABCD"},
        {"input": "Q", "output": "ABCDE" * 10**6},
        {"input": "Q" * 6, "output": "A"},
    ]
    dataset = load(rows, length=12).train
    assert [(shown(tokenizer, example), example.cut) for example in dataset.usable()] == [
        ("<bos>u:Q<eos>a:[ABCD<eos>]", False),
        ("<bos>u:Q<eos>a:[ABCDE]", True),
    ]
    assert "Dropped 1 of 3 rows" in caplog.text and "Cut 1 of 3 rows" in caplog.text
    with pytest.raises(UserError, match=r"none of the 3 rows.*no trained token is left.*max_total_sequence_length=7"):
        load(rows, length=7)


def test_a_pair_that_differs_only_past_the_cut_is_dropped(load):
    rows = [{"prompt": "Q", "chosen": f"{start}AAAA1", "rejected": "AAAAA2"} for start in "AB"]
    dataset = load(rows, "pair", length=10).train
    assert isinstance(dataset[0], Dropped) and dataset[1].cut
