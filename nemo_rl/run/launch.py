"""Wires a run together from its recipe, and hands an algorithm the parts that it asks for."""

import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.checkpoints.store import CheckpointStore
from nemo_rl.cluster.interface import Cluster, WorkerError
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.loading import ConfigError, Loaded
from nemo_rl.config.schema.recipe import PPORecipe, Recipe, RewardRecipe, RolloutRecipe
from nemo_rl.environments.interface import TrainerState
from nemo_rl.environments.registry import Environments, NoEnvironments
from nemo_rl.generation.interface import Generator
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import OnStep
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.preflight.recipe import colocation, preflight, total_steps
from nemo_rl.rollouts.episodes import EpisodeRunner
from nemo_rl.rollouts.reward_model import start_environments
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.rollouts.teachers import first_unanswered_row, start_teachers
from nemo_rl.rollouts.workers import RolloutWorkers, wanted_workers, why_on_driver
from nemo_rl.run.logs import RunLog
from nemo_rl.run.loop import Checkpointer, Steps
from nemo_rl.run.stopping import EarlyStop, NothingToSave
from nemo_rl.run.terminal import console
from nemo_rl.training.interface import Trainer
from nemo_rl.training.state.saving import with_saved_adapters
from nemo_rl.training.trainer import build_trainer, training_extra

logger = logging.getLogger(__name__)

PARTS = ("recipe", "data", "critic", "teachers", "rollouts", "reference", "policy", "steps")
"""The attributes of `Run` that an algorithm's `train` may name as parameters, in the order in which they are built."""


