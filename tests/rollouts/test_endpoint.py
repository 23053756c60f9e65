"""The endpoint, as the real clients see it. They validate every response strictly."""

import asyncio
import base64
import copy
import functools
import json
import logging
from contextlib import asynccontextmanager
from types import SimpleNamespace

import agents
import aiohttp
import anthropic
import openai
import pydantic
import pytest

from nemo_rl.config.schema.endpoint import EndpointConfig
from nemo_rl.errors import UserError
from nemo_rl.rollouts.chat import ChatError, ChatReply
from nemo_rl.rollouts.endpoint.server import Endpoint

USER = {"role": "user", "content": "Add them."}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
PIXELS = base64.b64encode(b"pixels").decode()
PICTURE = f"data:image/png;base64,{PIXELS}"


def call(number, arguments='{"a": 1}'):
    return {"id": f"call_{number}", "type": "function", "function": {"name": "add", "arguments": arguments}}


def said(content, reasoning=None, calls=None):
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {name: value for name, value in extras.items() if value}


DONE = said("Done.")
REPLIES = [
    said(" é\n\ndata: [DONE]\n\n 😀 "),
    said(""),
    said("", "Cut short"),
    said("Two.", "One and one.\n"),
    said(None, None, [call(1)]),
    said("Adding.", "Hm.", [call(1, '{"a":1.0,  "b":"\\u00e9"}'), call(2, '{"é": []}'), call(3, '{"a": ')]),
]


def in_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


def clients(url, key):
    options = dict(base_url=url, api_key=key, _strict_response_validation=True)
    return openai.AsyncOpenAI(**options), anthropic.AsyncAnthropic(**options)


@asynccontextmanager
async def serving(*script, chat=None, **config):
    """Serve the script's messages, replies or exceptions in turn, and `DONE` after them."""
    script, seen, refusals = list(script), [], []

    async def scripted(request):
        seen.append(request)
        if isinstance(step := script.pop(0) if script else DONE, Exception):
            raise step
        if isinstance(step, ChatReply):
            return step
        return ChatReply(copy.deepcopy(step), "tool_calls" if "tool_calls" in step else "stop", 7, 3)

    async with Endpoint(EndpointConfig(**config), "org/tiny", lambda request: len(request.messages)) as endpoint:
        with endpoint.key(chat or scripted, refusals.append) as key:
            headers, connector = {"Authorization": f"Bearer {key}"}, aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(f"{endpoint.base_url}/", headers=headers, connector=connector) as http:
                gpt, claude = clients(endpoint.base_url, key)
                async with gpt, claude:
                    yield SimpleNamespace(
                        endpoint=endpoint, key=key, http=http, gpt=gpt, claude=claude, seen=seen, refusals=refusals
                    )


# Each of these asks, sends the reply back as its client's users do with the tools' results, and returns the usage.


async def by_completions(s, stream):
    options = dict(model="m", tools=[{"type": "function", "function": FUNCTION}], max_tokens=9)
    messages = [{"role": "system", "content": "Be brief."}, USER]
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        async for chunk in await s.gpt.chat.completions.create(
            messages=messages, stream=True, stream_options=usage, **options
        ):
            state.handle_chunk(chunk)
        answer = state.get_final_completion()
    else:
        answer = await s.gpt.chat.completions.create(messages=messages, **options)
    reply = answer.choices[0].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": "2"} for each in reply.tool_calls or ()]
    await s.gpt.chat.completions.create(messages=[*messages, reply, *results, USER], **options)
    return answer.usage.prompt_tokens, answer.usage.completion_tokens


