"""Expands a sweep's overrides and seeds into its runs, and validates the recipe of each."""

import hashlib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.config import files
from nemo_rl.config.loading import Config, ConfigError, Loaded, algorithm_of, load_recipe
from nemo_rl.config.multirun import MAX_RUNS, alternatives
from nemo_rl.config.objects import Objects
from nemo_rl.config.schema.recipe import RECIPES, Recipe
from nemo_rl.config.secrets import remember_arguments
from nemo_rl.config.tree import lookup
from nemo_rl.errors import UserError, printable
from nemo_rl.plugins import OBJECT_PREFIX
from nemo_rl.redaction import HIDDEN, STAND_IN

_PLACES = ("logger.log_dir", "checkpointing.checkpoint_dir")
_INCIDENTAL = ("logger.", "checkpointing.", "cluster.")
"""These keys say where a run goes and what it keeps, so a change of them makes no other run, unless they are swept."""
_NAME_LENGTH = 100


@dataclass(frozen=True)
class SweepRun:
    """One point of the grid with one seed.

    Attributes:
        config: the recipe as it was when the sweep began, so that an edit of its file reaches none of the runs.
        point: the value of each swept key as it was typed, without secrets.
        name: the path of the run's folder in the sweep's.
        settings: the resolved recipe by dotted keys, without secrets.
    """

    config: dict[str, Any]
    overrides: tuple[str, ...]
    recipe: Recipe
    point: dict[str, str]
    name: str
    settings: dict[str, Any]

    def relevant(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """Return those of a run's settings that tell runs of this grid apart, each as JSON in one spelling."""
        swept = tuple(f"{key}." for key in self.point)
        return {
            key: STAND_IN.sub(HIDDEN, json.dumps(int(value) if isinstance(value, float) and value % 1 == 0 else value))
            for key, value in sorted(settings.items())
            if not key.startswith(_INCIDENTAL) or f"{key}.".startswith(swept)
        }

    def identity(self, settings: Mapping[str, Any]) -> str:
        return json.dumps(self.relevant(settings))


def expand(config: Config, overrides: Sequence[str], seeds: Iterable[int] | None) -> list[SweepRun]:
    """Return the runs, with every point for one seed before any for the next, or raise if a recipe is not valid."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable | None):
        raise UserError(f"seeds is a {type(seeds).__name__}; pass a list, such as [1, 2, 3]")
    seeds = None if seeds is None else list(itertools.islice(seeds, MAX_RUNS + 1))
    remember_arguments([override for override in overrides if isinstance(override, str)])
    axes = [alternatives(override) if isinstance(override, str) else [override] for override in overrides]
    if math.prod(sizes := [size for size in (*map(len, axes), len(seeds or ())) if size > 1]) > MAX_RUNS:
        shown = " × ".join(map(str, sizes))
        raise UserError(f"the grid has {shown} runs, and a sweep takes at most {MAX_RUNS:,}; sweep fewer values")
    schema = RECIPES[algorithm_of(config, [axis[0] for axis in axes])]
    section, tree = schema.model_construct().section, _frozen(config)
    if lookup(tree, f"{section}.val_at_end") is None and not any("val_at_end" in override for override in overrides):
        axes.append([f"{section}.val_at_end=true"])  # so that the final models are what is ranked

    seed_key = f"{section}.seed"
    seeded = [axis for axis in axes if _key(axis[0]) == seed_key]
    axes = [axis for axis in axes if axis not in seeded]
    if len(seeded) + (seeds is not None) > 1:
        raise UserError(f"the seeds are given twice; keep one of --seeds and {seed_key}=")
    if seeds is not None and not seeds:
        raise UserError("the list of seeds is empty; name one or more, or leave it out")
    seeded = seeded if seeds is None else [[f"{seed_key}={seed}" for seed in seeds]]
    if places := [key for axis in axes if len(axis) > 1 and (key := _key(axis[0])) in _PLACES]:
        raise UserError(f"{places[0]} cannot be swept, as each run gets its own folders; name the sweep's with --out")

    runs: dict[str, SweepRun] = {}
    named: dict[str, SweepRun] = {}
    for seed, chosen in itertools.product(itertools.product(*seeded), itertools.product(*axes)):
        swept = [override for override, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        try:
            with _without_warnings(bool(runs)):
                run = _run(tree, (*chosen, *seed), swept, schema)
        except ConfigError as error:
            where = f"with {' '.join([*swept, *seed])}: " * bool(swept or seed)
            raise UserError(printable(f"{where}{error}")) from None
        if twin := runs.get(identity := run.identity(run.settings)) or named.get(run.name):
            raise UserError(
                f"the runs {twin.name} and {run.name} have the same recipe, secrets apart; "
                "give each value and each seed once, and do not set a swept key again"
            )
        runs[identity] = named[run.name] = run
    return list(runs.values())


def _frozen(config: Config) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        return files.read(Path(config))
    tree = files.read(Objects().plain(config))
    for key, value in files.leaves(tree, lists=True).items():
        if any(str(item).startswith(OBJECT_PREFIX) for item in (value if isinstance(value, list) else [value])):
            raise UserError(f"{key} is an object, and a sweep's runs are other processes; name it as file.py:name")
    return tree


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


@contextmanager
def _without_warnings(quiet: bool) -> Iterator[None]:
    """Each run's recipe would repeat the warnings of the first."""
    logger = logging.getLogger("nemo_rl.config")
    level = logger.level
    logger.setLevel(logging.ERROR if quiet else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def _run(tree: dict[str, Any], overrides: tuple[str, ...], swept: list[str], schema: type[Recipe]) -> SweepRun:
    loaded: Loaded[Recipe] = load_recipe(tree, overrides, schema)
    typed = {_key(override): override.partition("=")[2] for override in swept}
    point = {key: printable(loaded.secrets.hidden(text, tuple(key.split(".")))) for key, text in typed.items()}
    name = f"{_folder_name(point)}/seed-{loaded.recipe.loop.seed}"
    settings = json.loads(json.dumps(files.leaves(loaded.secrets.hidden(loaded.resolved), lists=True), default=str))
    return SweepRun(tree, overrides, loaded.recipe, point, name, settings)


def _folder_name(point: Mapping[str, str]) -> str:
    """Name a point as in `beta-0.1_lr-1e-5`. Where that loses something of a value, a hash keeps the points apart."""
    parts, exact = [], True
    for key, text in sorted(point.items()):
        names = key.split(".")
        endings = (".".join(names[-count:]) for count in range(1, len(names)))
        short = next((own for own in endings if sum(f".{other}".endswith(f".{own}") for other in point) == 1), key)
        plain = re.sub(r"[^A-Za-z0-9._+-]+", "_", os.path.basename(text.rstrip("/"))).strip("_")
        exact &= plain == text == text.lower() and len(text) <= 40  # a file system may ignore case
        parts.append(f"{re.sub(r'[^A-Za-z0-9._-]+', '_', short)}-{plain[:40]}")
    name = "_".join(parts) or "base"
    if exact and len(name) <= _NAME_LENGTH:
        return name
    return f"{name[:_NAME_LENGTH]}_{hashlib.sha256(json.dumps(point, sort_keys=True).encode()).hexdigest()[:8]}"
