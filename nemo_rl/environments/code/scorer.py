"""The `code` reward: 1 when the reply's program passes every test of its row, and otherwise 0."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from nemo_rl.config.schema.env import ScorerConfig
from nemo_rl.data.formats.tasks import CodeTests, code_tests
from nemo_rl.environments.code.judge import cases, solution_of
from nemo_rl.environments.interface import Episode
from nemo_rl.environments.per_reply import PerReplyScorer
from nemo_rl.environments.pool import MAX_FAILED_BATCHES, ConsecutiveFailures, ScorerPool, ScoringFailure
from nemo_rl.environments.sandboxes import registry as sandboxes
from nemo_rl.environments.sandboxes.interface import SandboxError
from nemo_rl.environments.tally import note
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)

type _Item = tuple[str, CodeTests]

_TEST_SECONDS = 10
_SLACK_SECONDS = 120
"""The sandbox's overhead that is allowed on top of a reply's tests, before its scorer process is killed."""


class CodeScorer(PerReplyScorer):
    """Runs each reply's tests from a scorer process. A fault of the sandbox is a scoring failure, and not a 0."""

    def __init__(self, key: str, config: ScorerConfig) -> None:
        if config.sandbox.backend == "none":
            logger.warning("%s.sandbox.backend=none: a model's code can reach this user's files and network", key)
        seconds = config.timeout_seconds or _TEST_SECONDS
        pool = ScorerPool(
            key,
            functools.partial(_load, key, config, seconds),
            config.num_workers or 8,
            lambda item: min(len(item[1]), config.max_tests or len(item[1])) * (seconds + 1) + _SLACK_SECONDS,
            config.startup_timeout_seconds,
            one_per_core=config.sandbox.url is None,  # a server's programs take none of our cores
        )
        super().__init__(key, pool)
        self._failed_batches = ConsecutiveFailures()
        pool.start()

    def item(self, episode: Episode) -> _Item:
        return episode.answer, episode.read(code_tests)

    def score(self, episodes: list[Episode]) -> list[float | None]:
        rewards = super().score(episodes)
        # A reply with no program scores 0 without the sandbox, and says nothing of its health.
        tried = [reward for reward, e in zip(rewards, episodes, strict=True) if solution_of(e.answer).strip()]
        note(self._review_sandbox, tried)
        return rewards

    def _review_sandbox(self, tried: list[float | None]) -> None:
        if tried and self._failed_batches.add(all(reward is None for reward in tried)) >= MAX_FAILED_BATCHES:
            raise RunError(f"{self._key}: the sandbox has run nothing in {MAX_FAILED_BATCHES} batches in a row")


def _load(key: str, config: ScorerConfig, seconds: float) -> Callable[[_Item], float | ScoringFailure]:
    """Set up a scorer process: open its sandbox, and return the function that scores one reply."""
    with contextlib.suppress(OSError):  # Programs inherit this, so a machine short of memory kills them first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    sandbox = sandboxes.open_sandbox(f"{key}.sandbox", config.sandbox)

    def judge(item: _Item) -> float | ScoringFailure:
        reply, tests = item
        if not (solution := solution_of(reply)).strip():
            return 0.0
        for case in itertools.islice(cases(solution, tests), config.max_tests):
            try:
                outcome = sandbox.run(case.program, case.stdin, seconds)
            except SandboxError as error:
                return ScoringFailure(f"had no sandbox ({error})")
            if not outcome.ok or not case.accepts(outcome.stdout):
                return 0.0
        return 1.0

    return judge


def problems(key: str, config: ScorerConfig) -> list[str]:
    """Return what is wrong with the environment's `sandbox` section."""
    return sandboxes.problems(f"{key}.sandbox", config.sandbox)