async def by_responses(s, stream, history):
    options = dict(model="m", instructions="Be brief.", tools=[{"type": "function", **FUNCTION}], max_output_tokens=9)
    if stream:
        async with s.gpt.responses.stream(input=USER["content"], **options) as events:
            deltas = [event.delta async for event in events if event.type.endswith(".delta")]
            answer = await events.get_final_response()
        assert deltas == [
            item.arguments if item.type == "function_call" else item.content[0].text for item in answer.output
        ]
    else:
        answer = await s.gpt.responses.create(input=USER["content"], **options)
    calls = [item for item in answer.output if item.type == "function_call"]
    new = [*({"type": "function_call_output", "call_id": each.call_id, "output": "2"} for each in calls), USER]
    earlier = {
        "items": {"input": [USER, *answer.output, *new]},
        "references": {"input": [USER, *({"type": "item_reference", "id": item.id} for item in answer.output), *new]},
        "id": {"input": new, "previous_response_id": answer.id},
    }
    await s.gpt.responses.create(**earlier[history], **options)
    return answer.usage.input_tokens, answer.usage.output_tokens


async def by_messages(s, stream):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1"}]
    system += [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    tools = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
    options = dict(model="m", system=system, tools=tools, max_tokens=9, metadata={"user_id": "u"})
    if stream:
        async with s.claude.messages.stream(messages=[USER], **options) as events:
            answer = await events.get_final_message()
    else:
        answer = await s.claude.messages.create(messages=[USER], **options)
    new = [{"type": "tool_result", "tool_use_id": b.id, "content": "2"} for b in answer.content if b.type == "tool_use"]
    new += [{"type": "text", "text": USER["content"]}]
    turns = [USER, {"role": "assistant", "content": answer.content}, {"role": "user", "content": new}]
    await s.claude.messages.create(messages=turns, **options)
    return answer.usage.input_tokens, answer.usage.output_tokens


WAYS = {"completions": by_completions, "messages": by_messages} | {
    f"responses-{history}": functools.partial(by_responses, history=history)
    for history in ("items", "references", "id")
}


@pytest.mark.parametrize("way", WAYS)
@in_loop
async def test_a_reply_comes_back_as_it_went_out(way, caplog):
    cases = [(reply, stream) for reply in REPLIES for stream in (False, True)]
    async with serving(*(step for reply, _ in cases for step in (reply, DONE))) as s:
        for reply, stream in cases:
            assert await WAYS[way](s, stream) == (7, 3)
            first, second = s.seen[-2:]
            results = [{"role": "tool", "content": "2", "tool_call_id": c["id"]} for c in reply.get("tool_calls", ())]
            assert first.messages == [{"role": "system", "content": "Be brief."}, USER]
            assert second.messages == [*first.messages, reply, *results, USER]
            assert first.tools == second.tools == [{"type": "function", "function": FUNCTION}]
            assert first.max_tokens == 9
    assert not s.refusals and not caplog.records


class Total(pydantic.BaseModel):
    total: int


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@in_loop
async def test_an_openai_agent_calls_a_tool_and_gives_typed_output(model, caplog):
    def add(a: int) -> int:
        return a + 1

    agents.set_tracing_disabled(True)
    calling = said("Adding.", "Hm.", [call(1)])
    async with serving(*[calling, said('{"total": 2}')] * 2) as s:
        tools = [agents.function_tool(add)]
        agent = agents.Agent("adder", instructions="Be brief.", model=model("m", s.gpt), tools=tools, output_type=Total)
        assert (await agents.Runner.run(agent, "Add them.")).final_output == Total(total=2)
        streamed = agents.Runner.run_streamed(agent, "Add them.")
        assert [event async for event in streamed.stream_events()]
        assert streamed.final_output == Total(total=2)
    for first, second in (s.seen[:2], s.seen[2:]):
        assert second.messages == [*first.messages, calling, {"role": "tool", "content": "2", "tool_call_id": "call_1"}]
        assert first.messages[0]["content"].startswith("Be brief.") and '"total"' in first.messages[0]["content"]
    assert caplog.text.count("asks for JSON output, which is not enforced") == 1


def askers(s, gpt=None, claude=None):
    """One call for each protocol, with its client's module."""
    gpt, claude = gpt or s.gpt, claude or s.claude
    return [
        (openai, functools.partial(gpt.chat.completions.create, model="m", messages=[USER])),
        (openai, functools.partial(gpt.responses.create, model="m", input=[USER])),
        (anthropic, functools.partial(claude.messages.create, model="m", messages=[USER], max_tokens=9)),
    ]


@in_loop
async def test_a_response_that_the_recipe_has_cut_is_incomplete_only_outside_an_episode():
    async def cut(request):
        return ChatReply(DONE, "length", 7, 3)

    async with serving(chat=cut) as s:
        with s.endpoint.serving("served", cut):
            clients = s.gpt, s.gpt.with_options(api_key="served")
            responses = [await client.responses.create(model="m", input=[USER]) for client in clients]
    assert [response.status for response in responses] == ["completed", "incomplete"]


@in_loop
async def test_why_a_reply_ended_and_how_it_was_sampled():
    cut, stopped = ChatReply(DONE, "length", 7, 3), ChatReply(DONE, "stop", 7, 3, stop="END")
    async with serving(cut, cut, cut, cut, stopped, REPLIES[-1], REPLIES[0], DONE) as s:
        (_, complete), (_, respond), (_, message) = askers(s)
        assert (await complete(stop="END", temperature=0.5, seed=3)).choices[0].finish_reason == "length"
        respond = functools.partial(respond, max_output_tokens=3)
        assert (await respond(temperature=1e-40, top_p=0.5)).incomplete_details.reason == "max_output_tokens"
        assert [event.type async for event in await respond(stream=True)][-1] == "response.incomplete"
        assert (await message(extra_body={"top_k": -1})).stop_reason == "max_tokens"
        answer = await message(stop_sequences=["END"])
        assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "END")
        assert (await message()).stop_reason == "tool_use"
        several = await complete(n=2, seed=5)
    assert [choice.message.content for choice in several.choices] == [REPLIES[0]["content"], "Done."]
    assert several.usage.total_tokens == 7 + 2 * 3
    assert [request.stop for request in s.seen[:5]] == [("END",), (), (), (), ("END",)]
    asked = [{"temperature": 0.5, "seed": 3}, {"temperature": 0, "top_p": 0.5}, {}, {"top_k": None}, {}, {}]
    assert [request.sampling for request in s.seen] == [*asked, {"seed": 5}, {"seed": 6}]


