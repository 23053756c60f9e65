"""Turns a config that is a dict into the plain values of a YAML file, with a name in the place of each object."""

import itertools
import numbers
import os
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from nemo_rl.config.files import MAX_DEPTH
from nemo_rl.config.tree import Key, dotted, map_text
from nemo_rl.errors import UserError
from nemo_rl.plugins import OBJECT_PREFIX, ObjectName, name_of

_FREE_FORM = ("cfg", "hf_config_overrides", "task_config", "env_vars")
"""These keys, and those that end in `kwargs`, hand their values on as they are, so nothing would load a name there."""


class Objects:
    """The functions, classes and other objects of one config.

    Their names depend only on what they are called and on their order, so the same program gives the same recipe.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, Any] = {}

    def plain(self, node: Any, key: Key = ()) -> Any:
        """Return a copy of `node` that holds only what YAML can. `key` is its place in the config."""
        if len(key) > MAX_DEPTH:
            raise UserError(f"{dotted(key[:3])} is nested more than {MAX_DEPTH} levels deep, or holds itself")
        if OmegaConf.is_config(node):
            node = OmegaConf.to_container(node)
        match node:
            case None | bool() | bytes():
                return node
            case str():
                return str.__str__(node)  # `str` would give the name of an enum's member
            case os.PathLike():
                return os.fspath(node)
            case numbers.Real():  # numpy's too
                return int(node) if isinstance(node, numbers.Integral) else float(node)
            case Mapping():
                return {name: self.plain(value, (*key, name)) for name, value in node.items()}
            case list() | tuple():
                return [self.plain(item, (*key, index)) for index, item in enumerate(node)]
        return self._named(node, key)

    def bind(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Make each name in a resolved recipe carry its object."""
        names = {name: ObjectName.of(target, name) for name, target in self._by_name.items()}
        return map_text(lambda text: names.get(text, text), tree)

    def _named(self, target: Any, key: Key) -> str:
        found = f"{dotted(key)} is a {type(target).__name__}"
        if any(name in _FREE_FORM or str(name).endswith("kwargs") for name in key[2 if key[0] == "env" else 0 : -1]):
            raise UserError(f"{found}, and takes only plain values; bind an object with a closure or a partial")
        if key[-1] in ("model_name", "data_path"):
            raise UserError(f"{found}, and takes a name or a path; pass objects as model= and train_dataset=")
        first = OBJECT_PREFIX + name_of(target)
        names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
        return next(name for name in names if self._by_name.setdefault(name, target) is target)
