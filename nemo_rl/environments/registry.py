"""Starts a run's environments by name, and checks a recipe's `env` section before the run."""

import contextlib
import difflib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from nemo_rl.config.schema.env import EnvConfig, RewardModelKeys, RewardPart, ScorerConfig
from nemo_rl.data.formats.tasks import AGENT, READERS
from nemo_rl.environments import reasoning
from nemo_rl.environments.agents import environment as agents
from nemo_rl.environments.arithmetic import ArithmeticScorer
from nemo_rl.environments.choices import ChoiceScorer
from nemo_rl.environments.code import scorer as code
from nemo_rl.environments.combined import CombinedScorer
from nemo_rl.environments.countdown import CountdownScorer
from nemo_rl.environments.dapo import DapoScorer
from nemo_rl.environments.interface import Episode, Reward, Scorer
from nemo_rl.environments.judge import scorer as judge
from nemo_rl.environments.maths import MathScorer
from nemo_rl.environments.tags import AlphanumericScorer, ExpressionScorer, FormatScorer
from nemo_rl.environments.user import UserScorer
from nemo_rl.errors import UserError
from nemo_rl.plugins import cannot_load


def _maths(key: str, config: ScorerConfig) -> Scorer:
    if config.verifier_type not in ("math", None):
        return ChoiceScorer(multilingual=config.verifier_type == "multilingual_multichoice")
    return DapoScorer() if config.math_verify_impl == "dapo_math_verify" else MathScorer(key, config)


BUILT_IN: dict[str, Callable[..., Scorer]] = {
    "math": _maths,
    "arithmetic": lambda key, config: ArithmeticScorer(),
    "code": code.CodeScorer,
    "countdown": lambda key, config: CountdownScorer(),
    "reasoning_gym": reasoning.ReasoningScorer,
    "format": FormatScorer,
    "exact_alnum": AlphanumericScorer,
    "math_expr": ExpressionScorer,
}
"""Factories by `env_name`. Each takes its recipe key and its config, and in `reward_functions` also its `kwargs`."""

_NEED_NO_ANSWER = {*READERS, "format"}
_CHECKS = {"code": code.problems, "reasoning_gym": reasoning.problems}
_READ_BY = {"verifier_type": "math", "math_verify_impl": "math", "max_tests": "code", "sandbox": "code"}
_INHERITED = ("num_workers", "timeout_seconds", "startup_timeout_seconds")
"""The keys that each of an environment's `reward_functions` inherits from it."""
_OWN = ("reward_function", "class_path", "model_name", "judge")
"""Any of these keys makes an environment the user's own, even if it has the name of a built-in one."""

type StartModel = Callable[[str, ScorerConfig], Scorer]
"""Starts a reward model from its key and config. It is passed in because this package may not import `Trainer`."""

_DEFERRED: ContextVar[list[Episode] | None] = ContextVar("deferred", default=None)


@contextlib.contextmanager
def scoring_deferred() -> Iterator[list[Episode]]:
    """In this block and thread, the episodes that would be scored get no reward, and are collected in the list."""
    token = _DEFERRED.set(deferred := [])
    try:
        yield deferred
    finally:
        _DEFERRED.reset(token)


class Environments(contextlib.ExitStack):
    """A context manager that starts the environments in `names`, and ends their processes on exit.

    Several threads may score at once, and share the processes. Closing raises `RunError` in those that are waiting.
    """

    def __init__(self, configs: dict[str, EnvConfig], names: set[str], start_model: StartModel | None = None) -> None:
        super().__init__()
        if found := problems(configs, names):
            raise UserError("\n".join(found))
        self._configs, self._start_model = configs, start_model
        self.chats: dict[str, agents.ChatEnvironment] = {}
        """The environments that have an agent or tools."""
        try:
            self._scorers = {name: self._environment(name, configs.get(name, EnvConfig())) for name in sorted(names)}
        except BaseException:
            self.close()
            raise

    def _environment(self, name: str, config: EnvConfig) -> Scorer:
        if not agents.plays_chats(config):
            return self._reward(name, config)
        scorer = self._reward(name, config) if _has_own_reward(config) or not agents.has_agent(config) else None
        self.chats[name] = self.enter_context(contextlib.closing(agents.ChatEnvironment(f"env.{name}", config, scorer)))
        return self.chats[name]

    def _reward(self, name: str, config: EnvConfig) -> Scorer:
        if not config.reward_functions:
            return self._start(f"env.{name}", name, config)
        parts = _parts(f"env.{name}", config)
        scorers = {part.name: self._start(key, part.name, part, skip_none=config.skip_none) for key, part in parts}
        weights = {part.name: part.weight for part in config.reward_functions}
        return CombinedScorer(scorers, weights, normalize=config.reduction == "mean")

    def _start(self, key: str, name: str, config: ScorerConfig, *, skip_none: bool = False) -> Scorer:
        if config.model_name:
            assert self._start_model, "a reward model needs workers; use `start_environments`"
            scorer = self._start_model(key, config)
        elif config.judge:
            scorer = judge.JudgeScorer(f"{key}.judge", config.judge)
        elif _is_users(config):
            scorer = UserScorer(key, config, skip_none=skip_none)
        else:
            scorer = BUILT_IN[name](key, config, **(config.kwargs if isinstance(config, RewardPart) else {}))
        return self.enter_context(contextlib.closing(scorer))

    def __getitem__(self, name: str) -> Scorer:
        return self._scorers[name]

    def score_by_group(self, *, multi_turn: bool) -> bool:
        """Return whether each group may be scored as soon as it is complete."""
        return score_by_group(self._configs, set(self._scorers), multi_turn=multi_turn)

    def score(self, episodes: list[Episode]) -> list[float | None]:
        """Score each episode with its own environment. None marks a failure, which the caller counts."""
        return [reward.total for reward in self.score_parts(episodes)]

    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        """Like `score`, but with the parts that each reward is combined from."""
        if (deferred := _DEFERRED.get()) is not None:
            deferred += episodes
            return [Reward(None, {})] * len(episodes)
        rewards: dict[int, Reward] = {}
        for name in dict.fromkeys(episode.env_name for episode in episodes):
            indices = [index for index, episode in enumerate(episodes) if episode.env_name == name]
            rewards.update(zip(indices, self._scorers[name].score_parts([episodes[i] for i in indices]), strict=True))
        return [rewards[index] for index in range(len(episodes))]


