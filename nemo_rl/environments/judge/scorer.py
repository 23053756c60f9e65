"""Asks a judge for verdicts, a bounded number at a time, and counts the samples that get none."""

import asyncio
import concurrent.futures
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from anyio import CancelScope
from anyio.from_thread import start_blocking_portal

from nemo_rl import redaction
from nemo_rl.config.schema.env import JudgeConfig
from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.judge.prompt import JudgePrompt, judge_prompt
from nemo_rl.environments.pool import MAX_FAILED_BATCHES, ConsecutiveFailures, ScoringFailure
from nemo_rl.environments.tally import note
from nemo_rl.errors import RunError, UserError, one_line

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 120
"""The most that the client waits before a retry, whatever the server's `Retry-After` says."""


def problems(key: str, config: JudgeConfig) -> Iterator[str]:
    """Yield what is wrong with a judge, as far as that shows without a request."""
    if config.api_key_env is None:
        return
    if not (secret := os.environ.get(config.api_key_env, "").strip()):
        yield f"the environment variable that {key}.api_key_env names is not set; export the judge's key in it"
    elif not (secret.isascii() and secret.isprintable()):
        yield f"{key}.api_key_env={config.api_key_env} holds characters that no key has; export the key alone"


class JudgeScorer(Scorer):
    """Maps a judge's verdict from `scale` to a reward from 0 to 1. A sample that gets no verdict is a failure.

    All requests run on one event loop in a thread of its own, so `max_concurrency` holds however many threads score.
    """

    def __init__(self, key: str, config: JudgeConfig) -> None:
        import openai  # It takes a second, which only a run with a judge should wait for.

        # With no key at all, the client would send OPENAI_API_KEY to this address.
        secret = os.environ[config.api_key_env].strip() if config.api_key_env else "EMPTY"
        redaction.remember({secret: redaction.HIDDEN})
        self._key, self._config = key, config
        self._client = openai.AsyncOpenAI(
            base_url=config.base_url, api_key=secret, timeout=config.timeout_seconds, max_retries=config.max_retries
        )
        self._slots = asyncio.Semaphore(config.max_concurrency)
        self._unanswered, self._failed_batches = ConsecutiveFailures(), ConsecutiveFailures()
        self._has_judged, self._opened = False, ExitStack()
        self._portal = self._opened.enter_context(start_blocking_portal(name=key))
        self._opened.callback(self._portal.call, self._stop)

    def score(self, episodes: list[Episode]) -> list[float | None]:
        prompts = [judge_prompt(self._key, self._config, episode) for episode in episodes]
        try:
            results = self._portal.call(self._judge_all, prompts)
        except concurrent.futures.CancelledError:
            raise RunError(f"{self._key} was closed while it was scoring") from None
        note(self._review, results)
        return [None if isinstance(result, ScoringFailure) else result for result in results]

    def _review(self, results: list[float | ScoringFailure]) -> None:
        if reasons := Counter(result.reason for result in results if isinstance(result, ScoringFailure)):
            reason = reasons.most_common(1)[0][0]
            logger.warning("%s could not score %d replies: the judge %s", self._key, reasons.total(), reason)
            in_a_row = self._failed_batches.add(reasons.total() == len(results))
            if in_a_row >= MAX_FAILED_BATCHES or not self._has_judged:
                raise self._give_up_error(f"{in_a_row} batches in a row" if self._has_judged else "any reply", reason)
        else:
            self._failed_batches.add(False)

    def close(self) -> None:
        self._opened.close()

    async def _stop(self) -> None:
        await self._portal.stop(cancel_remaining=True)
        with CancelScope(shield=True):
            await self._client.close()

    async def _judge_all(self, prompts: list[JudgePrompt]) -> list[float | ScoringFailure]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._judge(prompt)) for prompt in prompts]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _judge(self, prompt: JudgePrompt) -> float | ScoringFailure:
        """Ask for one sample's verdict, and ask again while the answer has none."""
        (low, high), answer = self._config.scale, ""
        async with self._slots:
            for _ in range(self._config.max_retries + 1):
                if isinstance(answer := await self._ask(prompt.text), ScoringFailure):
                    return answer
                if (score := prompt.score_in(answer)) is not None and low <= score <= high:
                    self._has_judged = True
                    return (score - low) / (high - low)
        return ScoringFailure(
            f"wrote no line `{prompt.label}: N` from {low:g} to {high:g} in '{one_line(answer, 200)}'"
        )

    async def _ask(self, text: str) -> str | ScoringFailure:
        """Return the judge's answer. The client repeats a request after a time-out, a 429 or a server's error."""
        import openai

        config, longest_retry = self._config, _LONGEST_PAUSE_S + self._config.timeout_seconds
        try:
            # The client times each read, so a server that sends a byte now and then would never time out.
            async with asyncio.timeout(config.timeout_seconds + config.max_retries * longest_retry):
                completion = await self._client.chat.completions.create(
                    model=config.model, messages=[{"role": "user", "content": text}], extra_body=config.extra_body
                )
            choice = completion.choices[0]
            answer, cut_off = str(choice.message.content or ""), choice.finish_reason == "length"
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(
                f"{self._key} refused the request ({one_line(str(error), 300)}); check its base_url, model and "
                "api_key_env"
            ) from None
        except openai.APIStatusError as error:
            reason = f"answered {one_line(str(error), 300)}"
            if error.status_code < 500 and error.status_code != 429:
                return ScoringFailure(reason)  # This one sample may be at fault, as when it is too long.
        except (openai.APITimeoutError, TimeoutError):
            reason = f"did not answer within {self._key}.timeout_seconds={config.timeout_seconds:g}"
        except openai.APIConnectionError as error:
            reason = f"could not be reached ({one_line(str(error.__cause__ or error), 300)})"
        except (openai.APIError, ValueError, AttributeError, TypeError, LookupError):
            reason = "answered with something other than a chat completion"
        else:
            self._unanswered.add(False)
            return ScoringFailure("was cut off at its token limit") if cut_off else answer
        # Waiting for the end of a large batch, with every request timing out, could take hours.
        if (in_a_row := self._unanswered.add(True)) >= MAX_FAILED_BATCHES * max(config.max_concurrency, 8):
            raise self._give_up_error(f"{in_a_row} replies in a row", reason)
        return ScoringFailure(reason)

    def _give_up_error(self, what: str, reason: str) -> RunError:
        return RunError(
            f"{self._key} has given no verdict on {what}: the judge at {self._config.base_url} {reason}; "
            f"mend the server, or the keys of {self._key}"
        )
