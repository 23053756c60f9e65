"""Puts the objects that a user passes to the API into a recipe, in the place of the keys that would name them."""

import gc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nemo_rl.config.loading import AnyRecipe, Config, Loaded, load_recipe, validated
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import LoopRecipe
from nemo_rl.config.tree import map_text
from nemo_rl.errors import UserError
from nemo_rl.plugins import name_of

type Tree = dict[str, Any]

_UNWRITTEN = "passed-model"
"""Stands for the folder of a model or tokenizer, until the recipe has said where that goes."""
_SOURCE = ("dataset_name", "data_path", "split", "subset", "task_config", "encoding", "file_format")
"""The keys of a dataset that say where its rows come from."""
_PLAYERS = {"agent", "agent_command", "tools", "mcp_servers"}
_OTHER_REWARDS = {"class_path", "model_name", "judge"}


@dataclass
class PassedObjects:
    """The objects of one call. docs/library.md says what each may be."""

    model: Any = None
    tokenizer: Any = None
    train_dataset: Any = None
    eval_dataset: Any = None
    reward: Any = None
    reward_weights: Sequence[float] | None = None

    @contextmanager
    def in_recipe[R: AnyRecipe](
        self, config: Config, overrides: Sequence[str], recipe_class: type[R]
    ) -> Iterator[Loaded[R]]:
        """Yield the recipe with the objects in it. The files of a model or tokenizer last for the block."""
        loaded = load_recipe(config, overrides, recipe_class, partial(self._edit, recipe_class))
        models = {_stand_in(at): own for at, own in enumerate(self._models) if not _is_name(own)}
        tokenizer = None if _is_name(self.tokenizer) else self.tokenizer
        if tokenizer is not None:
            models.setdefault(_UNWRITTEN, None)  # it is written with the first model, or else alone
        if not models:
            yield loaded
            return
        from nemo_rl.cluster.placement import ray_address
        from nemo_rl.library.snapshot import PassedModel

        gc.collect()  # an earlier run of this process may still hold its device memory
        recipe: AnyRecipe = loaded.recipe
        policy = recipe.as_policy() if isinstance(recipe, EvalRecipe) else recipe.policy

        def written(name: str) -> AbstractContextManager[Path]:
            own, alone = tokenizer if name == _UNWRITTEN else None, policy.tokenizer.name in (None, name)
            snapshot = PassedModel(models[name], own, needs_tokenizer=alone, trusted=policy.trust_remote_code)
            if isinstance(recipe, EvalRecipe):
                return snapshot.temporary(Path.cwd() if ray_address() else None)  # other nodes must see it
            saving, is_base = recipe.checkpointing.enabled, recipe.checkpointing.export_adapter_only
            root = Path(recipe.checkpointing.checkpoint_dir if saving else recipe.logger.log_dir)
            root = root.expanduser().absolute()
            return snapshot.lasting(root, always=is_base) if saving or is_base else snapshot.temporary(root)

        with ExitStack() as stack:
            folders = {name: str(stack.enter_context(written(name))) for name in models}
            tree = map_text(lambda text: folders.get(text, text), loaded.resolved)
            yield validated(tree, recipe_class, loaded.secrets, {})

    @property
    def _models(self) -> Sequence[Any]:
        """`model` as a list. An evaluation may compare several."""
        return self.model if isinstance(self.model, list | tuple) else [self.model] * (self.model is not None)

    def _edit(self, recipe_class: type[AnyRecipe], tree: Tree) -> None:
        evaluating, own_loop = recipe_class is EvalRecipe, recipe_class is LoopRecipe
        own = "generation" if evaluating else "policy"
        if self.model is not None:
            names = [model if _is_name(model) else _stand_in(at) for at, model in enumerate(self._models)]
            _section(tree, own)["model_name"] = names if isinstance(self.model, list | tuple) else names[0]
        if self.tokenizer is not None:
            section = _section(tree if evaluating else _section(tree, own), "tokenizer")
            section["name"] = self.tokenizer if _is_name(self.tokenizer) else _UNWRITTEN
        if any(map(_has_own_code, (*self._models, self.tokenizer))):  # the user has already run that code
            all_known = self._models and all(_has_own_code(model) or _has_no_code(model) for model in self._models)
            if not (all_known or "trust_remote_code" in _section(tree, own)):
                raise UserError(
                    f"{'tokenizer' if _has_own_code(self.tokenizer) else 'a model'} has code of its own, and the key "
                    "that allows it would also run any code of each model's repository; "
                    f"if you trust them all, set {own}.trust_remote_code=true"
                )
            _section(tree, own).setdefault("trust_remote_code", True)
        rows = self._put_one_dataset(tree) if evaluating else self._put_datasets(tree)
        if self._shows_images(rows):
            _section(tree, own).setdefault("is_vlm", True)

        if self.reward is None and self.reward_weights is not None:
            raise UserError("reward_weights weighs the items of `reward`, and there is none; pass reward=[…]")
        if self.reward is not None and "env" not in recipe_class.model_fields:
            raise UserError(f"`{recipe_class.algorithm}` scores nothing, so it takes no reward; leave reward= out")
        if self.reward is not None:
            _put_reward(tree, self.reward, self.reward_weights)
        elif own_loop and rows and not tree.get("env") and not _env_names(tree):
            _put_reward(tree, no_reward, None)
            tree["env"]["reward"]["reward_input"] = "auto"
        if own_loop:  # it needs no reference model unless it asks for one
            _section(tree, "loss_fn").setdefault("reference_policy_kl_penalty", 0)

    def _put_datasets(self, tree: Tree) -> Any:
        """Set `data.train` and `data.validation`, and return the training rows if they were passed."""
        if (sets := self.eval_dataset) is not None:
            data = _section(tree, "data")
            if isinstance(sets, Mapping) and not any(map(_is_column, sets.values())):
                data["validation"] = [
                    _dataset(data.get("validation"), f"eval_dataset.{name}", own) | {"name": str(name)}
                    for name, own in sets.items()
                ]
            else:
                data["validation"] = _dataset(data.get("validation"), "eval_dataset", sets)
        if self.train_dataset is None:
            return None
        data = _section(tree, "data")
        data["train"] = _dataset(data.get("train"), "train_dataset", self.train_dataset)
        return data["train"]["dataset_name"]

    def _put_one_dataset(self, tree: Tree) -> Any:
        """Set an evaluation's `data`. Only of a `train_dataset` does it take the rows that training holds out."""
        if self.eval_dataset is not None:
            tree["data"] = _dataset(tree.get("data"), "eval_dataset", self.eval_dataset) | {"split_validation_size": 0}
        elif self.train_dataset is not None:
            tree["data"] = _dataset(tree.get("data"), "train_dataset", self.train_dataset)
        else:
            return None
        return tree["data"]["dataset_name"]

    def _shows_images(self, rows: Any) -> bool:
        """Whether a processor was passed, or else a model with a vision tower and rows with images."""
        if hasattr(self.tokenizer, "image_processor"):
            return True
        sees = any(getattr(getattr(model, "config", None), "vision_config", None) for model in self._models)
        return bool(rows and sees) and not {"image", "images"}.isdisjoint(rows.columns)


