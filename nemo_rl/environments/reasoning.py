"""The `reasoning_gym` environment: the score that a row's own task gives the tagged answer."""

import ast
import functools
import json
import re
import resource
import warnings
from collections.abc import Callable
from typing import Any

import psutil

from nemo_rl.config.schema.env import ScorerConfig
from nemo_rl.data import reasoning
from nemo_rl.data.tasks import reasoning_entry
from nemo_rl.environments.interface import Episode
from nemo_rl.environments.per_reply import PerReplyScorer
from nemo_rl.environments.pool import Pool
from nemo_rl.environments.tags import tagged

type _Item = tuple[str | None, str, dict[str, Any], dict[str, Any]]

_SPARE_BYTES = 2 << 30
_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
_HARMLESS_NAME = re.compile(r"[A-Z]+|[a-z_]|a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|[Aa]bs")


class ReasoningScorer(PerReplyScorer):
    def __init__(self, key: str, config: ScorerConfig) -> None:
        timeout = config.timeout_seconds or 10
        super().__init__(key, Pool(key, _load, config.num_workers or 2, timeout, config.startup_timeout_seconds))

    def item(self, episode: Episode) -> _Item:
        return tagged(episode.reply), *episode.read(reasoning_entry)


def _load() -> Callable[[_Item], float]:
    warnings.simplefilter("ignore", SyntaxWarning)  # from its dependencies, and from the answers that it evaluates
    import reasoning_gym  # pyright: ignore[reportMissingImports]

    # An answer such as `[0] * 10**10` gets evaluated.
    limit, (_, hard) = psutil.Process().memory_info().vms + _SPARE_BYTES, resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))

    @functools.cache
    def scorer(task: str, settings: str) -> Any:
        return reasoning_gym.create_dataset(task, **json.loads(settings) | {"size": 1, "seed": 1}).score_answer

    def score(item: _Item) -> float:
        answer, task, settings, entry = item
        score_answer = scorer(task, json.dumps(settings))
        if not answer or (evaluates(score_answer) and not _is_harmless(answer)):
            return 0.0
        try:
            return float(score_answer(answer, entry))
        except (ValueError, TypeError, LookupError, ArithmeticError):  # Some tasks raise on a malformed answer.
            return 0.0

    return score


def evaluates(score_answer: Any) -> bool:
    """reasoning-gym 0.1.25 runs text as Python to score ten of its tasks, by `eval` or by sympy's parser."""
    return not _EVALUATORS.isdisjoint(score_answer.__code__.co_names)


def _is_harmless(answer: str) -> bool:
    """Whether it is a literal, or has no strings and no names but those of variables and of usual functions."""
    names = re.findall(r"[A-Za-z_]\w*", answer)
    if re.fullmatch(r"[\w\s+\-*/^().,\[\]]*", answer, re.ASCII) and all(map(_HARMLESS_NAME.fullmatch, names)):
        return True
    try:
        ast.literal_eval(answer)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return False
    return True


def problems(key: str, config: ScorerConfig) -> list[str]:
    return [f"{key}: {missing}"] if (missing := reasoning.why_unavailable()) else []
