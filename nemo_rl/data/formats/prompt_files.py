"""Applies a dataset's `prompt_file` and `system_prompt_file` to its rows."""

import re
import string

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.formats.columns import ParsedRow
from nemo_rl.data.readers.text import read_text
from nemo_rl.errors import UserError


class PromptFiles:
    """A dataset's prompt template and default system message, read from their files."""

    def __init__(self, config: DatasetConfig, key: str) -> None:
        self._around = _around_slot(config.prompt_file, f"{key}.prompt_file") if config.prompt_file else None
        system = config.system_prompt_file
        self._system = read_text(system, f"{key}.system_prompt_file") if system else None

    def apply(self, sample: ParsedRow) -> None:
        """Wrap the first user message in the template, and add the system message if the row has none."""
        if sample.text:
            return
        asks = any(turn["role"] == "user" for turn in sample.context)
        for turns in [sample.context] if asks else sample.replies:
            first = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)
            if self._around and first is not None:
                turns[first] = turns[first] | {"content": turns[first]["content"].join(self._around)}
        if self._system and not sample.has_system:
            sample.context.insert(0, {"role": "system", "content": self._system})


def _around_slot(name: str, key: str) -> tuple[str, str]:
    """Read a prompt file, and return the text before and after the `{}` that stands for the prompt."""
    template = read_text(name, key)
    slots = [match for match in re.finditer(r"(\\[a-zA-Z]+)?(?<!\{)\{0?\}", template) if not match[1]]
    if len(slots) != 1:  # The braces of `\boxed{}` are not a slot.
        raise UserError(f"{key}={name} must hold one {{}} where the prompt goes, but it holds {len(slots)}")
    before, after = template[: slots[0].start()], template[slots[0].end() :]
    try:
        # NeMo-RL's files are written for str.format, with other braces doubled. In any other file, braces are text.
        if all(field is None for part in (before, after) for _, field, _, _ in string.Formatter().parse(part)):
            return before.format(), after.format()
    except ValueError:
        pass
    return before, after
