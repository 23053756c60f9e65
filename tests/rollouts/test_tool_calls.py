"""Tool calls and reasoning in each family's form: written by hand, and by the chat templates in TRL's wheel."""

import importlib.util
import json
import re
import typing
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AddedToken

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.chat.replies import ReplyParser
from nemo_rl.data.chat.response_templates import CALLS
from tests import tiny
from tests.rollouts.talking import TOOLS, Talker, results, user

ARGUMENTS = {"days": 2, "town": ' Tromsø, "N"\n<b>', "units": {"hot": True, "scale": [1.5, "7"]}}
JSON = '{"town": "7", "days": 2}'
WRITTEN = [
    ("hermes", f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'),
    ("hermes", f'<tool_call>[{{"name": "weather", "arguments": {json.dumps(JSON)}}}]</tool_call>'),
    (
        "qwen3_coder",
        "<tool_call>\n<function=weather>\n<parameter=town>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    (
        "glm",
        "<tool_call>weather\n<arg_key>town</arg_key>\n<arg_value>7</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call>",
    ),
    ("gemma4", '<|tool_call>call:weather{days:2,town:<|"|>7<|"|>}<tool_call|>'),
    ("gpt_oss", f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}"),
    ("gpt_oss", f" to=functions.weather<|channel|>commentary json<|message|>{JSON}"),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{JSON}"),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{JSON}"),
    ("mistral_json", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}, "id": "abcDEF123"}}]'),
    ("llama3", f'{{"name": "weather", "parameters": {JSON}}}'),
    ("llama3", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {JSON}}}'),
]


def talker(form, text=""):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken(t, special=True) for t in re.findall(r"<\|[^<>]+>|<\w+\|>|\[[A-Z_]+\]", text)])
    return Talker(tokenizer, settings={"response_template": form})


def functions(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def test_the_recipe_can_name_every_form():
    names = typing.get_args(typing.get_args(TokenizerConfig.model_fields["response_template"].annotation)[0])
    assert set(names) == set(CALLS) == {form for form, _ in WRITTEN}


@pytest.mark.parametrize(("form", "text"), WRITTEN, ids=[form for form, _ in WRITTEN])
def test_a_call_is_parsed_and_any_part_of_one_is_text(form, text):
    talk = talker(form, text)
    reply = talk.ask([user("Q")], text + "<eos>", TOOLS)
    assert (reply.message["content"], functions(reply.message)) == (None, [("weather", {"town": "7", "days": 2})])
    assert (reply.message["tool_calls"][0]["id"] == "abcDEF123") == ("abcDEF123" in text)
    assert talk.ask([user("Q")], text + "<eos>").message == {"role": "assistant", "content": text}

    parser = talk.model.contexts.parser
    assert parser.text(talk.encode(text + "<pad><eos>")) == text
    for size in range(text.rindex("2") + 1):
        assert parser.parse(text[:size], "a:", TOOLS) == {"content": text[:size]}


@pytest.mark.parametrize(
    "body",
    ["[]", "7", '{"arguments": {}}', '{"name": 1}', '{"name": "f", "arguments": [1]}', '{"name": "\\ud800"}']
    + [f'{{"name": "f", "arguments": {{"x": {value}}}}}' for value in ("NaN", '"\\ud800"', "[" * 300 + "]" * 300)],
    ids=lambda body: body[:36],
)
def test_a_malformed_call_comes_back_as_text(body):
    reply = talker("hermes").ask([user("Q")], f"<tool_call>{body}</tool_call><eos>", TOOLS)
    assert (reply.message["content"], reply.finish_reason) == (f"<tool_call>{body}</tool_call>", "stop")


def test_an_argument_may_hold_a_closing_tag_or_refer_to_a_definition():
    tools = [{"function": {"name": "f", "parameters": {"properties": {"at": {"$ref": "#/$defs/Place"}}}}}]
    text = '<tool_call><function=f><parameter=x>a</function>b</parameter><parameter=at>{"y": 1}</parameter></function>'
    parsed = talker("qwen3_coder").ask([user("Q")], text, tools).message
    assert functions(parsed) == [("f", {"x": "a</function>b", "at": {"y": 1}})]


PIECES = sorted({piece for _, text in WRITTEN for piece in re.findall(r"<[^<>]+>|\[[A-Z_]+\]|[^<\[]+", text)})


@pytest.mark.parametrize("form", CALLS)
def test_any_reply_can_be_sent_back(form):
    talk = talker(form, "".join(PIECES))

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from(PIECES), max_size=8))
    def check(pieces):
        talk.restart()
        reply = talk.ask([user("Q")], "".join(pieces) + "<eos>", TOOLS)
        talk.ask([user("Q"), reply.message, user("R")], tools=TOOLS)
        assert talk.read.endswith("<eos>u:R<eos>a:")

    check()