class NoEnvironments(Environments):
    """Scores nothing. Distillation uses it when its prompts have no answers, since its loss needs no reward."""

    def score_parts(self, episodes: list[Episode]) -> list[Reward]:
        return [Reward(None, {})] * len(episodes)


def _parts(key: str, config: EnvConfig) -> Iterator[tuple[str, RewardPart]]:
    """Yield the recipe key and the config of each of `reward_functions`, with inherited defaults filled in."""
    for index, part in enumerate(config.reward_functions or ()):
        inherited = {name: getattr(config, name) for name in _INHERITED if name not in part.model_fields_set}
        yield f"{key}.reward_functions.{index}", part.model_copy(update=inherited)


def scorers_of(name: str, configs: dict[str, EnvConfig]) -> Iterator[tuple[str, str | None, ScorerConfig]]:
    """Yield the recipe key, the built-in reward's name or None, and the config of each scorer of an environment."""
    config = configs.get(name, EnvConfig())
    for key, scorer in list(_parts(f"env.{name}", config)) or [(f"env.{name}", config)]:
        is_own = _is_users(scorer) or (scorer is config and agents.has_agent(config))
        yield key, None if is_own else getattr(scorer, "name", name), scorer


def reward_models(configs: dict[str, EnvConfig], names: set[str]) -> dict[str, ScorerConfig]:
    """Return the configs of the reward models that the environments in `names` use, by recipe key."""
    return {key: config for name in sorted(names) for key, _, config in scorers_of(name, configs) if config.model_name}


def score_by_group(configs: dict[str, EnvConfig], names: set[str], *, multi_turn: bool = False) -> bool:
    """Return whether all the environments in `names` may score a group as soon as it is complete."""

    def allows(name: str, config: EnvConfig) -> bool:
        if config.score_by_group is not None:
            return config.score_by_group
        if multi_turn and config.class_path and not agents.plays_chats(config):  # it rewards each turn as it comes
            return True
        return not any(own.reward_function or own.class_path or own.model_name for *_, own in scorers_of(name, configs))

    return all(allows(name, configs.get(name, EnvConfig())) for name in names)


def own_rewards(configs: dict[str, EnvConfig]) -> dict[str, list[str]]:
    """Return the recipe's own environments that need no reference answer, each with its built-in parts' names.

    Every environment with an agent is among them, and has `AGENT` as one more name.
    """
    return {
        name: [part.name for part in config.reward_functions or () if not _is_users(part)] + [AGENT] * has_agent
        for name, config in configs.items()
        if (has_agent := agents.has_agent(config)) or (_has_own_reward(config) and not _needs_answer(name, config))
    }


def problems(
    configs: dict[str, EnvConfig], names: set[str], unanswered: Sequence[tuple[str, str, str]] = ()
) -> list[str]:
    """Return what is wrong with the environments in `names`, as far as that shows without running the user's code.

    `unanswered` is `Splits.unanswered`: the recipe key, environment name and location of rows that have no reference
    answer.
    """
    defined = {name for name, config in configs.items() if _has_own_reward(config) or agents.has_agent(config)}
    known = sorted(BUILT_IN.keys() | defined)
    found = [
        f"{place}: the row has no answer, and the `{name}` environment needs one; set {key}.output_key to the column "
        f"that holds it, or {key}.env_name to a reward of your own"
        for key, name, place in unanswered
        if _needs_answer(name, configs.get(name, EnvConfig()))
    ]
    for name in sorted(names):
        key, config = f"env.{name}", configs.get(name, EnvConfig())
        found += agents.problems(key, config)
        if config.score_by_group and reward_models(configs, {name}):
            found.append(f"{key}.score_by_group=true, but a reward model waits for the engine's devices; remove it")
        if name not in known and agents.plays_chats(config):
            found.append(f"{key} has tools and no reward; set {key}.reward_function, .reward_functions or .judge")
        elif name not in known:
            found.append(f"env_name={name} is not an environment; {_advice(key, name, known)}")
        elif config.reward_functions:
            found += _combination_problems(key, config)
        else:
            found += _scorer_problems(key, name, config)
    return found


