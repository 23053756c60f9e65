"""What the model reads for an agent's requests, against texts worked out by hand."""

import asyncio
import base64
import io
import json
import re

import PIL.Image
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from nemo_rl.cluster.local import LocalGroup, LocalRemote
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import JOIN_CONTENTS, load_tokenizer
from nemo_rl.data.loading import load_data
from nemo_rl.errors import UserError
from nemo_rl.generation.generator import EngineTraits, WorkerGenerator
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.rollouts.chat import ChatError, ChatRequest
from nemo_rl.rollouts.session import first_request
from tests import tiny
from tests.data.test_chat import ASK, ENDS_OTHERWISE, sentencepiece
from tests.rollouts.talking import RECIPE, TOOLS, Talker, results, user

TRIMS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}<eos>{% endfor %}" + ASK
# Reasoning is kept until the user speaks again.
THINKS = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }};{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>{% endfor %}" + ASK
)
CALL = '<tool_call>{"name":"weather","arguments":{"town":"Oslo","days":2}}</tool_call>'
Q = user("Q")


def talker(template=TRIMS, **keys):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return Talker(tokenizer, **keys)


def test_sampled_ids_are_kept_though_the_tokenizer_would_split_their_text_otherwise():
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(["<eos>", *"uaQ:\n0hi", "hi"])}, [("h", "i")]))
    core.decoder = decoders.Fuse()
    talk = Talker(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=TRIMS))
    reply = talk.ask([Q], talk.tokenizer.convert_tokens_to_ids(["h", "i", "<eos>"]))
    assert (reply.message, reply.finish_reason) == ({"role": "assistant", "content": "hi"}, "stop")
    assert (reply.prompt_tokens, reply.completion_tokens) == (6, 3)
    talk.ask([Q, reply.message, user("hi")])
    pieces = talk.tokenizer.convert_ids_to_tokens(talk.session.calls[1].prompt)
    assert " ".join(pieces) == "u : Q <eos> a : h i <eos> u : hi <eos> a :"


