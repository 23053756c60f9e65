"""Plays episodes as chats on one event loop: an agent calls the endpoint, or the model calls the recipe's tools."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from anyio.from_thread import start_blocking_portal

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.examples import Prompt
from nemo_rl.data.formats.images import TAG
from nemo_rl.data.formats.messages import Message, common_length
from nemo_rl.environments.agents.environment import ChatEnvironment
from nemo_rl.environments.agents.host import CallResult
from nemo_rl.environments.agents.pool import TICK_S
from nemo_rl.environments.interface import Episode
from nemo_rl.errors import UserError, one_line
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.redaction import redact
from nemo_rl.rollouts.chat import ChatError, ChatReply, ChatRequest
from nemo_rl.rollouts.endpoint.server import Endpoint
from nemo_rl.rollouts.rollout import AGENT_COUNTS
from nemo_rl.rollouts.session import ChatModel, Session, first_request
from nemo_rl.rollouts.tree import Call

logger = logging.getLogger(__name__)

_LIMITS = ("context_length_exceeded", "max_agent_calls")
"""The codes of the refusals that cut an episode short."""


@dataclass(frozen=True)
class PlayedChat:
    """A finished episode. `counts` has each of `AGENT_COUNTS`, and `turns`."""

    calls: list[Call]
    episode: Episode
    counts: dict[str, int]


type OnPlayed = Callable[[int, PlayedChat], None]
"""Is given an episode's index and the episode, as soon as it has ended."""