def _combination_problems(key: str, config: EnvConfig) -> Iterator[str]:
    for field in _given(config):
        if field not in (*_INHERITED, *agents.KEYS, "reward_functions", "skip_none", "reduction", "score_by_group"):
            yield f"{key}.{field} has no effect beside {key}.reward_functions; move it into the part that it is for"
    parts = dict(_parts(key, config))
    if (total := sum(part.weight for part in parts.values())) <= 1e-9 and config.reduction == "mean":
        yield f"the weights of {key}.reward_functions are divided by their sum, which is {total:g}; make it positive"
    elif not any(part.weight for part in parts.values()):
        yield f"the weights of {key}.reward_functions are all 0; give one of them a weight"
    seen = set()
    for part_key, part in parts.items():
        if part.name in seen:
            yield f"{part_key}.name={part.name} is that of an earlier part; each is logged by name, so keep one"
        seen.add(part.name)
        if not _is_users(part) and part.name not in BUILT_IN:
            yield f"{part_key}.name={part.name} is not a built-in reward; {_advice(part_key, part.name, [*BUILT_IN])}"
            continue
        yield from _scorer_problems(part_key, part.name, part)
        if not part.reward_function:
            takes = [] if _is_users(part) else list(inspect.signature(BUILT_IN[part.name]).parameters)[2:]
            for name in sorted(part.kwargs.keys() - set(takes)):
                fix = f"use {' or '.join(takes)}" if takes else "remove it"
                yield f"{part_key}.kwargs.{name} is not an argument of `{part.name}`; {fix}"


def _scorer_problems(key: str, name: str, config: ScorerConfig) -> Iterator[str]:
    if len(own := [field for field in _OWN if getattr(config, field)]) > 1:
        yield f"{key} has both {own[0]} and {own[1]}; keep one"
    if config.cfg and not config.class_path:
        yield f"{key}.cfg is for the constructor of a class_path, and there is none; remove it"
    for field in sorted({"skip_none", "reduction"}.intersection(_given(config))):
        yield f"{key}.{field} is for several reward_functions, and there are none; remove it"
    if config.reward_input != "messages" and not config.reward_function:
        yield f"{key}.reward_input is for a reward_function, and there is none; remove it"
    for field, target in (("reward_function", config.reward_function), ("class_path", config.class_path)):
        if target and not config.runs_in_driver and (problem := cannot_load(target)):
            yield f"{key}.{field}={target}: {problem}"
    chats = isinstance(config, EnvConfig) and agents.plays_chats(config)
    has_agent = isinstance(config, EnvConfig) and agents.has_agent(config)
    built_in, given = None if _is_users(config) or has_agent else name, _given(config)
    for field in given:
        if field in RewardModelKeys.model_fields and not config.model_name:
            yield f"{key}.{field} is for a reward model, and {key}.model_name is not set; set it, or remove the key"
        elif field in _INHERITED and config.model_name and isinstance(config, EnvConfig) and not chats:
            yield f"{key}.{field} is for scorer processes, and a reward model has none; remove it"
        elif field in _INHERITED and config.judge and isinstance(config, EnvConfig) and not chats:
            yield f"{key}.{field} is for scorer processes, and a judge has none; use the keys of {key}.judge"
    if config.judge:
        yield from judge.problems(f"{key}.judge", config.judge)
    for field, reader in _READ_BY.items():
        if field in given and built_in != reader:
            yield f"{key}.{field} is for the built-in `{reader}` environment; remove it"
    if "verifier_type" in given and "math_verify_impl" in given:
        yield f"{key}.math_verify_impl has no effect with {key}.verifier_type={config.verifier_type}; remove one"
    if built_in in _CHECKS:
        yield from _CHECKS[built_in](key, config)


def _advice(key: str, name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
    advice = f"did you mean {nearest[0]}? Otherwise" if nearest else f"use one of {', '.join(known)}, or"
    return f"{advice} set {key}.reward_function, .agent, .class_path or .model_name"


def _given(config: ScorerConfig) -> list[str]:
    """The fields that the recipe has changed from their defaults."""
    return list(config.model_dump(exclude_defaults=True, exclude_none=True))


def _is_users(config: ScorerConfig) -> bool:
    """Whether the config names the user's own function, class or reward model."""
    return any(getattr(config, field) for field in _OWN)


def _has_own_reward(config: EnvConfig) -> bool:
    return _is_users(config) or bool(config.reward_functions)


def _needs_answer(name: str, config: ScorerConfig) -> bool:
    if isinstance(config, EnvConfig) and config.reward_functions:
        return any(_needs_answer(part.name, part) for part in config.reward_functions)
    has_agent = isinstance(config, EnvConfig) and agents.has_agent(config)
    return not (_is_users(config) or has_agent) and name in BUILT_IN.keys() - _NEED_NO_ANSWER