@in_loop
async def test_an_image_is_taken_as_data_and_never_fetched():
    def contents(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.rpartition(",")[2]}
        source = source if url.startswith("data:") else {"type": "url", "url": url}
        return [
            ("messages", [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]),
            ("input", [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}]),
            ("messages", [{"type": "text", "text": "See"}, {"type": "image", "source": source}]),
        ]

    async with serving() as s:
        for index, (client, ask) in enumerate(askers(s)):
            for url, refusal in {
                PICTURE: None,
                f"{s.endpoint.base_url}/a.png": "fetches no URL",
                PICTURE[:-1]: "padding",
            }.items():
                name, content = contents(url)[index]
                if refusal:
                    with pytest.raises(client.BadRequestError, match=refusal):
                        await ask(**{name: [{"role": "user", "content": content}]})
                else:
                    await ask(**{name: [{"role": "user", "content": content}]})
    assert [request.messages for request in s.seen] == [[{"role": "user", "content": contents(PICTURE)[0][1]}]] * 3


@in_loop
async def test_what_cannot_be_honoured_is_refused_or_announced_once(caplog):
    functions = [FUNCTION, FUNCTION | {"name": "other"}]
    async with serving() as s:
        (_, complete), (_, respond), (_, message) = askers(s)
        nested = [{"type": "function", "function": each} for each in functions]
        flat = [{"type": "function", **each} for each in functions] + [{"type": "web_search"}]
        theirs = [{"name": each["name"], "input_schema": SCHEMA} for each in functions]
        await complete(tools=nested, tool_choice="none", frequency_penalty=0)
        await respond(tools=flat, tool_choice="none")
        await message(tools=theirs, tool_choice={"type": "none"})
        await complete(
            tools=nested, tool_choice={"type": "function", "function": {"name": "other"}}, presence_penalty=1
        )
        await respond(tools=flat, tool_choice={"type": "function", "name": "other"})
        await message(tools=theirs, tool_choice={"type": "tool", "name": "other"})
        await complete(tools=nested, tool_choice="required", presence_penalty=1)
        for ask, options in [
            (complete, {"logprobs": True}),
            (complete, {"functions": functions}),
            (complete, {"tools": nested, "tool_choice": {"type": "function", "function": {"name": "absent"}}}),
            (respond, {"background": True}),
            (respond, {"conversation": "conv_1"}),
            (message, {"messages": [USER, DONE]}),
        ]:
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)):
                await ask(**options)
    shown = [[tool["function"]["name"] for tool in request.tools or ()] for request in s.seen]
    assert shown == [[]] * 3 + [["other"]] * 3 + [["add", "other"]]
    assert [text.split("`")[1] for text in caplog.messages] == ["web_search", "presence_penalty", "tool_choice"]


