"""Rewards for replies that mark their parts with tags, under the names of NeMo-RL's `reward_functions`."""

import re

from nemo_rl.config.schema.env import ScorerConfig
from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.maths import MathScorer
from nemo_rl.environments.numerals import number


def tagged(reply: str, tag: str = "answer") -> str | None:
    """Return the content of the reply's last `<tag>…</tag>`, or None if it has none."""
    _, opened, content = reply.rpartition(f"</{tag}>")[0].rpartition(f"<{tag}>")
    return content.strip() if opened else None


class FormatScorer(Scorer):
    """The `format` reward: 0.25 for reasoning in tags, plus 0.75 for an answer in tags."""

    def __init__(self, key: str, config: ScorerConfig, *, think_tag: str = "think", answer_tag: str = "answer") -> None:
        self._think, self._answer = think_tag, answer_tag

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return list(map(self._reward, episodes))

    def _reward(self, episode: Episode) -> float:
        opening, closing = f"<{self._think}>", f"</{self._think}>"
        reply = opening * episode.prompt_end.rstrip().endswith(opening) + (episode.marked_reply or episode.reply)
        answer = episode.answer.rpartition(closing)[2]
        return 0.25 * (tagged(reply, self._think) is not None) + 0.75 * (tagged(answer, self._answer) is not None)


class AlphanumericScorer(Scorer):
    """The `exact_alnum` reward: 1 when the tagged answer has the reference's letters and digits, ignoring case."""

    def __init__(self, key: str, config: ScorerConfig, *, answer_tag: str = "answer") -> None:
        self._tag = answer_tag

    def score(self, episodes: list[Episode]) -> list[float | None]:
        pairs = [(tagged(episode.answer, self._tag), episode.ground_truth()) for episode in episodes]
        return [float(answer is not None and _same(answer, truth)) for answer, truth in pairs]


class ExpressionScorer(MathScorer):
    """The `math_expr` reward: the `math` reward of the tagged answer alone."""

    def __init__(self, key: str, config: ScorerConfig, *, tag: str = "answer") -> None:
        super().__init__(key, config)
        self._tag = tag

    def item(self, episode: Episode) -> tuple[str, str]:
        answer = tagged(episode.answer, self._tag) or ""
        boxed = answer if not answer or "\\boxed" in answer else f"\\boxed{{{answer.strip('$')}}}"
        return boxed, super().item(episode)[1]


def _same(answer: str, truth: str) -> bool:
    """Two numbers are compared by value, since `-1.5` has the digits of `15`. A leading zero marks a code."""
    values = [None if re.match(r"0\w", text) else number(text) for text in (answer, truth)]
    return _alphanumeric(answer) == _alphanumeric(truth) if None in values else values[0] == values[1]


def _alphanumeric(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()
