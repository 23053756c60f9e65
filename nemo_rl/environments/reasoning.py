"""The `reasoning_gym` environment: the reward is the score that a row's own task gives the tagged answer."""

import ast
import functools
import json
import re
import resource
import sys
import warnings
from collections.abc import Callable
from typing import Any

import psutil

from nemo_rl.config.schema.env import ScorerConfig
from nemo_rl.data.formats import reasoning
from nemo_rl.data.formats.tasks import reasoning_entry
from nemo_rl.environments.interface import Episode
from nemo_rl.environments.per_reply import PerReplyScorer
from nemo_rl.environments.pool import ScorerPool
from nemo_rl.environments.tags import tagged

type _Item = tuple[str | None, str, dict[str, Any], dict[str, Any]]

_SPARE_BYTES = 2 << 30
_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
_HARMLESS_NAME = re.compile(r"[A-Z]+|[a-z_]|a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|[Aa]bs")


class ReasoningScorer(PerReplyScorer):
    """Runs reasoning-gym's scoring functions in scorer processes."""

    def __init__(self, key: str, config: ScorerConfig) -> None:
        timeout = config.timeout_seconds or 10
        super().__init__(key, ScorerPool(key, _load, config.num_workers or 2, timeout, config.startup_timeout_seconds))

    def item(self, episode: Episode) -> _Item:
        return tagged(episode.answer), *episode.read(reasoning_entry)


def _load() -> Callable[[_Item], float]:
    """Set up a scorer process: limit its memory, and return the function that scores one answer."""
    warnings.simplefilter("ignore", SyntaxWarning)  # from its dependencies, and from the answers that it evaluates
    import reasoning_gym  # pyright: ignore[reportMissingImports]

    # Some tasks evaluate the answer, and one such as `[0] * 10**10` would take all of the machine's memory.
    limit, (_, hard) = psutil.Process().memory_info().vms + _SPARE_BYTES, resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":  # macOS does not enforce this limit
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
    """Whether a task's scorer runs the answer as Python. Ten in reasoning-gym 0.1.25 do, by `eval` or by sympy."""
    return not _EVALUATORS.isdisjoint(score_answer.__code__.co_names)


def _is_harmless(answer: str) -> bool:
    """Whether an answer is safe to evaluate: a literal, or a formula of simple variables and common functions."""
    names = re.findall(r"[A-Za-z_]\w*", answer)
    if re.fullmatch(r"[\w\s+\-*/^().,\[\]]*", answer, re.ASCII) and all(map(_HARMLESS_NAME.fullmatch, names)):
        return True
    try:
        ast.literal_eval(answer)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return False
    return True


def problems(key: str, config: ScorerConfig) -> list[str]:
    """Report that the optional package is missing, if it is."""
    return [f"{key}: {missing}"] if (missing := reasoning.why_unavailable()) else []
