"""Writes the sweep's results into the tables of docs/models.md, and reads them back."""

import re
from pathlib import Path

import transformers

from tests.families.models import FAMILIES
from tests.families.sweep import COLUMNS, EQUAL, NO_EXPERTS, REFUSED, UNTESTED

FILE = Path(__file__).parents[2] / "docs/models.md"
MARK = "<!-- tools/model_table.py writes all that follows. -->"
_SIGNS = {EQUAL: "✓", NO_EXPERTS: "", UNTESTED: "untested"}


def write(results):
    """`results` has each family's (outcome, cause) by column. A refusal is shown as the number of its cause."""
    causes, rows, untested = {}, [], []
    for family, cells in sorted(results.items()):
        if cells["SFT"][0] == UNTESTED:
            untested.append(f"`{family}`")
            continue
        signs = [
            str(causes.setdefault(_general(cause), len(causes) + 1)) if outcome == REFUSED else _SIGNS[outcome]
            for outcome, cause in map(cells.get, COLUMNS)
        ]
        rows.append(f"| `{family}` | {' | '.join(signs)} |")
    trained = sum(cells["SFT"][0] == EQUAL for cells in results.values())
    lines = [
        f"{FILE.read_text().partition(MARK)[0]}{MARK}\n\n## Families\n",
        f"Of the {len(results)} families of transformers {transformers.__version__}, {trained} train, "
        f"{len(rows) - trained} are refused and {len(untested)} are untested.\n",
        f"| `model_type` | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 1)}",
        *rows,
        "\n## Causes of refusals\n\n| Number | Cause |\n| --- | --- |",
        *(f"| {number} | {cause} |" for cause, number in causes.items()),
        "\n## Untested\n\nThe sweep could not build a tiny model of these, or plain transformers could not run it.\n",
        ", ".join(untested),
    ]
    FILE.write_text("\n".join(lines) + "\n")


def _general(message):
    """A refusal without the family's name, the key before it and the advice after it."""
    cause = re.sub(r"^policy\.model_name=MODEL is a `[^`]+`, ", "the model is ", message.partition("; ")[0])
    cause = re.sub(r"^policy\.[\w.=]+: ", "", cause)
    cause = re.sub(r"`(.+?)`", lambda name: "the model" if name[1] in FAMILIES else name[0], cause)
    return re.sub(r"^policy\.\S+", r"`\g<0>`", cause) if cause.startswith("policy.") else cause[0].upper() + cause[1:]


def read():
    """Each family's outcome by column, as the page gives it."""
    families, _, untested = FILE.read_text().partition(MARK)[2].partition("## Untested")
    outcomes = {sign: outcome for outcome, sign in _SIGNS.items()}
    table = {family: dict.fromkeys(COLUMNS, UNTESTED) for family in re.findall(r"`(.+?)`", untested)}
    for family, cells in re.findall(r"^\| `(?!model_type)(.+?)` \|(.+)\|$", families, re.MULTILINE):
        signs = zip(COLUMNS, cells.split("|"), strict=True)
        table[family] = {column: outcomes.get(sign.strip(), REFUSED) for column, sign in signs}
    return table