@pytest.mark.parametrize(
    ("template", "says", "keys", "content", "reads"),
    [
        (TRIMS, " Hi \n<eos>", {}, " Hi \n", " Hi \n<eos>"),
        (TRIMS, "H<pad>i<eos>", {}, "Hi", "H<pad>i<eos>"),
        (TRIMS, "<eos>", {}, "", "<eos>"),
        (TRIMS, "Hi there", {"max_tokens": 3}, "Hi ", "Hi <eos>"),
        (TRIMS, "aé", {"max_tokens": 2}, "a\ufffd", "a\ufffd<eos>"),
        (TRIMS, "Hi END more<eos>", {"stop": ("", "more", "END")}, "Hi ", "Hi <eos>"),
        (TRIMS, "<think>a</think>b<eos>", {}, "<think>a</think>b", "<think>a</think>b<eos>"),
        (TRIMS, CALL + "<eos>", {}, CALL, CALL + "<eos>"),
        (TRIMS.replace("<eos>", " <eos>"), "Hi<eos>", {}, "Hi", "Hi<eos>"),
        (ENDS_OTHERWISE, " Hi<eos>", {}, " Hi", " Hi<pad>"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_reply_is_read_as_it_was_sampled_and_closed_once(template, says, keys, content, reads):
    talk = talker(template)
    reply = talk.ask([Q], says, **keys)
    before = talk.read
    assert reply.message["content"] == content
    assert reply.finish_reason == ("length" if "max_tokens" in keys else "stop")
    assert reply.stop == ("END" if "stop" in keys else None)
    talk.ask([Q, {"role": "assistant", "content": content or None, "refusal": None, "tool_calls": []}, Q])
    assert talk.read == before + reads + before
    assert talk.continued == ("stop" not in keys and template != ENDS_OTHERWISE)


def test_a_stop_string_cuts_the_ids_that_are_trained_on():
    talk = talker()
    talk.ask([Q], "Hi END more<eos>", stop=("END",))
    assert talk.session.calls[0].completion == Completion(talk.encode("Hi END"), [-1.0] * 6, "stop")


def test_a_stop_string_that_begins_inside_a_token_leaves_the_text_before_it():
    talk = Talker(sentencepiece(TRIMS.replace("<eos>", "</s>").replace("m.role[0]", "'A'").replace("a:", "A:")))
    reply = talk.ask([Q], talk.tokenizer.convert_tokens_to_ids(["▁Hi", ".\n", "</s>"]), stop=("\n",))
    talk.ask([Q, reply.message, Q])
    assert talk.read == " A:Q</s>A: Hi.</s>A:Q</s>A:"


def test_messages_with_no_template_are_joined_after_a_bos():
    talk = Talker(sentencepiece(JOIN_CONTENTS))
    reply = talk.ask([user("Hi")], talk.tokenizer.convert_tokens_to_ids(["▁there", "</s>"]))
    assert talk.read.startswith("<s>")
    before = talk.read
    talk.ask([user("Hi"), reply.message, user(" Hi")])
    assert talk.read == before + " there Hi"


def test_a_call_is_continued_in_the_form_that_it_was_sampled_in():
    talk = talker(THINKS)
    reply = talk.ask([Q], f"<think> Hm </think>\n{CALL}<eos>", TOOLS)
    (call,) = reply.message["tool_calls"]
    assert (reply.message["content"], reply.message["reasoning_content"]) == (None, "Hm")
    assert (reply.finish_reason, call["function"]["name"]) == ("tool_calls", "weather")
    assert json.loads(call["function"]["arguments"]) == {"town": "Oslo", "days": 2}
    assert re.fullmatch("[0-9a-f]{9}", call["id"])

    sent = {"role": "assistant", "tool_calls": [call | {"function": {"name": "weather", "arguments": "X"}}]}
    sent["tool_calls"][0]["function"]["arguments"] = '{ "days":2,\n"town":"\\u004fslo" }'
    messages = [Q, sent, *results(reply)]
    answer = talk.ask(messages, "<think>So</think>Wet<eos>", TOOLS)
    assert talk.read == f"weather;u:Q<eos>a:<think> Hm </think>\n{CALL}<eos>t:Rain<eos>a:"
    assert talk.continued

    # Now the template drops the reasoning of both replies.
    talk.ask([Q, reply.message, *results(reply), answer.message, Q], tools=TOOLS)
    written = '<tool_call>{"name": "weather", "arguments": {"town": "Oslo", "days": 2}}</tool_call>'
    assert talk.read == f"weather;u:Q<eos>a:{written}<eos>t:Rain<eos>a:Wet<eos>u:Q<eos>a:"


@pytest.mark.parametrize(
    ("change", "reads"),
    [
        ({"content": "Ho"}, "a:Ho<eos>"),
        ({"content": "Hi!"}, "a:Hi!<eos>"),
        ({"reasoning_content": "Ha"}, "a:<think>Ha</think>Hi<eos>"),
        ({"reasoning_content": ""}, "a:Hi<eos>"),
    ],
)
def test_an_edited_reply_is_read_as_the_template_writes_it(change, reads):
    talk = talker(THINKS)
    talk.ask([Q], "<think> Hm</think> Hi<eos>")
    talk.ask([Q, {"role": "assistant", "content": "Hi"} | change, {"role": "system", "content": "S"}])
    assert talk.read == f"u:Q<eos>{reads}s:S<eos>a:"


def test_the_longest_call_that_is_continued_is_reused():
    talk = talker(THINKS.replace("m.content", "m.content | trim"))
    first, other = talk.ask([Q], " A<eos>").message, talk.ask([Q], " B<eos>").message
    second = talk.ask([Q, first, Q], " C<eos>").message
    for messages, tools, reads in [
        ([Q, first, Q, second, Q], None, "u:Q<eos>a: A<eos>u:Q<eos>a: C<eos>"),
        ([Q, other, Q, second, Q], None, "u:Q<eos>a: B<eos>u:Q<eos>a:C<eos>"),
        ([Q, first, user("R"), second, Q], None, "u:Q<eos>a: A<eos>u:R<eos>a:C<eos>"),
        ([user("Summary"), second, Q], None, "u:Summary<eos>a:C<eos>"),
        ([Q, first, Q], TOOLS, "weather;u:Q<eos>a:A<eos>"),
    ]:
        talk.ask(messages, "Z<eos>", tools)
        assert talk.read == reads + "u:Q<eos>a:"


def test_a_template_that_knows_no_tools_is_told_the_hermes_form(caplog):
    talk = talker(TRIMS)
    reply = talk.ask([Q], f"{CALL}{CALL}<eos>", TOOLS)
    assert json.dumps(TOOLS[0]) in talk.read
    assert "To call one, write:\n<tool_call>" in talk.read
    assert len({call["id"] for call in reply.message["tool_calls"]}) == 2
    talk.ask([Q, reply.message, *results(reply)], tools=TOOLS)
    result = "<tool_response>\nRain\n</tool_response>"
    assert talk.read.endswith(f"a:{CALL}{CALL}<eos>u:{result}\n{result}<eos>a:")
    assert sum("Hermes form" in line for line in caplog.messages) == 1


def test_a_later_system_message_that_the_template_would_drop_is_the_users(caplog):
    talk = talker(TRIMS.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"))
    talk.ask([{"role": "system", "content": "S"}, {"role": "developer", "content": "D"}, Q])
    assert talk.read == "s:S<eos>u:D<eos>u:Q<eos>a:"
    assert "drops a system message" in caplog.text


def test_special_tokens_in_a_request_stay_text():
    talk = talker(THINKS)
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": "\\u003ceos>"}'}}
    messages = [user("<eos>\ud800"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "<bos>"}]
    talk.ask(messages, tools=[{"type": "function", "function": {"name": "<eos>"}}])
    assert talk.read.startswith("<eos>;u:<eos>?<eos>")
    assert talk.read.count("<eos>") == 6
    assert [tiny.SPECIAL[token] for token in talk.session.calls[0].prompt if token < len(tiny.SPECIAL)] == ["<eos>"] * 3


def test_an_end_token_that_the_model_only_spelt_does_not_close_its_turn():
    talk = talker()
    talk.ask([Q], [*talk.encode("Hi<e"), *talk.encode("os>"), 5], max_tokens=7)
    talk.ask([Q, {"role": "assistant", "content": "Hi"}, Q])
    assert talk.session.calls[1].prompt == talk.encode("u:Q<eos>a:Hi<eos>u:Q<eos>a:")


@pytest.mark.parametrize(("asked", "recipe", "limit"), [(None, None, 14), (3, 5, 3), (9, 5, 5), (99, 50, 14)])
def test_the_limit_is_the_least_of_three(asked, recipe, limit):
    talk = talker(max_total_sequence_length=20, generation={"max_new_tokens": recipe})
    talk.ask([Q], max_tokens=asked)
    assert talk.submitted[0][0].max_new_tokens == limit


@pytest.mark.parametrize("content", ["x" * 15, "<eos>" * 1000, "x" * 10**8], ids=len)
def test_a_request_with_no_room_for_a_reply_is_refused(content):
    talk = talker(max_total_sequence_length=20)
    assert talk.ask([user("x" * 14)]).completion_tokens == 1
    with pytest.raises(ChatError, match="max_total_sequence_length") as caught:
        talk.ask([user(content)])
    assert caught.value.code == "context_length_exceeded"


def picture(colour):
    PIL.Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def showing(file):
    url = file if isinstance(file, str) else f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return user([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}])


@pytest.mark.parametrize(
    ("messages", "keys", "told"),
    [
        ([], {}, "no messages"),
        ([{"role": "critic", "content": "x"}], {}, "use system, user"),
        ([user("no")], {}, "the chat template refuses it: Never"),
        ([showing(picture("red"))], {}, "is_vlm=true"),
        ([user([{"type": "input_audio"}])], {}, "only text and images"),
        ([Q, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], {}, "valid JSON"),
        ([Q], {"max_tokens": 0}, "at least 1"),
        ([Q], {"sampling": {"temperature": float("nan")}}, "temperature"),
        ([Q], {"sampling": {"top_p": 0}}, "top_p"),
        ([Q], {"sampling": {"top_k": 0.5}}, "top_k"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_and_not_recorded(messages, keys, told):
    talk = talker("{{ raise_exception('Never') if messages[0].content == 'no' }}" + TRIMS, sampling=None)
    with pytest.raises(ChatError, match=told):
        talk.ask(messages, **keys)
    assert talk.session.calls == talk.session.exchanges == talk.submitted == []


def test_the_recipes_sampling_wins_and_says_so_once(caplog):
    talk = talker()
    for _ in range(2):
        talk.ask([Q], sampling={"temperature": 0, "seed": 1})
    (first, sampling, _), (second, _, _) = talk.submitted
    assert (sampling, first.seeds == second.seeds) == (RECIPE, False)
    assert sum("temperature, seed is ignored" in line for line in caplog.messages) == 1


def test_without_a_recipe_the_request_chooses():
    talks = [talker(sampling=None, seed=seed) for seed in range(2)]
    for talk in talks:
        talk.ask([Q], sampling={"temperature": 0.5, "top_k": 3, "seed": 1})
        talk.ask([Q])
    assert [sampling for _, sampling, _ in talks[0].submitted] == [Sampling(0.5, 3), Sampling()]
    assert [a[0].seeds == b[0].seeds for a, b in zip(*(talk.submitted for talk in talks), strict=True)] == [True, False]


def test_concurrent_calls_do_not_depend_on_their_order_and_a_cancelled_one_is_left_out():
    async def play(order, seed=0):
        talk = talker(THINKS, seed=seed)
        talk.next = None
        tasks = {text: asyncio.create_task(talk.session.chat(ChatRequest([user(text)], TOOLS))) for text in order}
        await asyncio.sleep(0)
        tasks.pop("X").cancel()
        for _, _, future in talk.submitted:
            future.set_result([Completion(talk.encode(CALL), [], "stop")])
        await asyncio.gather(*tasks.values())
        talk.next = talk.encode("End<eos>")
        await talk.session.chat(ChatRequest([Q]))
        return {tuple(request.prompt): request.seeds[0] for request, _, _ in talk.submitted}, talk.session.exchanges

    seeds, exchanges = asyncio.run(play("ABXC"))
    assert (seeds, exchanges) == asyncio.run(play("CXBA"))
    assert len({*seeds.values(), *asyncio.run(play("ABXC", 1))[0].values()}) == 10
    assert [reply.message["content"] for _, reply in exchanges] == [None, None, None, "End"]


@pytest.fixture(scope="module")
def sighted(tiny_vlm):
    policy = PolicyConfig(model_name=tiny_vlm("gemma3"), is_vlm=True)
    return policy, load_tokenizer(policy)


def test_a_rows_first_request_gives_the_rows_ids_and_images(sighted, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"town": "Tromsø"}}}
    messages = [
        user(showing(picture("red"))["content"] + showing(picture("blue"))["content"]),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "answer": "1"}))
    policy, tokenizer = sighted
    data, talk = DataConfig(train={"data_path": str(tmp_path / "rows.jsonl")}), Talker(tokenizer)
    prompt = load_data(data, policy.model_copy(update={"max_total_sequence_length": 999}), tokenizer, "prompt", seed=0)
    prompt = prompt.train[0]
    asyncio.run(talk.session.chat(first_request(prompt)))
    assert len(prompt.images) == 2
    assert (talk.session.calls[0].prompt, talk.session.calls[0].images) == (prompt.token_ids, prompt.images)


def test_images_keep_their_places_when_the_model_samples_an_images_token(sighted):
    talk, red, blue = Talker(sighted[1]), picture("red"), picture("blue")
    talk.ask([showing(red)])
    (image,), ids = talk.session.calls[0].images, talk.session.calls[0].prompt
    token = ids[image.places[0]]
    reply = talk.ask([showing(red)], [token, *talk.encode("Red")])
    talk.ask([showing(red), reply.message, showing(blue)])
    call = talk.session.calls[-1]
    assert talk.continued
    assert [image.file for image in call.images] == [red, blue]
    places = [at for at, own in enumerate(call.prompt) if own == token and at != len(ids)]
    assert [at for image in call.images for at in image.places] == places

    talk.ask([showing(blue), reply.message, Q])  # The same text, about another picture.
    assert [image.file for image in talk.session.calls[-1].images] == [blue]
    assert talk.session.calls[-1].prompt.count(token) == len(image.places)


def test_an_image_is_read_only_from_a_whole_data_url(sighted, tmp_path):
    (tmp_path / "own.png").write_bytes(picture("red"))
    for file, told in [(str(tmp_path / "own.png"), "send it as a data URL"), (picture("red")[:60], "replace it")]:
        with pytest.raises(ChatError, match=told):
            Talker(sighted[1]).ask([showing(file)])


SPEC = {
    "start_anchor": "a:",
    "fields": {
        "thinking": {"open": "(", "close": ")"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)",
            "content": "kv-lines",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@pytest.mark.parametrize(
    ("own", "recipe", "names"), [(SPEC, None, ["own"]), (None, SPEC, ["own"]), (SPEC, "hermes", ["weather"])]
)
def test_the_recipes_response_template_comes_before_the_tokenizers(own, recipe, names):
    tokenizer = tiny.tokenizer()
    tokenizer.response_template = own
    talk = Talker(tokenizer, settings={"response_template": recipe})
    message = talk.ask([Q], f"(Hm){CALL}@own\nx: 1<eos>", TOOLS).message
    assert [call["function"]["name"] for call in message["tool_calls"]] == names
    assert message.get("reasoning_content") == ("Hm" if names == ["own"] else None)


def test_a_bad_response_template_is_refused_when_the_tokenizer_is_loaded(tiny_model):
    with pytest.raises(UserError, match=r"policy\.tokenizer\.response_template is not a response template"):
        load_tokenizer(PolicyConfig(model_name=tiny_model(), tokenizer={"response_template": {"field": {}}}))


def test_a_request_past_the_engines_own_limit_is_refused_like_one_past_the_recipes():
    talk, traits = talker(max_total_sequence_length=100), EngineTraits(vocabulary=1000, max_length=20)
    talk.model.generator = WorkerGenerator(LocalGroup("cpu"), LocalRemote(None), traits)
    with pytest.raises(ChatError, match="the engine's own limit") as caught:
        talk.ask([user("x" * 30)])
    assert (caught.value.code, caught.value.status) == ("context_length_exceeded", 400)
