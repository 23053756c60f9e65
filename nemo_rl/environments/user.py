"""Runs a user's reward function or `EnvironmentInterface`, and validates what it returns.

The code runs in scorer processes, except for a function that was passed as an object, which runs in the driver.
"""

import asyncio
import contextlib
import copy
import functools
import inspect
import itertools
import json
import logging
import math
import pickle
import re
import reprlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nemo_rl import plugins
from nemo_rl.cluster.ray_internals import undecorated
from nemo_rl.config.schema.env import EnvConfig, RewardPart, ScorerConfig
from nemo_rl.environments.agents.steps import ConcurrentPool
from nemo_rl.environments.interface import TRAINER_STATE, Episode, Interactive, Scorer, StepResult, TrainerState
from nemo_rl.environments.pool import MAX_FAILED_BATCHES, ConsecutiveFailures, DriverPool, ScorerPool, ScoringFailure
from nemo_rl.environments.tally import note
from nemo_rl.errors import UserError, shortened

logger = logging.getLogger(__name__)

MAX_FAILED_STEPS = 20
"""This many failed steps in a row end the run, so an environment that always hangs is caught within one rollout."""
_SLOW_STEP_S = 10
_ROLES = ("environment", "user", "tool")
_NOT_COLUMNS = ("trainer_state", "log_metric", "log_extra")


class UserScorer(Scorer, Interactive):
    """The `Scorer` for a recipe's `reward_function` or `class_path`. Only a class can take several turns.

    If the user's code times out or crashes, the episodes of that call get no reward. When that goes on for too long, a
    `UserError` ends the run. With `skip_none`, a None or NaN that the code returns is no failure, and is given as NaN.
    """

    def __init__(self, key: str, config: ScorerConfig, *, skip_none: bool = False) -> None:
        self._key, self._is_class = key, not config.reward_function
        self._warn_of_none = isinstance(config, RewardPart) and bool(config.weight) and not skip_none
        self._failed_batches, self._failed_steps = ConsecutiveFailures(), ConsecutiveFailures()
        setup = functools.partial(_Environment if self._is_class else _RewardFunction, key, config, skip_none)
        if config.runs_in_driver:
            self._pool = DriverPool(setup)
            return
        timeout = config.timeout_seconds or 600
        self._advise = self._is_class and isinstance(config, EnvConfig) and not config.max_concurrency
        if self._is_class and isinstance(config, EnvConfig) and config.max_concurrency:
            self._pool = ConcurrentPool(key, setup, config, timeout)
        else:
            self._pool = ScorerPool(key, setup, config.num_workers or 1, timeout, config.startup_timeout_seconds)
            self._pool.start()

    def score(self, episodes: list[Episode]) -> list[float | None]:
        # A prompt's samples stay in one call, so that a reward can compare them.
        groups = [list(group) for _, group in itertools.groupby(episodes, lambda episode: episode.source)]
        size = math.ceil(len(groups) / self._pool.size)
        parts = [list(itertools.chain(*part)) for part in itertools.batched(groups, size)]
        state = TRAINER_STATE.get() or TrainerState()
        results = self._pool.map(parts if self._is_class else [_Scoring(part, state) for part in parts])

        rewards, failure = [], None
        for part, result in zip(parts, results, strict=True):
            # With a call for each group, waiting for three rollouts of time-outs could take days.
            in_a_row = self._failed_steps.add(isinstance(result, ScoringFailure))
            if isinstance(result, ScoringFailure) and in_a_row > max(MAX_FAILED_STEPS, 3 * self._pool.size):
                raise self._give_up_error(f"{in_a_row} calls", result)
            if isinstance(result, _Scored):
                result = result.logged_on(part)
            if isinstance(result, ScoringFailure):
                note(self._warn, [result] * len(part))
                failure, result = result, [None] * len(part)
            elif None in result:
                note(self._warn_of_no_number, [part[result.index(None)].source])
            rewards += result
        self.tally(rewards, failure)
        return rewards

    def interactive(self) -> Interactive | None:
        return self if self._is_class else None

    def step(self, episodes: list[Episode], states: list[bytes | None]) -> list[StepResult]:
        started, size = time.monotonic(), 1 if isinstance(self._pool, ConcurrentPool) else len(episodes)
        steps = [_Step(episodes[at : at + size], states[at : at + size]) for at in range(0, len(episodes), size)]
        results = self._pool.map(steps)
        if self._advise and time.monotonic() - started > _SLOW_STEP_S:
            self._advise = False
            logger.warning(
                "An episode has waited over %d s for a step of %s, whose processes take one step at a time. If `step` "
                "is async or safe to call from several threads, set %s.max_concurrency=512",
                *(_SLOW_STEP_S, self._key, self._key),
            )
        return [
            own for step, result in zip(steps, results, strict=True) for own in self._stepped(step.episodes, result)
        ]

    def _stepped(self, episodes: list[Episode], result: list[StepResult] | ScoringFailure) -> list[StepResult]:
        failures = self._failed_steps.add(isinstance(result, ScoringFailure))
        if not isinstance(result, ScoringFailure):
            return result
        if failures >= MAX_FAILED_STEPS:
            raise self._give_up_error(f"{MAX_FAILED_STEPS} steps", result)
        self._warn([result] * len(episodes))
        return [StepResult(None)] * len(episodes)

    def tally(self, rewards: list[float | None], failure: ScoringFailure | None = None) -> None:
        note(self._review, [(all(reward is None for reward in rewards), failure)])

    def _review(self, calls: list[tuple[bool, ScoringFailure | None]]) -> None:
        if self._failed_batches.add(all(scored_nothing for scored_nothing, _ in calls)) >= MAX_FAILED_BATCHES:
            failure = next((failure for _, failure in calls if failure), None)
            raise self._give_up_error(f"{MAX_FAILED_BATCHES} batches", failure)

    def close(self) -> None:
        self._pool.close()

    def _warn(self, failures: list[ScoringFailure]) -> None:
        """Warn once for each cause. `failures` has an entry for each reply."""
        for failure, replies in Counter(failures).items():
            logger.warning("%s could not score %d replies: the scorer %s", self._key, replies, failure.reason)

    def _warn_of_no_number(self, sources: list[str]) -> None:
        if self._warn_of_none:
            self._warn_of_none = False
            logger.warning(
                "%s gave no number for a reply to %s, so that sample fails. If it returns None for rows that are "
                "not its own, as in TRL, set %s.skip_none=true",
                *(self._key, sources[0], self._key.rpartition(".reward_functions")[0]),
            )

    def _give_up_error(self, span: str, failure: ScoringFailure | None) -> UserError:
        why = "every reward was None, NaN or infinite; return a number, such as 0, for a reply that is only wrong"
        if environment := self._key.rpartition(".reward_functions")[0]:
            why += f", or set {environment}.skip_none=true to leave such rows to the other rewards"
        if failure:
            why = f"the scorer {failure.reason}; mend it, or if it is only slow, raise {self._key}.timeout_seconds"
        return UserError(f"{self._key} has scored nothing in {span} in a row: {why}")