@in_loop
async def test_errors_raise_the_clients_exceptions_and_are_not_retried(caplog):
    async with serving(*[ChatError("Too long.", "context_length_exceeded"), RuntimeError("no engine")] * 3) as s:
        for client, ask in askers(s):
            with pytest.raises(client.BadRequestError) as raised:
                await ask(stream=True)
            if client is openai:
                assert raised.value.code == "context_length_exceeded"
            else:
                assert raised.value.body["error"]["message"].startswith("prompt is too long")
            with pytest.raises(client.InternalServerError, match="no engine"):
                await ask()
        with pytest.raises(openai.NotFoundError, match="has no route POST /v1/embeddings"):
            await s.gpt.embeddings.create(model="m", input="a")
        for client, ask in askers(s, s.gpt.copy(api_key=s.key[:-1]), s.claude.copy(api_key=s.key[:-1])):
            with pytest.raises(client.AuthenticationError):
                await ask()
    assert len(s.seen) == 6
    assert [error.status for error in s.refusals] == [400, 400, 400, 404]
    assert caplog.text.count("no engine") == 1


@in_loop
async def test_both_clients_list_the_model_and_anthropics_takes_either_base_url():
    async with serving() as s:
        assert [model.id async for model in s.gpt.models.list()] == ["org/tiny"]
        assert (await s.gpt.models.retrieve("org/tiny")).id == "org/tiny"
        bare = s.claude.copy(base_url=s.endpoint.base_url.removesuffix("/v1"))
        assert [model.id async for model in bare.models.list()] == ["org/tiny"]
        assert (await bare.beta.messages.create(model="m", messages=[USER], max_tokens=9)).content[0].text == "Done."
        assert (await bare.messages.count_tokens(model="m", messages=[USER], system="Be brief.")).input_tokens == 2


@in_loop
async def test_a_stored_response_serves_its_own_key_within_the_bound():
    async with serving(max_stored_mb=0.01) as s:
        respond = askers(s)[1][1]
        first, unstored = await respond(instructions="Be brief."), await respond(store=False)
        assert await s.gpt.responses.retrieve(first.id) == first
        second = await respond(previous_response_id=first.id)
        await respond(previous_response_id=second.id)
        await respond(previous_response_id=first.id)
        assert [request.messages for request in s.seen[-2:]] == [[USER, DONE, USER, DONE, USER], [USER, DONE, USER]]

        async def is_missing(ask, response):
            with pytest.raises(openai.BadRequestError) as raised:
                await ask(previous_response_id=response.id)
            return raised.value.code == "previous_response_not_found"

        with s.endpoint.key(None) as other:
            assert await is_missing(askers(s, s.gpt.copy(api_key=other))[1][1], first)
        assert await is_missing(respond, unstored)
        large = await respond(input="a" * 20_000)
        assert await is_missing(respond, first)
        await respond(previous_response_id=large.id)


@in_loop
async def test_a_call_is_cancelled_when_its_key_dies_or_its_client_leaves():
    started, cancelled = asyncio.Queue(), asyncio.Queue()

    async def hang(request):
        started.put_nowait(request)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.put_nowait(request)

    async with serving(chat=hang) as s, asyncio.timeout(30):
        with s.endpoint.key(hang, s.refusals.append) as key:
            ask = askers(s, s.gpt.copy(api_key=key))[0][1]
            waiting = asyncio.create_task(ask())
            await started.get()
        for attempt in (waiting, ask()):
            with pytest.raises(openai.AuthenticationError):
                await attempt
        await cancelled.get()
        waiting = asyncio.create_task(askers(s)[0][1]())
        await started.get()
        waiting.cancel()
        await cancelled.get()
    assert not s.refusals


