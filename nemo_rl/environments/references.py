"""Holds a recipe's data against the rewards that will score it, before any weights are loaded."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from nemo_rl.config.schema.env import EnvConfig, ScorerConfig
from nemo_rl.data.sources import Source
from nemo_rl.environments import arithmetic, choices
from nemo_rl.environments.maths import final_answer
from nemo_rl.environments.numerals import plain_numerals, with_decimal_point
from nemo_rl.environments.registry import scorers_of
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

_WITH_UNIT = re.compile(r"[A-Z]{1,3} -?\d[\d.,]*|-?\d[\d.,]* (?![i-knx-z]\b)[^\W\d_][\w/^{} .]*")


def check(configs: dict[str, EnvConfig], sources: Iterable[Source], others: Iterable[str] = ()) -> None:
    """Raise for a reference answer that its reward cannot read, and warn where a reward may misread its input.

    `others` are the environments that score every row, beside its own.
    """
    notices: dict[str, str] = {}
    for source, other in itertools.product(sources, (None, *others)):
        for key, built_in, config in scorers_of(other or source.env_name, configs):
            if config.reward_function and source.text_prompts and "reward_input" not in config.model_fields_set:
                why = ", since their column is not `prompt`" * (auto := config.input_form == "auto")
                if not (auto and "prompt" in source.columns):
                    notices.setdefault(
                        key,
                        f"The prompts of {source.key} are strings, for which TRL passes strings, but "
                        f"{key}.reward_function gets lists of messages{why}. Set {key}.reward_input to `text` or "
                        "`messages`, whichever it expects",
                    )
            if doubts := list(_doubts(source, built_in, config)):
                notices[source.key] = doubts[0]
    for notice in notices.values():
        logger.warning(notice)


def _doubts(source: Source, built_in: str | None, config: ScorerConfig) -> Iterator[str]:
    """Yield a warning for each reference answer that may be misread, and raise `UserError` if one has none."""
    for answer, index in source.answers.items():
        try:
            if built_in == "arithmetic":
                arithmetic.reference(answer)
            elif built_in == "math" and config.verifier_type not in ("math", None):
                choices.reference(answer)
            elif built_in in ("math", "math_expr") and (doubt := _maths_doubt(final_answer(answer))):
                yield f"{source.where(index)}: the answer {answer!r} {doubt}"
        except ValueError as error:
            raise UserError(f"{source.where(index)}: {error}") from error


def _maths_doubt(answer: str) -> str | None:
    if decimal := with_decimal_point(answer):
        return f"may be the number {decimal}. Write a number in that way, and a list with a space after each comma"
    if _WITH_UNIT.fullmatch(plain_numerals(answer)):
        return "has letters that may be read as variables. Leave a unit out, or write it last, in `\\text{}`"
    return None
