"""The configs of the bundled recipes' models, for estimates and rehearsals when the Hub is away."""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from transformers import PreTrainedConfig

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.loading import load_config


@cache
def bundled() -> dict[str, dict[str, Any]]:
    """By Hub name."""
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def stand_in(policy: PolicyConfig) -> PreTrainedConfig | None:
    """What `load_config` would give, as far as shapes go. None for a model that is not bundled."""
    if policy.model_name not in bundled() or Path(policy.model_name).is_dir():
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(bundled()[policy.model_name]))
        return load_config(policy.model_copy(update={"model_name": folder}))