def no_reward() -> list[float]:
    """Stands in for the reward of a loop that was given none, and so scores its samples in its own way."""
    raise UserError("the loop has no reward; pass reward= to `nemo_rl.start`, such as a function or 'math'")


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _stand_in(index: int) -> str:
    return f"{_UNWRITTEN}-{index}" if index else _UNWRITTEN


def _has_own_code(part: Any) -> bool:
    return type(part).__module__.startswith("transformers_modules.")


def _has_no_code(model: Any) -> bool:
    return hasattr(model, "config") and not getattr(model.config, "auto_map", None)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not all(isinstance(item, Mapping) for item in value[:1])


def _section(tree: Tree, name: str) -> Tree:
    if tree.get(name) is None:
        tree[name] = {}
    if not isinstance(tree[name], dict):
        raise UserError(f"`{name}` must be a mapping of keys, so that the objects that were passed can go into it")
    return tree[name]


def _dataset(keys: Any, name: str, dataset: Any) -> Tree:
    """Return a dataset's keys with `dataset` as its rows. Those that say how to read the rows stay."""
    from nemo_rl.data.readers.in_memory import PassedRows

    kept = {key: value for key, value in keys.items() if key not in _SOURCE} if isinstance(keys, dict) else {}
    if _is_name(dataset):
        return kept | {"dataset_name": None, "data_path": dataset}
    return kept | {"dataset_name": PassedRows(name, dataset), "data_path": None}


