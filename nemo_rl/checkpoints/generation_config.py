"""Makes an exported model stop where it was trained to, though its base may not list the template's end of turn."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from nemo_rl.data.chat.delimiters import end_token_ids, token_list

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def add_end_tokens(
    folder: Path, model: Path, tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, Any] | None
) -> None:
    """Add the tokens that end a turn to `eos_token_id` in the generation config of `folder`, if it lacks any.

    Without that file, transformers takes the token ids from the config in `model`, so a new file starts from those.
    """
    file = folder / "generation_config.json"
    if file.exists():
        settings = json.loads(file.read_bytes())
    else:
        config = json.loads((model / "config.json").read_bytes())
        pairs = [*(config.get("text_config") or {}).items(), *config.items()]
        settings = {name: ids for name, ids in pairs if name in _TOKEN_IDS and ids is not None}
    listed = token_list(settings.get("eos_token_id"))
    if missing := [token for token in end_token_ids(tokenizer, template_kwargs) if token not in listed]:
        file.write_text(json.dumps(settings | {"eos_token_id": listed + missing}, indent=2))
