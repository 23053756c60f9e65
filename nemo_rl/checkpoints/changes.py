"""Compares a resumed run's recipe and base model with those that its checkpoint was saved with."""

import json
import logging
import os
import re
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

from nemo_rl.checkpoints.format import EARLIER_VALUES, TrainingInfo
from nemo_rl.config.loading import ConfigError, Loaded
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.recipe import Recipe
from nemo_rl.config.tree import lookup
from nemo_rl.redaction import HIDDEN, STAND_IN

logger = logging.getLogger(__name__)

# These decide which tensors there are, and what they mean. So does the model, which is known by its weights.
_LORA = "policy.dtensor_cfg.lora_cfg"
_OPTIMIZERS = ("policy.optimizer.name", "policy.megatron_cfg.optimizer.optimizer")
_MTP = ("policy.megatron_cfg.mtp_num_layers", "policy.megatron_cfg.mtp_use_repeated_layer")
_FIXED = ("policy.hf_config_overrides", "policy.tokenizer.name", *_MTP, _LORA)
_FREE_FORM = {"kwargs", "hf_config_overrides", "chat_template_kwargs", "response_template", "cfg"}
_FREE_FORM |= {"rank_pattern", "alpha_pattern", "teacher_model_by_agent_name"}
# These say where and for how long a run goes, so a change of them does not ask for another model.
_INCIDENTAL = re.compile(
    r"^(logger|checkpointing|cluster)\.|^\w+\.(max_num_(steps|epochs)|model_name)$|_(parallel|replicate)_size$"
)


def settings(loaded: Loaded[Any]) -> dict[str, Any]:
    """Return a recipe's values in the normalised form in which a checkpoint stores and compares them."""
    recipe = loaded.recipe
    values = recipe.model_dump(mode="json")
    if recipe.policy.tokenizer.name == recipe.policy.model_name:
        values["policy"]["tokenizer"]["name"] = None
    # The adapters stand in one place whichever back end trains them, so that either can export or resume them.
    adapters = recipe.policy.parallelism.lora_cfg
    values["policy"]["dtensor_cfg"]["lora_cfg"] = adapters.model_dump() if adapters.enabled else {"enabled": False}
    del values["policy"]["megatron_cfg"]["peft"]
    if not recipe.policy.megatron_cfg.mtp_layers:  # the MTP keys then have no effect
        values["policy"]["megatron_cfg"] |= {key: own for key, own in MegatronConfig() if key.startswith("mtp_")}
    return loaded.secrets.hidden(values)


def keep_earlier_values(recipe: Recipe, saved: TrainingInfo) -> None:
    """Give each key of `EARLIER_VALUES` that a resumed run's recipe leaves at its default the checkpoint's value."""
    for key in filter(partial(_is_read, recipe), EARLIER_VALUES):
        *path, name = key.split(".")
        section: Any = reduce(lambda node, child: getattr(node, child, None), path, recipe)
        default = section and type(section).model_fields[name].default
        if section and getattr(section, name) == default != (value := lookup(saved.recipe, key, default)):
            logger.info("%s=%s, as in the checkpoint", key, value)
            setattr(section, name, value)


def _is_read(recipe: Recipe, key: str) -> bool:
    """Whether the recipe's back end has a use for the key. Only Automodel chooses how to store a base."""
    return recipe.policy.on_automodel or not key.endswith(".base_precision")


def report_changes(folder: Path, saved: TrainingInfo, loaded: Loaded[Any], digest: str, finished: bool) -> None:
    """Warn about each key that has changed since the checkpoint, and refuse changes that prevent a resume.

    If the run is `finished`, no step is left on which a change could take effect, so most are refused.
    """
    recipe, advice = loaded.recipe, "or choose another checkpointing.checkpoint_dir"
    if saved.algorithm != recipe.algorithm:
        raise ConfigError([f"{folder} is from a `{saved.algorithm}` run; resume it with that command, {advice}"])
    if saved.model_digest != digest:
        raise ConfigError(
            [
                f"policy.model_name={recipe.policy.model_name} has other weights than {folder} started from "
                f"(those in {saved.recipe['policy']['model_name']} at the time); name that model, {advice}"
            ]
        )
    found = differences(loaded.secrets.hidden(saved.recipe), settings(loaded))
    changes = [change for change in found if _is_read(recipe, change[0])]
    has_optimizer = (folder / "policy" / "optimizer").is_dir()
    if refused := [
        f"{key.replace(_LORA, recipe.policy.key('lora_cfg'))}={new}, but {folder} was trained with {old}; "
        f"change it back, {advice}"
        for key, old, new in changes
        if key.startswith(_FIXED + _OPTIMIZERS * has_optimizer) and not key.startswith(f"{_LORA}.dropout")
    ]:
        raise ConfigError(refused)
    if finished and (
        unused := [f"{key}={new} (it was {old})" for key, old, new in changes if not _INCIDENTAL.search(key)]
    ):
        raise ConfigError(
            [
                f"the run in {folder.parent} has finished, at step {saved.step}, so nothing would be trained with "
                f"{', '.join(unused)}; raise {recipe.section}.max_num_steps and max_num_epochs to go on, {advice}"
            ]
        )
    for key, old, new in changes:
        logger.warning("Changed since the checkpoint: %s, from %s to %s", key, old, new)
    if not (has_optimizer or finished):
        logger.warning(
            "%s has no optimizer state, as it was saved with checkpointing.save_optimizer=false. The optimizer starts "
            "afresh, so this run will differ from one that had not stopped. The learning-rate schedule goes on.",
            folder,
        )


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield (dotted key, old value, new value) for each difference, with the values as JSON.

    All secrets count as equal, so that a key may be renewed between two starts.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        # A key of the schema that only one side has came or went with a release, not with the user.
        users = key == "env" or _FREE_FORM.intersection(key.split("."))
        for name in old | new if users else [name for name in new if name in old]:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and dict in map(type, new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{key}.{index}")
    elif old != new:
        before, after = json.dumps(old), json.dumps(new)
        if STAND_IN.sub(HIDDEN, before) != STAND_IN.sub(HIDDEN, after) and _expanded(before) != _expanded(after):
            # An earlier version stored what a variable held, and nothing else may show that it was a secret.
            unmarked = old and STAND_IN.search(after) and not STAND_IN.search(before)
            yield key, HIDDEN if unmarked else before, after


def _expanded(text: str) -> str:
    """Put the variables' values into JSON text. A path counts as a secret only until it exists, so it has two forms."""
    return re.sub(r"\$\{oc\.env:(\w+)\}", lambda match: json.dumps(os.getenv(match[1], match[0]))[1:-1], text)
