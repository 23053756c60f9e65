"""A generator that says what a test tells it to, and a session on it."""

import asyncio
from concurrent.futures import Future

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.rollouts.chat import ChatRequest
from nemo_rl.rollouts.session import ChatModel, Session

TYPES = {"town": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "object"}}
PARAMETERS = {"type": "object", "properties": {k: v | {"description": k} for k, v in TYPES.items()}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}]
RECIPE = Sampling(0.7)


def user(content):
    return {"role": "user", "content": content}


def results(reply, content="Rain"):
    return [{"role": "tool", "tool_call_id": call["id"], "content": content} for call in reply.message["tool_calls"]]


class Talker:
    def __init__(self, tokenizer, sampling=RECIPE, seed=0, settings=None, **policy):
        self.tokenizer, self.submitted, self.next = tokenizer, [], [tokenizer.eos_token_id]
        self.model = ChatModel(
            PolicyConfig(
                **{"model_name": "m", "max_total_sequence_length": 9000, "tokenizer": settings or {}} | policy
            ),
            tokenizer,
            self,
        )
        self.session = Session(self.model, seed, sampling)

    def restart(self):
        self.session = Session(self.model, 0, RECIPE)

    def submit(self, request, sampling):
        """With `next` None, the test answers the future itself."""
        self.submitted.append((request, sampling, future := Future()))
        future.set_running_or_notify_cancel()
        if self.next is not None:
            ids = self.next[: request.max_new_tokens]
            future.set_result([Completion(ids, [-1.0] * len(ids), "stop" if ids == self.next else "length")])
        return future

    def ask(self, messages, says="", tools=None, **keys):
        self.next = self.encode(says or self.tokenizer.eos_token) if isinstance(says, str) else says
        return asyncio.run(self.session.chat(ChatRequest(messages, tools, **keys)))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    @property
    def read(self):
        """The text of the newest prompt."""
        return self.tokenizer.decode(self.submitted[-1][0].prompt)

    @property
    def continued(self):
        """Whether the newest call begins with all the ids of the one before it."""
        before, call = self.session.calls[-2:]
        ids = [*before.prompt, *before.completion.token_ids]
        return call.prompt[: len(ids)] == ids
