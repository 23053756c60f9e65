"""The multiple-choice verifiers: 1 when the letter after a reply's first `Answer:` is the reference, else 0."""

import re
import unicodedata

from nemo_rl.environments.interface import Episode, Scorer

_MARKUP = re.compile(r"\\(?:boxed|text(?:bf)?|math(?:rm|bf))|\\?[*${}()\[\]]")
# "Answer" in the languages of MMMLU. A word also matches as the end of a longer one, as 답 does in 정답.
_WORDS = (
    "answer|antwort|réponse|respuesta|resposta|risposta|jawaban|jibu|[iì]d[aá]h[uù]n|àdáhùn|àṣàyàn|àmọ̀nà|ànúgọ|"
    "उत्तर|উত্তর|답변?|答[案复曰え]?|(?:إجابة|جواب)(?: النهائية?| الصحيحة)?(?: هي)?"
)
_LETTERS = {letter: latin for script in ("أبجد", "অবডঢ") for letter, latin in zip(script, "ABCD", strict=True)}
_LATIN = "[A-Z](?![A-Za-z])"
_ENGLISH = re.compile(rf"(?i:answer)\s*:\s*({_LATIN})")
_MULTILINGUAL = re.compile(rf"(?i:{_WORDS})\s*[:ঃ]\s*({_LATIN}|[{''.join(_LETTERS)}](?!\w))")


class ChoiceScorer(Scorer):
    """Scores multiple-choice replies. With `multilingual`, "Answer" may be in any of MMMLU's languages."""

    def __init__(self, *, multilingual: bool) -> None:
        self._pattern = _MULTILINGUAL if multilingual else _ENGLISH

    def score(self, episodes: list[Episode]) -> list[float | None]:
        return [float(self._choice(episode.answer) == episode.reference(reference)) for episode in episodes]

    def _choice(self, reply: str) -> str | None:
        found = self._pattern.search(_plain(reply))
        return _LETTERS.get(found[1], found[1]) if found else None


def reference(answer: str) -> str:
    """Return the letter of a reference answer. Raises `ValueError` if it is no letter."""
    letter = _plain(answer).strip(" .").upper()
    if not re.fullmatch("[A-Z]", letter):
        raise ValueError(
            "a multiple-choice verifier needs a letter as the reference answer, and this row has "
            f"{answer!r:.80}; set `output_key` to a column of letters"
        )
    return letter


def _plain(text: str) -> str:
    """Strip LaTeX and Markdown, and turn full-width letters and colons into the usual ones."""
    return _MARKUP.sub("", unicodedata.normalize("NFKC", text))
