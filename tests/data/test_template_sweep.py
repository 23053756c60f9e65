"""Every chat template in TRL's wheel: what the assistant said is trained on or named in a warning, and nothing else is.

Each part of each message is a word of its own, so the decoded tokens show what is trained on.
"""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from transformers import AddedToken

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.delimiters import end_token_ids
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.data.examples import Dropped
from tests import tiny

if not (TRL := importlib.util.find_spec("trl")):
    pytest.skip("needs TRL; run with `uv run --group bench`", allow_module_level=True)
FOLDER = Path(TRL.origin).with_name("chat_templates")
QUICK = [
    "deepseek_r1_distill",
    "gemma4_v5",
    "glm4moe",
    "gptoss",
    "llama3_1",
    "mistral_v2",
    "qwen3",
    "qwen3_training",
    "smolvlm",
]
NAMES = sorted({*QUICK, *(file.stem for file in FOLDER.glob("*.jinja"))})

# By the start of a template's name: the tokenizer's EOS, and then the other tokens at which sampling must stop.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma": "<eos> <end_of_turn>",
    "gemma4 diffusion_gemma": "<eos> <turn|> <|tool_response>",
    "gemma4_v2 gemma4_v6": "<eos> <turn|>",  # They end a call as they do a reply.
    "glm": "<|endoftext|> <|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics smolvlm": "<eos> <end_of_utterance>",
    "inkling": "<eos> <|content_model_end_sampling|>",
    "laguna": "<eos> </assistant>",
    "lfm2 nemotron olmo3 phi4 qwen smollm2": "<|endoftext|> <|im_end|>",
    "llama3": "<eos> <|eot_id|>",
    "llava mistral": "</s>",
    "muse": "<eos> <|eot|>",
    "phi3 phi4_mini": "<|endoftext|> <|end|>",
}
SPECIAL = r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_\w+>|</s>|<sop>|\[/?[A-Z_]{4,}\]"
ORDINARY = r"</?(?:think|tool_call|tool_response|function_calls|arg_key|arg_value|assistant|user)>"
WARNED = {"Reason": "reasoning", "Beside": "text beside a tool call", "Call": "tool calls", "Argument": "tool calls"}


def user(number):
    return {"role": "user", "content": f"User{number}x?"}


def reply(number, reasoning=None, calls=(), beside=False):
    """`reasoning` is the field that holds it."""
    message = {"role": "assistant", "content": f"Beside{number}x." * beside if calls else f"Answer{number}x."}
    if reasoning == "content":
        message["content"] = f"<think>\nReason{number}x.\n</think>\n\n{message['content']}"
    elif reasoning:
        message[reasoning] = f"Reason{number}x."
    functions = {f"call0000{own}": {"name": f"Call{own}x", "arguments": {"town": f"Argument{own}x"}} for own in calls}
    made = [{"id": own, "type": "function", "function": function} for own, function in functions.items()]
    return message | ({"tool_calls": made} if calls else {})


def result(number):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": f"Result{number}x"}


TOWN = {"type": "object", "properties": {"town": {"type": "string", "description": "Schema0x"}}, "required": ["town"]}
TOOLS = [
    {"type": "function", "function": {"name": f"Call{number}x", "description": "Schema1x", "parameters": TOWN}}
    for number in (1, 2)
]
CONVERSATIONS = {
    "one turn": [user(1), reply(1)],
    "three turns": [
        {"role": "system", "content": "System1x."},
        user(1),
        reply(1),
        user(2),
        reply(2),
        user(3),
        reply(3),
    ],
    "a last call": [user(1), reply(1, calls=[1])],
    "a call": [user(1), reply(1, calls=[1]), result(1), reply(2), user(2), reply(3)],
    "text beside a call": [user(1), reply(1, calls=[1], beside=True), result(1), reply(2), user(2), reply(3)],
    "text beside a last call": [user(1), reply(1, calls=[1], beside=True)],
    "two calls at once": [user(1), reply(1, calls=[1, 2]), result(1), result(2), reply(2)],
    "two calls in turn": [user(1), reply(1, calls=[1]), result(1), reply(2, calls=[2]), result(2), reply(3)],
    "a call in a later turn": [user(1), reply(1, calls=[1]), result(1), reply(2), user(2), reply(3, calls=[2])],
}
for field in ("content", "reasoning_content", "thinking"):
    CONVERSATIONS |= {
        f"reasoning in {field}": [user(1), reply(1, field)],
        f"two turns with reasoning in {field}": [user(1), reply(1, field), user(2), reply(2, field)],
        f"a call with reasoning in {field}": [user(1), reply(1, field, calls=[1]), result(1), reply(2, field)],
    }
