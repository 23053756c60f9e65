"""Agents on the real clients, agents that misbehave, and tools. Each imports its client itself, to start quickly."""

import asyncio
import os
import sys
import threading
import time


def letters(text):
    return sum(char.isalpha() for char in text) / 8


def rows():
    return [{"task": f"Spell {n}.", "level": n} for n in range(8)]


def on_openai(row, base_url, api_key, model):
    """Three calls: the second continues the first, and the third has a compacted history."""
    import openai

    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": row["task"]}]

    def ask():
        reply = client.chat.completions.create(model=model, messages=messages, temperature=0).choices[0].message
        messages.extend([reply, {"role": "user", "content": "Go on."}])
        return reply.content or ""

    said = ask() + ask()
    messages[1:] = [{"role": "assistant", "content": f"In short: {said[:2]}"}, {"role": "user", "content": "Finish."}]
    return letters(said + ask())


async def on_responses(row, base_url, api_key, model):
    import openai

    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    first = await client.responses.create(model=model, input=row["task"])
    second = await client.responses.create(model=model, input="Go on.", previous_response_id=first.id)
    return letters(first.output_text + second.output_text)


async def on_anthropic(row, base_url, api_key, model):
    import anthropic

    client, said = anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key), ""
    messages = [{"role": "user", "content": row["task"]}]
    for _ in range(2):
        async with client.messages.stream(model=model, max_tokens=99, system="Be brief.", messages=messages) as stream:
            reply = await stream.get_final_message()
        said += "".join(block.text for block in reply.content)
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Go on."}]
    return letters(said)


async def on_openai_agents(row, base_url, api_key, model):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    agent = Agent(name="speller", instructions="Be brief.", model="policy", tools=[function_tool(add)])
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    first = await Runner.run(agent, row["task"], run_config=config)
    more = [*first.to_input_list(), {"role": "user", "content": "Go on."}]
    return letters(first.final_output + (await Runner.run(agent, more, run_config=config)).final_output)


def post(base_url, api_key, body):
    """Return the status and the answer of one request, without a client's library."""
    import json
    from urllib import error, request

    sent = request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), {"x-api-key": api_key})
    try:
        with request.urlopen(sent) as answer:
            return 200, json.load(answer)["choices"][0]["message"]
    except error.HTTPError as refusal:
        return refusal.code, json.load(refusal)["error"]["message"]


KEYS = []
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Q"}]}


def scripted(row, base_url, api_key):
    """Makes `calls` calls, and then does what its row says."""
    statuses = [post(base_url, api_key, HELLO)[0] for _ in range(row.get("calls", 1))]
    match row.get("then"):
        case "raise":
            raise ValueError(f"no luck with {api_key}")
        case "exit":
            sys.exit(3)
        case "die":
            os._exit(3)
        case "hang":
            threading.Event().wait()
        case "bad request":
            return post(base_url, api_key, {"messages": 7})[0]
        case "too long":
            post(base_url, api_key, {"messages": [{"role": "user", "content": "Q" * 3000}]})
            return scripted({"calls": row["after"]}, base_url, api_key)
        case "count":
            return statuses.count(200)
        case "old key":
            KEYS.append(api_key)
            return post(base_url, KEYS[0], HELLO)[0]
        case "pid":
            return os.getpid()
        case "append":
            row["messages"].append("mine")
            return len(row["messages"])
        case "columns":
            return len(row)
    return row.get("reward", 1)


def gives_up(row, base_url, api_key):
    """Hangs up on its first call once the test has seen it arrive, and then makes `calls` more."""
    import http.client
    import json

    connection = http.client.HTTPConnection(base_url.split("/")[2])
    connection.request("POST", "/v1/chat/completions", json.dumps(HELLO), {"x-api-key": api_key})
    while not os.path.exists(row["arrived"]):
        time.sleep(0.01)
    connection.close()
    return scripted(row, base_url, api_key)


def late(row, base_url, api_key):
    """Raises once its key has died."""
    from urllib import request

    while True:
        request.urlopen(request.Request(f"{base_url}/models", headers={"x-api-key": api_key})).close()
        time.sleep(0.05)


def forks(row):
    os.fork() or time.sleep(3600)
    return 1


async def blocks(row):
    time.sleep(3600)


async def never_ends(row):
    await asyncio.sleep(row["seconds"])
    return 1


def wants_more(row, temperature):
    return 0


def add(a: int, b: int = 1) -> int:
    """Adds two numbers."""
    return a + b


async def fail(why: str):
    raise KeyError(why)


def search():
    raise OSError(f"403 for /search?key={os.environ['SEARCH_API_KEY']}")


def stall():
    time.sleep(3600)


EVERYONE = threading.Barrier(512)


def meet() -> str:
    """Returns only once 512 calls are waiting here."""
    EVERYONE.wait(120)
    return "met"


def meets(row, base_url, api_key):
    post(base_url, api_key, HELLO)
    meet()
    return 1


class Meets:
    def __init__(self):
        self.everyone = threading.Barrier(32)

    def step(self, logs, metadata):
        from nemo_rl.environments.interface import EnvironmentReturn

        self.everyone.wait(60)
        return EnvironmentReturn([{"role": "tool", "content": "met"}], metadata, [None], [1], [len(logs[0]) > 2])


class AsyncMeets(Meets):
    def __init__(self):
        self.everyone, self.all = threading.Barrier(1), asyncio.Barrier(32)

    async def step(self, logs, metadata):
        await self.all.wait()
        return super().step(logs, metadata)


def turns(prompts, completions):
    return [len(prompt) + 1 for prompt in prompts]


if __name__ == "__main__" and sys.argv[1] == "mcp":
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("test")

    @server.tool()
    def greet(name: str) -> str:
        """Greets someone."""
        return f"{os.environ.get('GREETING', 'Hello')} {name}"

    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2])) if sys.argv[2:] else server.run()
elif __name__ == "__main__":
    import json

    row = json.load(sys.stdin)
    assert row == json.loads(os.environ["ROW"]) and os.environ["MODEL"] == "tiny"
    assert os.environ["ANTHROPIC_BASE_URL"] + "/v1" == os.environ["BASE_URL"]
    print("thinking", json.dumps(scripted(row, os.environ["OPENAI_BASE_URL"], os.environ["API_KEY"])), sep="\n")
