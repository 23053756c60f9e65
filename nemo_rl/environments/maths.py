"""The `math` environment: 1 when math-verify finds the reply's answer equal to the reference, else 0."""

import functools
import logging
import re
from collections.abc import Callable

from nemo_rl.config.schema.env import ScorerConfig
from nemo_rl.data.formats.answers import braced
from nemo_rl.environments.interface import Episode
from nemo_rl.environments.numerals import plain_numerals, with_decimal_point
from nemo_rl.environments.per_reply import PerReplyScorer
from nemo_rl.environments.pool import ScorerPool
from nemo_rl.errors import UserError

_FINAL_NUMBER = re.compile(r"####[ \t]*(-?\$?[\d.][\d.,/]*)\s*\Z")
_ROOT = re.compile(r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|[a-zπ]))")
_SIGNS = {"π": "pi", "×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "±": "pm", "≤": "le", "≥": "ge", "∞": "infty"}
_SYMBOLIC = re.compile(r"\\(?:[dt]?frac|pi|sqrt|ln)|(?<![a-zA-Z\d.])e(?![a-zA-Z])")
"""Marks a reference as an exact formula, in which the `e` of `2e-1` is Euler's number."""
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_PRODUCT = re.compile(r"a?b?c?d?|m?n?|p?q?r?|x?y?z?")
"""Matches letters that are a product of the usual variables, such as `xy`, and not a word."""


class MathScorer(PerReplyScorer):
    """Runs math-verify in scorer processes, so that an answer on which sympy hangs can be timed out."""

    def __init__(self, key: str, config: ScorerConfig) -> None:
        size, timeout = config.num_workers or 8, config.timeout_seconds or 10
        super().__init__(key, ScorerPool(key, load_verifier, size, timeout, config.startup_timeout_seconds))

    def item(self, episode: Episode) -> tuple[str, str]:
        if not final_answer(episode.ground_truth()):
            raise UserError(f"{episode.source}: the reference answer's last `####` or box is empty; fill it in")
        return episode.answer, episode.ground_truth()


def load_verifier() -> Callable[[tuple[str, str]], float]:
    """Return a function that scores a (reply, reference) pair. Only scorer processes call this and import sympy."""
    import math_verify
    import sympy

    from nemo_rl.environments import closeness

    closeness.install()
    # math-verify's own time-outs would turn a slow answer into a wrong one. The pool's time-out applies instead.
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def parse(text: str, *, euler: bool = False) -> list:
        text = plain_numerals(text, euler=euler)
        text = re.sub(r"\\boxed\{.*|\$[^$\n]+\$", lambda formula: _latex(formula[0]), text)
        return math_verify.parse(text, parsing_timeout=0)

    @functools.lru_cache(maxsize=256)
    def parse_reference(text: str) -> list | None:
        """Parse a reference. Returns None for words, which math-verify would read as products of their letters."""
        if "####" not in text and "\\boxed" not in text and _is_prose(text) and (found := parse(text)):
            return found
        if _is_words(answer := final_answer(text)):
            return None
        # `1,5` is a list or a number.
        readings = filter(None, dict.fromkeys((answer, answer.rstrip("."), with_decimal_point(answer))))
        euler = bool(_SYMBOLIC.search(answer))
        # Outside a box, math-verify would read `2\sqrt{3}` as 2 and `1, 2, 3` as 3.
        return [found for reading in readings for found in parse(f"\\boxed{{{reading}}}", euler=euler)]

    def verify(pair: tuple[str, str]) -> float:
        reply, reference = pair
        if (expected := parse_reference(reference)) is None:
            return float(_folded(_stated_words(reply)) == _folded(final_answer(reference)))
        if reply.strip() == final_answer(reference):  # math-verify finds no answer in a bare `x` or `B`.
            return 1.0
        # math-verify does not know GSM8K's marker, and would prefer a number that follows the word "answer".
        if marked := _FINAL_NUMBER.search(plain_numerals(reply)):
            reply = marked[1]
        has_euler = any(isinstance(one, sympy.Basic) and one.has(sympy.E, sympy.exp) for one in expected)
        return float(math_verify.verify(expected, parse(reply, euler=has_euler), timeout_seconds=None))

    verify(("\\boxed{x + \\frac{1}{2}}", "0.5 + x"))  # builds the parser's tables before any item's clock runs
    return verify


def final_answer(reference: str) -> str:
    """Extract a reference's bare LaTeX: what follows a `####` on its last line, or its last box, or all of it."""
    _, marker, tail = reference.rpartition("####")
    if marker and "\n" not in tail.strip():
        reference = tail
    if boxes := list(re.finditer(r"\\(?:boxed|fbox)\b\s*", reference)):
        rest = reference[boxes[-1].end() :]  # The argument is a group in braces, or else the rest of the formula.
        reference = rest.partition("$")[0] if (group := braced(rest)) is None else group
    return " ".join(re.sub(r"(?<!\\)(\$|\\[][()])", "", reference).split())


def _latex(formula: str) -> str:
    """Spell the signs of a formula that was typed in Unicode, and a mixed fraction such as `1 1/2`, as LaTeX does."""
    formula = re.sub(r"(?<![\w.^])(\d++) (\d++)/(\d++)", r"\1\\frac{\2}{\3}", formula)
    formula = _ROOT.sub(r"\\sqrt{\1\2\3}", formula)
    return formula.translate({ord(sign): f"\\{name} " for sign, name in _SIGNS.items()} | {ord("°"): "^\\circ "})


def _is_words(answer: str) -> bool:
    """Whether an answer is text, such as `Paris`, and not a formula."""
    text = _STYLE.sub(r"\1", answer).strip(" .!?")
    if _PRODUCT.fullmatch(answer) or not re.fullmatch(r"(?:[^\W\d_]|[ ,.'’-])+", text):
        return False
    return bool(re.search(r"\w{4}" if "-" in text else r"\w{2}", text))  # `ab-cd` is a formula.


def _stated_words(reply: str) -> str:
    """Extract a text answer: the last box or `####`, what follows "answer is", the last formula, or the whole reply."""
    if "####" not in reply and not re.search(r"\\(?:boxed|fbox)\b", reply):
        stated = re.findall(r"(?i)\banswer\b[* ]*(?:is\b[* ]*:?|:)[*\s]*(.+)", reply)
        reply = (stated or re.findall(r"\$([^$]+)\$", reply) or [reply])[-1]
    return final_answer(reply)


def _folded(words: str) -> list[str]:
    """Normalise a text answer by dropping case, spacing, styling and the order of items between commas."""
    text = re.sub(r"\\(?:cdot|times|[ ,;!])|[\s*]", "", _STYLE.sub(r"\1", words)).casefold().replace("’", "'")
    return sorted(text.strip(".!?\"'“”`").split(","))


def _is_prose(text: str) -> bool:
    outside_commands = re.sub(r"\\[A-Za-z]+(\{[^{}]*\})?", " ", text)
    return len(re.findall(r"(?<!\S)[A-Za-z]{2,}(?!\S)", outside_commands)) >= 3