QUICK = ["gemma4_v10", "glm4moe", "gptoss", "llama3_1", "mistral_medium_3_5", "qwen2_5", "qwen3", "qwen3_5_think"]


def template_names():
    if not importlib.util.find_spec("trl"):
        return []
    from tests.data.test_template_sweep import NAMES

    # Those that are left out at the end of the name take no tools, or are variants for training.
    families = ("qwen2_5", "qwen3", "llama3_", "gemma4", "gptoss", "glm", "mistral_l", "mistral_m", "nemotron")
    names = [
        name for name in NAMES if name.startswith(families) and not name.endswith(("training", "_vl", "llama3_1_v2"))
    ]
    return [pytest.param(name, marks=[pytest.mark.nightly] * (name not in QUICK)) for name in names]


@pytest.mark.parametrize("name", template_names())
def test_a_tool_loop_reads_what_the_real_template_writes(name, caplog):
    from tests.data.test_template_sweep import stops_of, tokenizer_of

    tokenizer = tokenizer_of(name, None)
    talk, ends = Talker(tokenizer), "|".join(map(re.escape, stops_of(name)))

    def rendered(messages, ask=True):
        return tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=ask)

    def as_sampled(messages):
        """The last message as a model would write it, after the generation prompt."""
        prompt, whole = rendered(messages[:-1]), rendered(messages, ask=False)
        if not whole.startswith(prompt):  # The generation prompt has an empty block of reasoning.
            prompt = re.sub(r"<\|channel>thought\n(<channel\|>)?$|<think>\s*</think>\s*$", "", prompt)
        if name == "gptoss":  # It drops a call's reasoning once an answer follows.
            whole, prompt = whole.rpartition(prompt[-40:])[2], ""
        assert whole.startswith(prompt)
        text = whole.removeprefix(prompt) + ("<|observation|>" if "tool_calls" in messages[-1] else "<|user|>")
        return text[: re.search(ends, text).end()]

    call = {"id": "abcDEF123", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    with suppress(TemplateError):  # Llama takes one call at a time, and gpt-oss shows only the first.
        if rendered([user("Q"), said | {"tool_calls": [call, call]}], ask=False).count("Troms") == 2:
            said["tool_calls"].append(call | {"id": "abcDEF124"})
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Hmm.")
    thinks = "Hmm." in rendered([user("Q"), said | thought], ask=False)
    thinks &= not re.search(r"(</think>|<channel\|>)\s*$", rendered([user("Q")]))
    said |= thought if thinks else {}

    sampled = as_sampled([user("Q"), said])
    reply = talk.ask([user("Q")], sampled, TOOLS)
    assert talk.read == rendered([user("Q")])
    assert functions(reply.message) == [("weather", ARGUMENTS)] * len(said["tool_calls"])
    assert (reply.message["content"], reply.message.get("reasoning_content")) == (None, "Hmm." if thinks else None)
    shown = ReplyParser(tokenizer, talk.model.policy).text(talk.encode(sampled))
    assert shown == re.sub(f"({ends})$", "", sampled)

    for own, made in zip(said["tool_calls"], reply.message["tool_calls"], strict=True):
        own["id"] = made["id"]
    plain = [user("Q"), said, *results(reply)]
    sent = [user("Q"), {key: reply.message[key] for key in ("role", "content", "tool_calls")}, *results(reply)]
    talk.ask(sent, tools=TOOLS)
    assert talk.read == rendered(plain)

    answer = {"role": "assistant", "content": "Wet."} | (thought if thinks else {})
    second = talk.ask(sent, as_sampled([*plain, answer]), TOOLS)
    assert second.message["content"].strip() == "Wet."
    talk.ask([*sent, second.message, user("R")], tools=TOOLS)
    assert talk.read == rendered([*plain, answer, user("R")])

    # A reply in another form than the template's own is continued too, wherever the template keeps its prompt.
    talk.restart()
    odd = re.sub(r"""(['"]): """, r"\1:  ", sampled).replace("days:2", "days: 2")
    reply = talk.ask([user("Q")], odd, TOOLS)
    talk.ask([user("Q"), reply.message, *results(reply)], tools=TOOLS)
    assert odd != sampled
    assert talk.continued == rendered(plain).startswith(rendered([user("Q")]))
    assert talk.read.replace(odd, sampled) == rendered(plain)
    assert not caplog.messages


@pytest.mark.nightly
def test_every_real_template_holds_a_conversation_and_takes_tools(tiny_vlm):
    pytest.importorskip("trl")
    from tests.data.test_template_sweep import NAMES, stops_of, tokenizer_of

    faults = []
    for name in NAMES:
        tokenizer = tokenizer_of(name, tiny_vlm)
        talk, messages = Talker(tokenizer), [user("Q")]
        talk.ask(messages)
        says = "</think>Hi" if talk.read.rstrip().endswith("<think>") else "Hi"
        for _ in range(3):
            messages += [talk.ask(messages, says + stops_of(name)[-1]).message, user("R")]
        talk.ask(messages)
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        shown = parts if "processor" in vars(tokenizer) else messages
        whole = tokenizer.apply_chat_template(shown, tokenize=False, add_generation_prompt=True)
        # The model's replies have a form of their own, so only what stands before and after them is compared.
        ours, theirs = (
            (text.partition("Q")[0], text.count("Hi"), re.sub(r"^\s*(</think>)?\s*", "", text.rpartition("Hi")[2]))
            for text in (talk.read, whole)
        )
        if ours != theirs:
            faults.append(f"{name} reads {ours[1:]}, not {theirs[1:]}")
        plain = talk.encode("Hi" + stops_of(name)[0])
        if talk.model.contexts.parser.text(plain) != tokenizer.decode(plain, skip_special_tokens=True):
            faults.append(f"{name} changes the text of a reply with no call")
        talk.ask([user("Q")], tools=TOOLS)
        if "Forecasts." not in talk.read:
            faults.append(f"{name} does not show the tools")
    assert not faults, "\n".join(faults)


def test_gpt_oss_may_write_text_beside_reasoning_and_a_call():
    pytest.importorskip("trl")
    from tests.data.test_template_sweep import tokenizer_of

    tokenizer = tokenizer_of("gptoss", None)
    talk, header = Talker(tokenizer), "<|end|><|start|>assistant<|channel|>commentary"
    says = f"<|channel|>analysis<|message|>Hmm.{header}<|message|>Wait.{header} to=functions.weather<|message|>{{}}"
    reply = talk.ask([user("Q")], says + "<|call|>", TOOLS)
    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Hmm.", "Wait.")
    talk.ask([user("Q"), reply.message, *results(reply)], tools=TOOLS)
    assert "<|channel|>analysis<|message|>Hmm.\nWait.<|end|>" in talk.read
    # A reply with no call reaches an environment without special tokens.
    assert talk.model.contexts.parser.text(talk.encode("<|channel|>final<|message|>4<|return|>")) == "final4"


@pytest.mark.parametrize(
    ("think_tags", "parts"), [(True, ("Wet.", "Hmm.")), (False, ("<think>Hmm.</think>Wet.", None))]
)
def test_think_tags_are_read_on_request_where_the_template_knows_none(think_tags, parts):
    talk = Talker(tiny.tokenizer(), settings={"think_tags": think_tags})
    message = talk.ask([user("Q")], "<think>Hmm.</think>Wet.<eos>").message
    assert (message["content"], message.get("reasoning_content")) == parts
    talk.ask([user("Q"), message, user("And then?")])
    assert talk.continued
