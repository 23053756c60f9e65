"""Bundled configs of the recipes' models, for memory estimates and rehearsals when the Hub cannot be reached."""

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
    """Return the bundled configs by Hub name."""
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def stand_in(policy: PolicyConfig) -> PreTrainedConfig | None:
    """Return a config with the same shapes as `load_config` would give, or None if the model is not bundled."""
    if policy.model_name not in bundled() or Path(policy.model_name).is_dir():
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(bundled()[policy.model_name]))
        return load_config(policy.model_copy(update={"model_name": folder}))