class _Step(NamedTuple):
    """A request for one turn of a multi-turn environment, as opposed to the score of finished episodes."""

    episodes: list[Episode]
    states: list[bytes | None]


class _Scoring(NamedTuple):
    """A request for one call of a reward function."""

    episodes: list[Episode]
    state: TrainerState


class _Scored(NamedTuple):
    """The rewards from one call of a reward function, with what it passed to `log_metric` and `log_extra`."""

    rewards: list[float | None]
    metrics: dict[str, float]
    columns: dict[str, list[Any]]

    def logged_on(self, episodes: list[Episode]) -> list[float | None]:
        """Record the metrics and the columns in the episodes of the call, and return the rewards."""
        for index, episode in enumerate(episodes):
            episode.logged.update(self.metrics)
            episode.extra.update({name: values[index] for name, values in self.columns.items()})
        return self.rewards


class _UserCode:
    """Calls a user's code, and turns its mistakes into `UserError`s that name the fix."""

    def __init__(self, key: str, name: str, skip_none: bool) -> None:
        self.label, self._none = f"{key}={name}", math.nan if skip_none else None
        self.target = plugins.load(name, key)
        self.run_coroutine = asyncio.Runner().run  # one loop for all calls, since async clients are tied to their first

    def call(self, function: Callable[[], Any], fix: str) -> Any:
        """Call `function`, and await or exhaust its result. `fix` is the advice if it raises and `hint` has none."""
        try:
            result = function()
            if inspect.iscoroutine(result):
                result = self.run_coroutine(result)
            return list(result) if isinstance(result, Iterator) else result
        except (Exception, SystemExit) as error:
            what = shortened(plugins.describe(error), 500)
            raise UserError(f"{self.label} raised {what}; {self.hint(error) or fix}") from error

    def hint(self, error: BaseException) -> str | None:
        """Return advice that fits this particular error, if there is any."""
        return None

    def as_list(self, values: Any, what: str, episodes: list[Episode]) -> list[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise UserError(
                f"{self.label} returned {reprlib.repr(values)} as its {what}; return a list, one for each completion"
            )
        if len(values) != len(episodes):
            raise UserError(
                f"{self.label} returned {len(values)} {what} for {len(episodes)} completions; "
                "return one for each, in order, with a reward of None for what cannot be scored"
            )
        return list(values)

    def rewards(self, values: Any, episodes: list[Episode]) -> list[float | None]:
        return list(map(self._reward, self.as_list(values, "rewards", episodes), episodes))

    def _reward(self, value: Any, episode: Episode) -> float | None:
        if value is None:
            return self._none
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if math.isnan(value):  # Unlike `float`, this refuses text.
                return self._none
            return float(value) if math.isfinite(value) else None
        raise UserError(
            f"{self.label} returned {reprlib.repr(value)} as the reward of a reply to {episode.source}; "
            "return a number, or None for what cannot be scored"
        )


class _RewardFunction(_UserCode):
    """Calls `fn(prompts, completions, **columns)` by keyword, as TRL does."""

    def __init__(
        self, key: str, config: ScorerConfig, skip_none: bool, wait_for: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(f"{key}.reward_function", config.reward_function or "", skip_none)
        if not callable(self.target) or inspect.isclass(self.target):
            raise UserError(f"{self.label} is not a function; name one, or name a class with {key}.class_path")
        self._key, self._form, self.run_coroutine = key, config.input_form, wait_for or self.run_coroutine
        self._as_text = self._form == "text"
        self._parameters = inspect.signature(self.target).parameters
        self._kwargs = config.kwargs if isinstance(config, RewardPart) else {}
        # A function that takes each of its `**kwargs` for a list must not get these, so it has to ask for them.
        code = getattr(inspect.unwrap(self.target), "__code__", None)
        mentioned = [*self._parameters, *(code.co_consts if code else ())]
        self._wanted = [name for name in _NOT_COLUMNS if self._form == "auto" or name in mentioned]
        try:
            inspect.signature(self.target).bind_partial(**self._kwargs)
        except TypeError as error:
            raise UserError(f"{self.label} does not take {key}.kwargs: {error}") from error

    def __call__(self, request: _Scoring) -> _Scored:
        episodes, metrics, columns = request.episodes, defaultdict(list), defaultdict(list)
        others = {
            "trainer_state": request.state,
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: columns[str(column)].extend(map(_loggable, values)),
        }
        wanted = {name: others[name] for name in self._wanted}
        arguments = self._accepted(wanted | self._arguments(episodes) | self._kwargs)
        fix = "return None for what cannot be scored"
        rewards = self.rewards(self.call(lambda: self.target(**arguments), fix), episodes)
        for name, values in columns.items():
            if len(values) != len(episodes):
                raise UserError(
                    f"{self.label} gave log_extra {len(values)} values of `{name}` for {len(episodes)} completions; "
                    "give one for each"
                )
        return _Scored(rewards, {name: sum(values) / len(values) for name, values in metrics.items()}, dict(columns))

    def hint(self, error: BaseException) -> str | None:
        """Python's own message tells when a list was used as a string, or a string as a list of messages."""
        said = str(error) if isinstance(error, TypeError | AttributeError) else ""
        if self._as_text and re.search("string indices|'str' object has no attribute '(get|items)'", said):
            return f"each completion is a string; for lists of messages, set {self._key}.reward_input=messages"
        if not self._as_text and re.search(r"\b(list|dict)\b", said):
            return f"each completion is a list of one message; for strings, set {self._key}.reward_input=text"
        return None

    def _arguments(self, episodes: list[Episode]) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for episode in episodes for name in episode.columns)
        # Samples of one row share its objects, and a function that changes one must not change its neighbours.
        arguments = {name: [copy.deepcopy(episode.columns.get(name)) for episode in episodes] for name in names}
        prompts, completions = zip(*map(self._prompt_and_completion, episodes), strict=True)
        self._as_text = isinstance(completions[0], str)
        arguments.setdefault("finish_reason", [episode.finish_reason for episode in episodes])
        return arguments | {
            "prompts": list(prompts),
            "completions": list(completions),
            "completion_ids": [list(episode.completion_ids) for episode in episodes],
        }

    def _prompt_and_completion(self, episode: Episode) -> tuple[Any, Any]:
        if self._form == "text":
            return "\n\n".join(message.get("content") or "" for message in episode.messages[:-1]), episode.reply
        prompt = episode.columns.get("prompt") if self._form == "auto" else None
        if isinstance(prompt, str):  # TRL's standard format
            return prompt, episode.reply
        messages, start = copy.deepcopy(episode.messages), -1
        if isinstance(prompt, list):  # In its conversational one, a completion has all the turns after the prompt.
            given = sum(isinstance(turn, dict) and turn.get("role") == "assistant" for turn in prompt)
            replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            start = next(iter(replies[given:]), -1)
        return messages[:start], messages[start:]

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Keep the arguments that the function takes, and raise if it needs one that the data lacks."""
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not variadic and parameter.default is parameter.empty and name not in arguments:
                raise UserError(
                    f"{self.label} takes `{name}`, which is not a column of the data; "
                    f"give it a default, or use one of {', '.join(sorted(arguments))}"
                )
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            return arguments
        return {name: values for name, values in arguments.items() if name in self._parameters}


def _loggable(value: Any) -> Any:
    """Return a value for `log_extra` as something that JSON holds, and that any process can unpickle."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return json.loads(json.dumps(value, default=str, skipkeys=True))


class _Environment(_UserCode):
    """Calls the `step` method of a user's `EnvironmentInterface`."""

    def __init__(self, key: str, config: ScorerConfig, skip_none: bool) -> None:
        super().__init__(f"{key}.class_path", config.class_path or "", skip_none)
        # NeMo-RL's environments are decorated with `ray.remote`. Here the scorer process takes the actor's place.
        cls = undecorated(self.target)
        if not inspect.isclass(cls) or not hasattr(cls, "step"):
            raise UserError(
                f"{self.label} is not a class with a `step` method; "
                f"name an EnvironmentInterface, or name a function with {key}.reward_function"
            )
        arguments = [config.cfg] if config.cfg or inspect.signature(cls).parameters else []
        self._environment = self.call(lambda: cls(*arguments), f"its constructor is given {key}.cfg as one dict")

    def __call__(self, request: list[Episode] | _Step) -> list[float | None] | list[StepResult]:
        if isinstance(request, _Step):
            return self._outcomes(*request)
        _, rewards, terminateds = self._step(request, [None] * len(request))
        for episode, terminated in zip(request, terminateds, strict=True):
            if not terminated:
                raise UserError(
                    f"{self.label} asked for another turn on {episode.source}, and this episode has only one; "
                    "return `terminateds` that are all true, or set grpo.max_rollout_turns (for `eval`, "
                    "eval.max_rollout_turns) above 1 and keep the class outside `reward_functions`"
                )
        return rewards

    def _step(self, episodes: list[Episode], states: Sequence[bytes | None]) -> tuple[Any, list[float | None], list]:
        logs = [copy.deepcopy(episode.messages) for episode in episodes]
        metadata = [
            copy.deepcopy(episode.columns) if state is None else pickle.loads(state)
            for episode, state in zip(episodes, states, strict=True)
        ]
        result = self.call(lambda: self._environment.step(logs, metadata), "give None for what cannot be scored")
        if not (hasattr(result, "rewards") and hasattr(result, "terminateds")):
            raise UserError(f"{self.label} returned {reprlib.repr(result)} from `step`; return an EnvironmentReturn")
        return result, self.rewards(result.rewards, episodes), self.as_list(result.terminateds, "terminateds", episodes)

    def _outcomes(self, episodes: list[Episode], states: list[bytes | None]) -> list[StepResult]:
        result, rewards, terminateds = self._step(episodes, states)
        outcomes = list(map(StepResult, rewards))
        # One failed step fails the whole episode, so further turns would be wasted.
        if going_on := [i for i, reward in enumerate(rewards) if reward is not None and not terminateds[i]]:
            observations, metadata, stop_strings = (
                self.as_list(getattr(result, name, None), name, episodes)
                for name in ("observations", "metadata", "next_stop_strings")
            )
            for i in going_on:
                state = states[i] if metadata[i] is None else self._pickled(metadata[i])
                observation, strings = self._observation(observations[i]), self._stop_strings(stop_strings[i])
                outcomes[i] = StepResult(rewards[i], observation, state, strings)
        return outcomes

    def _pickled(self, metadata: Any) -> bytes:
        try:
            return pickle.dumps(metadata)
        except Exception as error:  # an object's own `__reduce__` may raise anything
            raise UserError(
                f"{self.label} returned metadata that cannot be pickled ({error}); "
                "return plain data, since the next step may run in another process"
            ) from error

    def _observation(self, value: Any) -> dict[str, str]:
        if not (isinstance(value, dict) and value.get("role") in _ROLES and isinstance(value.get("content"), str)):
            raise UserError(
                f"{self.label} returned {reprlib.repr(value)} as an observation; "
                f"return a dict with text as its `content`, and one of {', '.join(_ROLES)} as its `role`"
            )
        return {str(name): str(text) for name, text in value.items() if isinstance(text, str)}

    def _stop_strings(self, value: Any) -> list[str]:
        strings = [] if value is None else value
        if not (isinstance(strings, list | tuple) and all(isinstance(text, str) and text for text in strings)):
            raise UserError(
                f"{self.label} returned {reprlib.repr(value)} as a conversation's next_stop_strings; "
                "return None, or a list of strings that are not empty"
            )
        return list(map(str, strings))
