"""Loads a recipe: reads its files, applies the overrides, resolves interpolations and validates the result."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from nemo_rl.config import fields, files, interpolation
from nemo_rl.config.objects import Objects
from nemo_rl.config.overrides import apply
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import RECIPES, CrossTokenizerRecipe, Recipe
from nemo_rl.config.secrets import Secrets, remember_arguments
from nemo_rl.config.validation import RecipeValidator
from nemo_rl.errors import UserError

type AnyRecipe = Recipe | EvalRecipe
type Config = str | Path | Mapping[str, Any]
"""A YAML file, a bundled recipe's name, or a dict with the same keys."""

SCHEMAS: dict[str, type[AnyRecipe]] = {**RECIPES, "eval": EvalRecipe}
"""The recipe class of each command. Its section has the same name, except that both distillations share one."""


class ConfigError(UserError):
    """Lists all the problems that were found in a recipe."""

    def __init__(self, problems: list[str], partial: AnyRecipe | None = None) -> None:
        super().__init__(problems, partial)
        self.problems = problems
        self.partial = partial
        """The recipe with its bad keys at their defaults, for further checks, or None if none can be built."""

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"The recipe has {len(self.problems)} problems:", *self.problems])


@dataclass(frozen=True)
class Loaded[R: AnyRecipe]:
    """A validated recipe, with the resolved YAML that it was built from."""

    recipe: R
    hints: list[str]
    """Keys that are accepted and have no effect here, since they only tune NeMo-RL's speed or memory."""
    resolved: dict[str, Any]
    """The files and overrides merged, with nothing left to inherit or resolve."""
    secrets: Secrets
    """Whatever stores a value of the recipe must pass it through `secrets.hidden`."""

    def to_yaml(self) -> str:
        """Return the text of `config.yaml`, which has no secret, and otherwise loads to the same recipe."""
        tree = interpolation.escape(self.secrets.hidden(self.resolved), keep=self.secrets.references)
        return OmegaConf.to_yaml(tree)  # with PyYAML's dump, text such as "1e3" would come back as a number


def load_recipe[R: AnyRecipe](
    config: Config,
    overrides: Sequence[str],
    recipe_class: type[R],
    edit: Callable[[dict[str, Any]], None] | None = None,
) -> Loaded[R]:
    """Load a recipe as `recipe_class`, or raise a `ConfigError` that lists all its problems.

    `edit` changes the values in place, after the overrides and before the interpolations. It may add objects.
    """
    defaults = fields.defaults_of(recipe_class)
    typed, objects, problems = _read(config, overrides, defaults)
    if edit:
        edit(typed)
        typed = objects.plain(typed)
    tree = objects.bind(interpolation.resolve(typed, defaults, problems))
    return validated(tree, recipe_class, Secrets(tree, typed), problems)


def validated[R: AnyRecipe](
    tree: dict[str, Any], recipe_class: type[R], secrets: Secrets, problems: dict[str, str]
) -> Loaded[R]:
    """Build a recipe from its resolved values, or raise a `ConfigError` with `problems` and those that it has."""
    others = [name for name in SCHEMAS if name in tree and name not in recipe_class.model_fields]
    for name in others:
        if tree.pop(name) is not None:
            problems[name] = f"`{name}` is another algorithm's section; run its own command, or override with ~{name}"
    if "teacher" in tree and "teachers" in recipe_class.model_fields and tree.pop("teacher") is not None:
        problems["teacher"] = "`teacher` is on-policy distillation's; list it in `teachers`, and override with ~teacher"
    unread = [key for key in getattr(recipe_class, "inherited", ()) if _removed(tree, key)]
    validation = RecipeValidator(tree, recipe_class, problems)
    if problems:
        raise ConfigError(list(problems.values()), cast(R | None, validation.recipe))
    return Loaded(cast(R, validation.recipe), unread + validation.hints, tree, secrets)


def algorithm_of(config: Config, overrides: Sequence[str] = ()) -> str:
    """Return `command_of` for a training recipe, and refuse an eval recipe."""
    if (command := command_of(config, overrides)) not in RECIPES:
        raise ConfigError([f"{label(config)} is for `{command}`, which trains nothing; name a training recipe"])
    return command


def command_of(config: Config, overrides: Sequence[str] = ()) -> str:
    """Return the command that a recipe is for, judging by its algorithm's section or else by its other sections."""
    tree, _, _ = _read(config, overrides, {})  # `load_recipe` reports bad overrides, together with the rest
    found = [name for name in SCHEMAS if name in tree]
    found = [name for name in found if tree[name] is not None] or found
    if len(found) > 1:
        raise ConfigError([f"{label(config)} has sections for {' and '.join(found)}; keep one, as with ~{found[-1]}"])
    if tree.get("teachers") is not None and found in ([], ["distillation"]):
        return CrossTokenizerRecipe.algorithm
    if not found and tree.get("teacher") is not None:
        return "distillation"
    if found:
        return found[0]
    return "eval" if "generation" in tree and "policy" not in tree else "grpo"


def label(config: Config) -> str:
    """Name a config in a message, without showing a dict's values."""
    return "the config" if isinstance(config, Mapping) else f"the recipe {config}"


def _removed(tree: dict[str, Any], key: str) -> bool:
    section, _, name = key.rpartition(".")
    node = tree.get(section) if section else tree
    return isinstance(node, dict) and node.pop(name, None) is not None


def _read(
    config: Config, overrides: Sequence[str], defaults: dict[str, Any]
) -> tuple[dict[str, Any], Objects, dict[str, str]]:
    if not isinstance(config, str | os.PathLike | Mapping):
        raise ConfigError([f"the config is a {type(config).__name__}; pass a dict, a file or a bundled recipe's name"])
    if wrong := [type(override).__name__ for override in overrides if not isinstance(override, str)]:
        raise ConfigError([f"an override is a {wrong[0]}; pass each as a `key=value` string, and objects by keyword"])
    remember_arguments(overrides)
    objects = Objects()
    try:
        tree = files.read(objects.plain(config) if isinstance(config, Mapping) else Path(config))
    except UserError as error:
        raise ConfigError([str(error)]) from None
    problems = {}
    for override in overrides:
        try:
            apply(tree, override, defaults)
        except UserError as error:
            problems[override] = str(error)
    Secrets(tree)  # a problem may quote a value as it was typed
    return tree, objects, problems