def _entries(tree: Tree) -> list[Tree]:
    """List the mappings under `data` that may have an `env_name`."""
    data = _section(tree, "data")
    found = [data, *(data.get(role) for role in ("default", "train", "validation"))]
    return [own for entry in found for own in (entry if isinstance(entry, list) else [entry]) if isinstance(own, dict)]


def _env_names(tree: Tree) -> set[str]:
    return {str(entry["env_name"]) for entry in _entries(tree) if entry.get("env_name")}


def _put_reward(tree: Tree, reward: Any, weights: Sequence[float] | None) -> None:
    """Make `reward` score every dataset."""
    section = _section(_section(tree, "env"), name := _environment_for_reward(tree))
    for entry in _entries(tree):
        entry.pop("env_name", None)
    (tree["data"] if "generation" in tree else _section(tree["data"], "default"))["env_name"] = name
    section.pop("reward_function", None)
    if section.pop("reward_functions", None):
        for key in ("skip_none", "reduction"):
            section.pop(key, None)
    rewards = list(reward) if isinstance(reward, list | tuple) else [reward]
    if callable(reward) and weights is None:
        section["reward_function"] = _part(reward)["reward_function"]
        return

    weights = [1.0] * len(rewards) if weights is None else list(weights)
    if not rewards or len(weights) != len(rewards):
        raise UserError(f"reward has {len(rewards)} item(s) and {len(weights)} weight(s); give one or more of each")
    form = {"reward_input": section.pop("reward_input")} if "reward_input" in section else {}
    parts: dict[str, Tree] = {}
    for part, weight in zip(map(_part, rewards), weights, strict=True):
        first = re.sub(r"[^\w.-]+", "_", part["name"]).strip("_") or "reward"
        label = next(own for own in (first, *(f"{first}_{n + 2}" for n in range(len(parts)))) if own not in parts)
        parts[label] = (form if "reward_function" in part else {}) | part | {"name": label, "weight": weight}
    section |= {"skip_none": True, "reduction": "sum"} | section | {"reward_functions": list(parts.values())}


def _environment_for_reward(tree: Tree) -> str:
    """Return the recipe's one environment if it has keys that go with a reward function, and otherwise `reward`."""
    from nemo_rl.environments.registry import BUILT_IN

    sections = {name: keys for name, keys in tree["env"].items() if isinstance(keys, dict)}
    playing = {name for name, keys in sections.items() if any(map(keys.get, _PLAYERS))}
    names = _env_names(tree) or playing
    if len(names) > 1 and names & playing:
        raise UserError(
            f"reward= would score the environments {', '.join(sorted(names))} as one, and so lose an agent or tools; "
            "put a function into each one's reward_function instead"
        )
    if len(names) != 1 or (name := min(names)) not in sections:
        return "reward"
    return name if name in playing or not (name in BUILT_IN or _OTHER_REWARDS & sections[name].keys()) else "reward"


def _part(reward: Any) -> Tree:
    """Return the keys of one of `reward_functions`. A string is a built-in reward, `file.py:name` or a reward model."""
    from nemo_rl.environments.registry import BUILT_IN

    if _is_name(reward):
        if (text := os.fspath(reward)) in BUILT_IN:
            return {"name": text}
        if ":" in text:
            return {"name": text.rpartition(":")[2], "reward_function": text, "reward_input": "auto"}
        return {"name": Path(text).name, "model_name": text}
    if hasattr(reward, "save_pretrained"):
        raise UserError("reward holds a model; pass its Hub name or folder, or a function that calls it")
    if not callable(reward):
        raise UserError(f"reward holds a {type(reward).__name__}; pass a function, a name or a list of them")
    return {"name": name_of(reward), "reward_function": reward}
