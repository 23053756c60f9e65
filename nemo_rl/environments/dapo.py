"""`math_verify_impl: dapo_math_verify` compares a reply's last `Answer:` line with the reference as normalised text.

The rule is that of DAPO (Yu et al. 2025, arXiv:2503.14476), which normalises as Minerva does (Lewkowycz et al. 2022,
arXiv:2206.14858). It knows no algebra, and DAPO's data needs none, as its answers are whole numbers.
"""

import re

from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.maths import final_answer
from nemo_rl.environments.numerals import plain_numerals, with_decimal_point

TAIL = 300
"""How many of a reply's last characters are searched."""

_ANSWER = re.compile(r"(?i)answer\s*:\s*(.+)")
_UNITS = (
    "cents cm degrees digits dollars edges feet gm hours inches integers km meals meters minutes mph multiples points "
    "pounds square students units ways"
)
_REWRITES = [
    (r"\ban? |\\[$ ;]|\s|\"", ""),
    (r"\.\$", "$"),
    (r"\\mbox", r"\\text"),
    (r",?\\text\{and\}", ","),
    (_UNITS.replace(" ", "|"), ""),
    (r"\\text\{[ms.]?\}(\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\l?dots|,\\!|\{,\}", ""),
    (r"^[^$]*\$([^$]*)\$.*", r"\1"),
    (r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1"),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
]


class DapoScorer(Scorer):
    """Gives 1 to a reply whose answer matches by DAPO's rule, and otherwise 0."""

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return [float(_is_right(episode.answer, final_answer(episode.ground_truth()))) for episode in episodes]


def _is_right(reply: str, reference: str) -> bool:
    answers = _ANSWER.findall(reply[-TAIL:])
    return bool(answers) and _normalised(answers[-1]) == _normalised(reference) != ""


def _normalised(answer: str) -> str:
    answer = plain_numerals(answer.rpartition("=")[2])
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    answer = with_decimal_point(answer) or answer
    return answer.replace(",", "") if re.fullmatch(r"\d+(,\d{2})*(,\d{3})*,?", answer) else answer