@dataclass
class _Chat:
    """An episode in progress. `asked` has every call of the model that was admitted, finished or not."""

    prompt: Prompt
    environment: ChatEnvironment
    session: Session
    max_calls: int
    asked: list[asyncio.Task[ChatReply]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    refusal: ChatError | None = None
    cut_short: bool = False

    async def ask(self, request: ChatRequest) -> ChatReply:
        if len(self.asked) >= self.max_calls:
            limit = f"{self.environment.key}.max_agent_calls={self.max_calls}"
            raise ChatError(f"This episode has made as many calls as {limit} allows", "max_agent_calls")
        self.cut_short = False  # an agent may shorten a history that was refused, and go on
        self.asked.append(task := asyncio.create_task(self.session.chat(request)))
        return await task

    def refused(self, error: ChatError) -> None:
        self.counts["agent_bad_requests"] += 1
        self.refusal = self.refusal or error
        self.cut_short |= error.code in _LIMITS

    async def hosted(self, **arguments: Any) -> CallResult | None:
        """Make a call in the environment's processes, and return None if it takes too long.

        Time spent waiting for the model is not counted, so that a busy engine never decides which episodes fail.
        """
        pool = self.environment.pool
        call = pool.submit(**arguments)
        outcome = asyncio.wrap_future(call.outcome)
        try:
            while (await asyncio.wait([outcome], timeout=TICK_S))[1]:
                if all(task.done() for task in self.asked) and pool.charge(call, self.environment.timeout):
                    return None
        except asyncio.CancelledError:
            pool.cancel(call)
            raise
        if (result := outcome.result()).fatal:
            raise UserError(result.error)
        # An exception may quote a key, and its text goes to the model, the samples and the checkpoints.
        return result._replace(error=result.error and redact(result.error))

    async def settle(self) -> None:
        """Wait until the engine has finished even the cancelled calls, and raise if it has failed on any."""
        drawn = map(asyncio.wrap_future, self.session.submitted)
        for result in await asyncio.gather(*self.asked, *drawn, return_exceptions=True):
            if isinstance(result, Exception) and not isinstance(result, ChatError):
                raise result

    def played(self, outcome: CallResult) -> PlayedChat:
        calls, exchanges = list(self.session.calls), self.session.exchanges
        messages = _transcript(exchanges) or [*self.prompt.messages, {"role": "assistant", "content": ""}]
        cut = self.cut_short or (exchanges and exchanges[-1][1].finish_reason == "length")
        episode = Episode(
            self.prompt.env_name,
            messages,
            self.prompt.columns,
            "length" if cut else "stop",
            [token for call in calls for token in call.completion.token_ids],
            self.prompt.source,
            agent_rewards=outcome.value,
            error=outcome.error,
        )
        counts = {name: self.counts[name] for name in AGENT_COUNTS} | {"turns": len(calls)}
        # An episode with no call still needs a sample, in which nothing is trained.
        return PlayedChat(calls or [Call([0, 0], Completion([], [], "stop"))], episode, counts)


class ChatRunner(ExitStack):
    """Owns the event loop, on a thread of its own, and the endpoint. Any thread may call `play`.

    If `max_turns` is above 1, it also limits the episodes with tools.
    """

    def __init__(self, policy: PolicyConfig, model: ChatModel, max_turns: int, *, has_agents: bool) -> None:
        super().__init__()
        self._model, self._name, self._max_turns = model, policy.model_name, max_turns
        self._slots: dict[ChatEnvironment, asyncio.Semaphore] = {}
        self._said: set[str] = set()
        self._playing: set[Future[None]] = set()
        with ExitStack() as opened:
            self._portal = opened.enter_context(start_blocking_portal(name="nemo_rl episodes"))
            if has_agents:
                endpoint = Endpoint(policy.generation.endpoint, policy.model_name, model.count_tokens)
                self._endpoint = opened.enter_context(self._portal.wrap_async_context_manager(endpoint))
            self.push(opened.pop_all())
        self.callback(lambda: [future.cancel() for future in list(self._playing)])

    def play(
        self, episodes: Sequence[tuple[Prompt, ChatEnvironment, int]], sampling: Sampling, on_played: OnPlayed
    ) -> Callable[[], None]:
        """Start an episode for each (prompt, environment, seed), and return a function that waits for all of them."""
        self._playing.add(future := self._portal.start_task_soon(self._play_all, episodes, sampling, on_played))
        future.add_done_callback(self._playing.discard)
        return future.result

    async def _play_all(
        self, episodes: Sequence[tuple[Prompt, ChatEnvironment, int]], sampling: Sampling, on_played: OnPlayed
    ) -> None:
        async def play(index: int) -> None:
            on_played(index, await self._play(*episodes[index], sampling))

        tasks = [asyncio.create_task(play(index)) for index in range(len(episodes))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _play(self, prompt: Prompt, environment: ChatEnvironment, seed: int, sampling: Sampling) -> PlayedChat:
        limit = environment.config.max_agent_calls
        if environment.tools and self._max_turns > 1:
            limit = min(limit, self._max_turns)
        async with self._slots.setdefault(environment, asyncio.Semaphore(environment.max_concurrency)):
            chat = _Chat(prompt, environment, Session(self._model, seed, sampling), limit)
            outcome = await (self._use_tools(chat) if environment.tools else self._run_agent(chat))
        await chat.settle()
        return chat.played(outcome)

    async def _run_agent(self, chat: _Chat) -> CallResult:
        environment, source = chat.environment, chat.prompt.source
        with self._endpoint.key(chat.ask, chat.refused) as key:
            given = {"base_url": self._endpoint.base_url, "api_key": key, "model": self._name}
            outcome = await chat.hosted(row=chat.prompt.columns, **given)
        if chat.refusal:
            self._say_once(environment, f"bad request {chat.refusal.code}", f"on {source}: {chat.refusal}")
        if outcome is None:
            chat.counts["agent_timeouts"] = 1
            return CallResult(error=f"took over {environment.key}.timeout_seconds={environment.timeout:g}")
        if outcome.value is None and not (outcome.error or environment.scorer):
            outcome = CallResult(error="returned None, so it has no reward")
        if outcome.error:
            chat.counts["agent_errors"] = 1
            return outcome
        if not (chat.asked or chat.refusal):
            self._say_once(environment, "idle agent", f"on {source}, it never called `base_url`, so nothing is trained")
        return outcome

    async def _use_tools(self, chat: _Chat) -> CallResult:
        """Alternate replies and the tools that they call, until a reply calls none or a limit is reached."""
        request = first_request(chat.prompt)
        request = replace(request, tools=request.tools or chat.environment.tools)
        while True:
            try:
                reply = (await chat.ask(request)).message
            except ChatError as error:
                chat.cut_short = error.code in _LIMITS
                if chat.cut_short and chat.session.calls:
                    return CallResult()
                chat.counts["agent_errors"] = 1
                return CallResult(error=f"could not go on: {error}")
            if not (calls := reply.get("tool_calls")):
                return CallResult()
            if len(chat.asked) == chat.max_calls:
                chat.cut_short = True
                return CallResult()
            results = await asyncio.gather(*(self._call_tool(chat, call) for call in calls))
            request = replace(request, messages=[*request.messages, reply, *results])

    async def _call_tool(self, chat: _Chat, call: dict[str, Any]) -> Message:
        name = call["function"]["name"]
        outcome = await chat.hosted(name=name, arguments=json.loads(call["function"]["arguments"]))
        outcome = outcome or CallResult(error=f"the tool took over {chat.environment.timeout:g} seconds")
        if outcome.error is not None:
            chat.counts["tool_errors"] += 1
            self._say_once(
                chat.environment, "tool error", f"on {chat.prompt.source}, calling `{name}`: {outcome.error}"
            )
        content = outcome.value if outcome.error is None else f"Error: {outcome.error}"
        return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}

    def _say_once(self, environment: ChatEnvironment, kind: str, what: str) -> None:
        if (title := f"{environment.key}, first {kind.removesuffix(' None')}") not in self._said:
            self._said.add(title)
            logger.warning("%s: %s", title, one_line(what, 500))


def _transcript(exchanges: Sequence[tuple[ChatRequest, ChatReply]]) -> list[Message]:
    """List each call's reply, after those of its request's messages that the call before did not already have."""
    messages, before = [], []
    for request, reply in exchanges:
        sent = [*map(_as_text, request.messages), _as_text(reply.message)]
        turns = [(turn["role"], turn["content"].strip(), len(turn.get("tool_calls", ()))) for turn in sent]
        messages += sent[common_length(before, turns[:-1]) :]
        before = turns
    return messages


def _as_text(message: Message) -> Message:
    """Give a message the form of a data row's: text with a tag for each image, and each call's arguments decoded."""
    content = message.get("content") or ""
    content = content if isinstance(content, str) else "".join(part.get("text", TAG) for part in content)
    plain: Message = {name: value for name, value in message.items() if value} | {"content": content}
    if "tool_calls" in plain:
        plain["tool_calls"] = [call | {"function": _decoded(call["function"])} for call in plain["tool_calls"]]
    return plain


def _decoded(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"])}
    except (TypeError, ValueError):  # an agent may write calls of its own into the history
        return function
