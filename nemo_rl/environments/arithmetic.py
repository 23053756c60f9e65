"""The `arithmetic` environment: 1 when a finished reply's last number is the reference, else 0."""

import re
from decimal import Decimal

from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.numerals import number, plain_numerals

# The minus of `12-5` is not a sign, and a comma belongs to a number only between groups of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_SCRIPT = re.compile(r"(?<=[^\W\d])[\^_]\{-?\d+\}")
"""The digits of `m²` or `CO₂`, as `plain_numerals` spells them."""
_FRACTION = re.compile(r"\\[dt]?frac\{(\d{1,99})\}\{([1-9]\d{0,98})\}")


class ArithmeticScorer(Scorer):
    """Compares a reply's last number with the reference. That takes linear time, so it runs in the driver."""

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return [float(_is_right(episode)) for episode in episodes]


def reference(answer: str) -> Decimal:
    """Return the value of a reference answer. Raises `ValueError` if it is no number."""
    if (value := number(answer)) is None:
        raise ValueError(
            "the `arithmetic` environment needs a plain number as the reference answer, "
            f"and this row has {answer!r:.80}; for other answers set `env_name: math`"
        )
    return value


def _is_right(episode: Episode) -> bool:
    expected = episode.reference(reference)
    text = _SCRIPT.sub("", plain_numerals(episode.answer))
    numbers = _NUMBER.findall(_FRACTION.sub(lambda found: f"{Decimal(found[1]) / Decimal(found[2]):f}", text))
    # A reply that was cut off has given no answer, whatever number it happened to reach.
    return episode.finish_reason == "stop" and bool(numbers) and Decimal(numbers[-1].replace(",", "")) == expected
