"""`--rehearse`: takes a few real steps of a recipe on a tiny model and generated data, with a save and a resume."""

import importlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from nemo_rl.checks.rehearsal.shrink import shrink
from nemo_rl.cluster import placement
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.files import leaves, merge
from nemo_rl.config.loading import ConfigError, load_recipe, validated
from nemo_rl.config.schema.recipe import RECIPES, Recipe, RolloutRecipe
from nemo_rl.config.tree import lookup, show
from nemo_rl.errors import RunError, printable
from nemo_rl.generation import registry as engines
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.models import shapes
from nemo_rl.models.loading import load_config
from nemo_rl.preflight.recipe import colocation, expected_device
from nemo_rl.preflight.rollouts import rollout_problems
from nemo_rl.run.launch import Run
from nemo_rl.run.terminal import console
from nemo_rl.training import layout, optimizer
from nemo_rl.training.trainer import training_extra


def rehearse(command: str, config_path: str | Path, overrides: Sequence[str]) -> Path:
    """Rehearse a recipe in a new `rehearsal_NNN` folder under `logger.log_dir`, and return the run's log folder."""
    recipe = (loaded := load_recipe(config_path, overrides, RECIPES[command])).recipe
    if problems := _problems_at_full_size(recipe):
        raise ConfigError(problems)
    root = Path(recipe.logger.log_dir).expanduser().absolute()
    folder = next(path for n in itertools.count(1) if not (path := root / f"rehearsal_{n:03d}").exists())
    folder.mkdir(parents=True)
    tree = shrink(recipe, folder)
    small = (shrunk := validated(tree, type(recipe), loaded.secrets, {})).recipe
    (folder / "recipe.yaml").write_text(shrunk.to_yaml(), encoding="utf-8")
    console.print(f"Rehearsing in {folder}, with tiny random models, generated data and these changes:", style="bold")
    for line in _changes(recipe, small):
        console.print(f"  {printable(line.replace(str(folder), folder.name))}")

    train = importlib.import_module(f"nemo_rl.algorithms.{small.method}").train
    steps, logs = small.loop.max_num_steps, []
    # The halves share only their processes, which take longer to start than everything else takes to run.
    with start_cluster(small.cluster, colocation(small), training_extra(small.policy)) as cluster:
        for last in (steps // 2, steps):
            half = merge(tree, {small.section: {"max_num_steps": last}})
            with Run(validated(half, type(small), loaded.secrets, {})) as run:
                run.cluster = cluster
                logs.append(run.train(train))
    if logs[0] != logs[1]:
        raise RunError(f"the rehearsal started again, in {logs[1]}, instead of resuming from its checkpoint")
    console.print(f"The rehearsal passed: {steps} steps, with validation, a save and a resume.", style="bold green")
    return logs[0]


def _problems_at_full_size(recipe: Recipe) -> list[str]:
    """List the problems that shrinking would hide, such as a TP size that does not divide the real heads."""
    policy, workers = recipe.policy, placement.plan(recipe.cluster, colocation(recipe))
    config = shapes.stand_in(policy) or load_config(policy)
    problems = layout.problems(policy, workers.training_workers, config) + optimizer.problems(policy)
    if isinstance(recipe, RolloutRecipe):
        problems += rollout_problems(recipe)
        setting = EngineContext(policy, config, expected_device(recipe.cluster), workers.generation)
        problems += engines.problems(setting, recipe.asynchrony)
    return problems


def _changes(recipe: Recipe, small: Recipe) -> Iterator[str]:
    yield f"data: generated rows, in {small.data.datasets('train')['data.train'].data_path}"
    for name, own in small.env.items() if isinstance(small, RolloutRecipe) else ():
        yield f"env.{name}: scored by {own.reward_function or own.class_path or own.model_name}"
    old, new = (own.model_dump(mode="json", exclude={"data", "env"}) for own in (recipe, small))
    for key, value in (dict.fromkeys(leaves(old)) | leaves(new)).items():
        if lookup(old, key) != value:
            yield f"{key}: {show(lookup(old, key))} → {value if isinstance(value, str) else show(value)}"