ROWS = [{"messages": messages, "tools": TOOLS if "call" in name else None} for name, messages in CONVERSATIONS.items()]


def stops_of(name):
    starts = {start: stops for starts, stops in STOPS.items() for start in starts.split() if name.startswith(start)}
    return starts[max(starts, key=len)].split()


def tokenizer_of(name, tiny_vlm):
    tokenizer, source = tiny.tokenizer(), (FOLDER / f"{name}.jinja").read_text()
    tokenizer.add_tokens([AddedToken(token, special=True) for token in re.findall(SPECIAL, source) + stops_of(name)])
    tokenizer.add_tokens(re.findall(ORDINARY, source))
    tokenizer.eos_token, tokenizer.chat_template = stops_of(name)[0], source
    if name.startswith(("idefics", "llava", "smolvlm")):  # These take only lists of parts, as `is_vlm` gives them.
        vars(tokenizer)["processor"] = load_tokenizer(
            PolicyConfig(model_name=tiny_vlm("smolvlm"), is_vlm=True)
        ).processor
    return tokenizer


def words(text):
    return set(re.findall(r"[A-Z][a-z]+\dx", text))


def faults(tokenizer, stops, messages, example, told):
    """Yield all that is wrong with one example, given the warnings about it."""
    runs = itertools.groupby(zip(example.token_ids, example.loss_mask, strict=True), lambda pair: pair[1])
    trained = [tokenizer.decode([token for token, _ in run]) for on, run in runs if on]
    said = words(json.dumps([message for message in messages if message["role"] == "assistant"]))
    learnt, shown = words("\n".join(trained)), words(tokenizer.decode(example.token_ids))
    if learnt - said:
        yield f"trains on {learnt - said}"
    hidden = {word for word in (said & shown) - learnt if not word.startswith("Call")}  # Schemas name the tools.
    if hidden and "block leaves out" not in told:
        yield f"does not train on {hidden}, which the template shows"
    expected = {WARNED.get(word[:-2], "assistant's text,") for word in said - learnt}
    # DiffusionGemma moves a call's text after the result, where it runs on into the next reply's header.
    moved = [message["content"].strip() for message in messages[:-1] if "tool_calls" in message]
    if not all(piece.rstrip().endswith(tuple(stops)) for piece in trained if piece not in moved):
        expected.add("stops sampling")
    named = {name for name in [*WARNED.values(), "assistant's text,", "stops sampling"] if name in told}
    if named != expected:
        yield f"warns of {named}, not {expected}: {trained}"
    if "stops sampling" in expected and "<|end|>" not in "".join(trained):  # Only gpt-oss's earlier turns lack one.
        yield f"does not train the end of a turn: {trained}"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.nightly] * (name not in QUICK)) for name in NAMES]
)
def test_what_the_assistant_said_is_trained_or_named(name, load, tiny_vlm, caplog, monkeypatch):
    monkeypatch.setattr("nemo_rl.data.encoding.WARNINGS", 2 * len(ROWS))
    tokenizer, stops, found = tokenizer_of(name, tiny_vlm), stops_of(name), []
    switches = [key for key in ("enable_thinking", "thinking") if re.search(rf"[ (]{key}\b", tokenizer.chat_template)]
    for kwargs in [None, *({key: on} for key in switches[:1] for on in (True, False))]:
        assert set(tokenizer.convert_ids_to_tokens(end_token_ids(tokenizer, kwargs))) == set(stops)
        caplog.clear()
        dataset = load(ROWS, tokenizer=tokenizer, length=20_000, template_kwargs=kwargs).train
        for index, (title, messages) in enumerate(CONVERSATIONS.items()):
            example = dataset[index]
            told = " ".join(line.split(";")[0] for line in caplog.messages if f"rows.jsonl:{index + 1}: " in line)
            if isinstance(example, Dropped):
                refused = "the chat template refuses it" in told and index > 1
                found += [] if refused else [f"{title}, {kwargs}: {example}"]
            else:
                found += [f"{title}, {kwargs}: {fault}" for fault in faults(tokenizer, stops, messages, example, told)]
    assert not found, "\n".join(found)
