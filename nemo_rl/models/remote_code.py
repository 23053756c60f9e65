"""Reads a model's config, and with `trust_remote_code` the classes that its repository brings in `auto_map`.

Trust is a property of the config's class. A trusted config gets a subclass of its own, for which the repository's model
classes are registered with transformers. All other code then builds it with `trust_remote_code=False`, like any model,
and nothing that a `config.json` says can make that code run.
"""

import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_relative_import_files

from nemo_rl.models.download import code_files, download

_MAPPINGS: dict[str, Any] = {
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForSequenceClassification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
}


def read_config(folder: Path, *, trusted: bool, name: str | None = None) -> PreTrainedConfig:
    """Read the config in `folder`. `name` is the model's Hub name, from which a node without that folder gets it."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    if not (trusted and (named := getattr(config, "auto_map", None))):
        return config
    models = tuple((auto, get_class_from_dynamic_module(named[auto], folder)) for auto in _MAPPINGS if auto in named)
    config.__class__ = _trusted_class(type(config), models, folder.absolute(), name)
    return config


def has_own_code(config: PreTrainedConfig) -> bool:
    """Whether the model is built from its repository's code."""
    return hasattr(type(config), "load_again")


@cache
def _trusted_class(base: Any, models: tuple[tuple[str, type], ...], folder: Path, name: str | None) -> Any:
    def save_pretrained(config: Any, target: str | Path, *args: Any, **kwargs: Any) -> None:
        """Save the code with the config, so that checkpoints and exports are complete."""
        base.save_pretrained(config, target, *args, **kwargs)
        for module in (folder / file for file in code_files(config.auto_map) if (folder / file).is_file()):
            for file in (module, *map(Path, get_relative_import_files(module))):
                (copy := Path(target, file.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)

    members = {
        "__init__": base.__init__,  # or transformers would generate another
        "__module__": __name__,
        "_auto_class": None,
        "save_pretrained": save_pretrained,
        "load_again": staticmethod(partial(_load_again, folder, name)),  # how the class is sent to a worker
    }
    kind = type(base.__name__, (base,), members)
    for auto, model in models:
        _MAPPINGS[auto].register(kind, model, exist_ok=True)
    return kind


def _load_again(folder: Path, name: str | None) -> type:
    here = folder if folder.is_dir() or not name else download(name, "model_name", weights=False)
    return type(read_config(here, trusted=True, name=name))