@in_loop
async def test_a_large_request_is_refused_before_it_has_all_been_sent():
    async with serving(max_request_mb=0.01) as s, asyncio.timeout(30):
        for client, ask in askers(s):
            with pytest.raises(client.APIStatusError, match="max_request_mb") as raised:
                await ask(extra_body={"metadata": {"note": "a" * 3_000_000}})
            assert raised.value.status_code == 413
        address = s.gpt.base_url
        for rest in (
            b"Content-Length: 999999999\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + b"a" * 20_000,
        ):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(f"POST /v1/messages HTTP/1.1\r\nHost: a\r\nx-api-key: {s.key}\r\n".encode() + rest)
            assert b" 413 " in await reader.readline()
            writer.close()
    assert [error.status for error in s.refusals] == [413] * 5 and not s.seen


def mutations(value):
    """Yield copies of a JSON value with one place changed or removed."""
    yield from (None, -1, "", [], {}, [[]], {"type": []})
    for place in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        del (without := copy.copy(value))[place]
        yield without
        for changed in mutations(value[place]):
            (other := copy.copy(value))[place] = changed
            yield other


TEXT, FORMAT = {"type": "text", "text": "a"}, {"type": "json_schema", "schema": {}}
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": PICTURE}}]},
            said("a", "b", [call(1)]),
        ],
        "tools": [{"type": "function", "function": {"name": "add"}}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "stop": ["a"],
        "stream": True,
    },
    "responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": PICTURE}]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "2"},
        ],
        "tools": [{"type": "function", "name": "add"}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"name": "add"}]},
        "text": {"format": FORMAT},
        "stream": True,
    },
    "messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "add", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]},
        ],
        "system": [TEXT],
        "tools": [{"name": "add", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "add"},
        "output_config": {"format": FORMAT},
        "stream": True,
    },
}


@pytest.mark.parametrize("route", BODIES)
@in_loop
async def test_a_malformed_body_is_the_clients_error(route):
    async def status(data, **headers):
        async with s.http.post(route, data=data, headers=headers) as response:
            assert response.status == 200 or (await response.json())["error"]["message"]
            return response.status

    async with serving() as s:
        whole = json.dumps(BODIES[route])
        assert await status(whole) == 200
        for raw in (
            "",
            whole[:-1],
            b"\xff",
            "[" * 100_000,
            whole.replace('"a"', '"\\ud800"'),
            '{"top_p": NaN}',
            "9" * 9999,
        ):
            assert await status(raw) == 400
        assert await status(whole, **{"Content-Encoding": "gzip"}) == 400
        assert {await status(json.dumps(body)) for body in mutations(BODIES[route])} - {404} == {200, 400}


@in_loop
async def test_600_calls_wait_side_by_side(caplog):
    caplog.set_level(logging.DEBUG)
    everyone = asyncio.Barrier(600)

    async def wait_for_all(request):
        await everyone.wait()
        return ChatReply(said(request.messages[0]["content"]), "stop", 1, 1)

    async def ask(text):
        async with s.http.post("chat/completions", json={"messages": [{"role": "user", "content": text}]}) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async with serving(chat=wait_for_all) as s, asyncio.timeout(60):
        texts = [str(number) for number in range(600)]
        assert await asyncio.gather(*map(ask, texts)) == texts
    assert s.key not in caplog.text


@in_loop
async def test_the_address():
    async with Endpoint(EndpointConfig(), "m") as first:
        port = int(first.base_url.removeprefix("http://127.0.0.1:").removesuffix("/v1"))
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/health") as health:
            assert health.status == 200
        with pytest.raises(UserError, match=f"cannot listen on 127.0.0.1, port {port}"):
            await Endpoint(EndpointConfig(port=port), "m").__aenter__()
    async with Endpoint(EndpointConfig(port=port, advertised_host="fd00::1"), "m") as second:
        assert second.base_url == f"http://[fd00::1]:{port}/v1"