class Run[R: Recipe](ExitStack):
    """Builds the parts of a run, and closes them when its `with` block ends.

    Mistakes in the recipe are raised on construction. Workers start, and weights load, when a part is first used.
    """

    def __init__(self, loaded: Loaded[R], stop: EarlyStop | None = None, on_step: OnStep | None = None) -> None:
        super().__init__()
        self._loaded, self.recipe, self._on_step = loaded, loaded.recipe, on_step
        logger.info("Checking the recipe, and loading the tokenizer and the data")
        found = preflight(self.recipe)
        if problems := found.problems + found.unreachable:
            raise ConfigError(problems)
        assert found.tokenizer is not None and found.config and found.data and found.sampler
        self.tokenizer, self.data, self._sampler, self._model = found.tokenizer, found.data, found.sampler, found.config
        self._stop = stop or EarlyStop(self.recipe.checkpointing.time_limit)

    def train(self, algorithm: Callable[..., None]) -> Path:
        """Call `algorithm` with those of `PARTS` that its parameters name, and return the run's folder."""
        parts = {name: getattr(self, name) for name in PARTS if name in inspect.signature(algorithm).parameters}
        with self.saving_on_failure():
            algorithm(**parts)
        return self.log.folder

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """If the block fails, save the last finished step, unless the weights have moved on from there."""
        try:
            yield
        except (Exception, SystemExit):  # rich exits when the reader of the output has gone
            with self._stop.training():
                self.checkpointer.save_after_failure(self.policy, self.log)
            raise

    @cached_property
    def checkpointer(self) -> Checkpointer:
        config = self.recipe.checkpointing
        store = self.enter_context(closing(CheckpointStore(config))) if config.enabled else None
        checkpointer = Checkpointer(self._loaded, self.tokenizer, store)
        if checkpointer.resumed:
            info = checkpointer.resumed[1]
            self._sampler.load_state_dict(info.data)
            at_end = 0 <= self.recipe.loop.max_num_steps <= info.step or self._sampler.lookahead().next_batch() is None
            checkpointer.report_changes(finished=at_end and not info.unlogged)
        return checkpointer

    @cached_property
    def log(self) -> RunLog:
        resumed, store = self.checkpointer.resumed, self.checkpointer.store
        run_id, step = (resumed[1].run_id, resumed[1].step - resumed[1].unlogged) if resumed else (None, 0)
        log = RunLog(self.recipe.logger, self._loaded.to_yaml(), run_id, step, store.root if store else None)
        return self.enter_context(closing(log))

    @cached_property
    def cluster(self) -> Cluster:
        recipe = self.recipe
        logger.info("Starting the workers")
        return self.enter_context(start_cluster(recipe.cluster, colocation(recipe), training_extra(recipe.policy)))

    @cached_property
    def policy(self) -> Trainer:
        """The model that is trained. If the run is resuming, it has the checkpoint's weights and optimizer state."""
        config, folder, workers = self.recipe.policy, self.log.folder, self.cluster.training
        layout = ParallelDims.of(config, workers.size)
        logger.info("Training %s on %s (%s); logs are in %s", config.model_name, workers.device_type, layout, folder)
        if resumed := self.checkpointer.resumed:
            config = with_saved_adapters(config, resumed[0] / "policy")
        trainer = build_trainer(config, workers, scalar_head=self.recipe.scalar_head, **self._trainer_settings)
        if resumed:
            logger.info("Resuming from %s", resumed[0])
            trainer.load(resumed[0] / "policy", self.recipe.policy_steps(resumed[1].step))
        if store := self.checkpointer.store:
            store.check_room(trainer.trained_bytes())
            self.callback(store.close)  # a second time, so that a save in progress ends before its workers do
        return trainer

    @cached_property
    def reference(self) -> Trainer | None:
        """The policy as it was before training, frozen, or None if the recipe's loss does not use it."""
        return self.policy.reference() if self.recipe.uses_reference else None

    @cached_property
    def critic(self) -> Trainer:
        """PPO's value model, which trains on the policy's workers and is saved and resumed with it."""
        assert isinstance(self.recipe, PPORecipe)
        config, resumed = self.recipe.value_model, self.checkpointer.resumed
        config = with_saved_adapters(config, resumed[0] / "value") if resumed else config
        critic = self.policy.colocate(config, scalar_head=True, **self._trainer_settings)
        return self.checkpointer.keep("value", _TrainerState(critic, self.checkpointer.first_step)).trainer

    @cached_property
    def teachers(self) -> list[Trainer]:
        return start_teachers(self.recipe, self.policy, self.checkpointer.keep)

    @cached_property
    def generator(self) -> Generator:
        recipe, cluster = self.recipe, self.cluster
        assert isinstance(recipe, RolloutRecipe)
        generator = build_generator(
            recipe.policy,
            cluster.generation,
            self.tokenizer,
            recipe.cluster,
            beside=self.policy.weights() if cluster.generation is cluster.training else None,
            asynchrony=recipe.asynchrony,
            interruptible=recipe.loop.max_rollout_turns > 1,
        )
        return self.enter_context(closing(generator))

    @cached_property
    def rollouts(self) -> Rollouts:
        recipe, _ = self.recipe, self.checkpointer  # a folder that cannot be used is refused before anything starts
        assert isinstance(recipe, RolloutRecipe)
        # Environments come first, so that a broken reward fails before the policy loads. The engine comes last, so that
        # the other models are already on the devices when it starts.
        (environments, workers), _, generator = self._start_scorers(recipe), self.reference, self.generator
        turns, add_bos = recipe.loop.max_rollout_turns, recipe.data.add_bos
        runner = EpisodeRunner(recipe.policy, generator, environments, self.tokenizer, turns, add_bos, workers)
        rollouts = self.enter_context(closing(Rollouts(recipe, runner, self.policy.weights(), self._loaded.secrets)))
        rollouts.state_after = self._state_after
        return self.checkpointer.keep("rollouts", rollouts)

    @cached_property
    def steps(self) -> Steps:
        recipe, data, policy, log = self.recipe, self.data, self.policy, self.log
        steps = Steps(
            recipe, self._model, data, self._sampler, self.cluster, policy, log, self.checkpointer, self._stop
        )
        steps = replace(steps, on_step=self._on_step)
        if not isinstance(recipe, RewardRecipe):
            return steps
        sample, results = self.rollouts.sample_validation, self.rollouts.validation_results
        return steps.with_validation(lambda prompts, step: results(sample(prompts, step)), recipe.loop.max_val_samples)

    @property
    def _trainer_settings(self) -> dict[str, Any]:
        return {"seed": self.recipe.loop.seed, "save_optimizer": self.recipe.checkpointing.save_optimizer}

    def _state_after(self, steps: int) -> TrainerState:
        recipe = self.recipe
        epoch = steps / (len(self.data.train) // recipe.examples_per_step)
        total = total_steps(recipe, self._sampler.total_batches) or 0
        return TrainerState(steps, total, epoch, max(recipe.loop.max_num_epochs, 0))

    def _start_scorers(self, recipe: RolloutRecipe) -> tuple[Environments, RolloutWorkers | None]:
        """Start the environments here, or else rollout workers that have them."""
        names = self.data.env_names | recipe.other_environments
        if not recipe.needs_rewards and (row := first_unanswered_row(recipe, self.data)):
            logger.info("%s has no answer, so no sample is scored. The loss needs none.", row)
            names = set()
        if (start := self.cluster.start_cpu_worker) and (count := wanted_workers(recipe, names)):
            if reason := why_on_driver(recipe, names):
                logger.info("Every sample passes through the driver, because %s.", reason)
            else:
                logger.info("Starting %d rollout worker(s)", count)
                workers = [start(f"rollout worker {number}") for number in range(count)]
                empty = (Environments if names else NoEnvironments)({}, set())
                return empty, self.enter_context(RolloutWorkers(workers, recipe, names, self.tokenizer))
        if not names:
            return NoEnvironments({}, set()), None
        return self.enter_context(start_environments(recipe.env, names, self.cluster.training)), None


@dataclass(frozen=True)
class _TrainerState:
    """Lets a checkpoint hold a second trainer. `steps` is the number of steps that the resumed run has taken."""

    trainer: Trainer
    steps: int

    @property
    def updates(self) -> int:
        return self.trainer.updates

    def save(self, folder: Path, hurry: bool) -> None:
        folder.mkdir()
        self.trainer.save(folder)()

    def load(self, folder: Path) -> None:
        self.trainer.load(folder, self.steps)


def launch[R: Recipe](loaded: Loaded[R], algorithm: Callable[..., None], on_step: OnStep | None = None) -> Path | None:
    """Train with `algorithm`, restarting from the last checkpoint when a worker fails, up to `max_restarts` times.

    Returns the run's folder, or None if a signal stopped the run before its first step.
    """
    config = loaded.recipe.checkpointing
    allowed = config.max_restarts if config.enabled else 0
    stop = EarlyStop(config.time_limit)
    with stop.listening() if config.enabled else nullcontext():
        for restart in itertools.count(1):
            try:
                with Run(loaded, stop, on_step) as run:
                    return run.train(algorithm)
            except NothingToSave:
                return console.print(f"Stopped before training ({stop.signal}), with nothing to save.", style="bold")
            except WorkerError as error:
                if restart > allowed or stop.signal:  # the signal may be what ended the worker
                    raise
                logger.warning("%s\nRestarting from the last checkpoint (%d of %d).", error, restart, allowed)
