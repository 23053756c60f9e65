"""Sends a run's metrics to the experiment trackers Weights & Biases and MLflow.

Each has a thread of its own, so a service that fails or hangs cannot hold up the run.
"""

import importlib
import logging
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import yaml

from nemo_rl.config.files import leaves
from nemo_rl.config.schema.logger import LoggerConfig

logger = logging.getLogger(__name__)

CLOSE_TIMEOUT_S = 60
_NO_USAGE_REPORTS = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Service(Protocol):
    """An open run in an experiment tracker. Its methods may block or raise."""

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def finish(self, failed: bool) -> None: ...


class Wandb:
    """A Weights & Biases run whose id is the run's own, so that a resumed run continues it."""

    def __init__(self, config: LoggerConfig, recipe: dict[str, Any], run_id: str, folder: Path) -> None:
        import wandb

        offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        # Left to itself, wandb would ask for a key on the terminal.
        keyless = not offline and not wandb.run and not wandb.login(prompt=False, verify=False)
        if keyless:
            logger.warning("Weights & Biases logs offline, in %s. To log online, run `wandb login`.", folder / "wandb")
        self._run = wandb.init(
            **config.wandb.model_dump(),
            id=run_id,
            resume="allow",
            reinit="create_new",  # a script may have a run of its own
            mode="offline" if keyless else None,
            dir=folder,
            config=recipe,
            # Its metadata has the command line, and its saved code the checkout's diff. Either may hold a secret.
            settings=wandb.Settings(
                console="off", silent=True, finish_timeout=CLOSE_TIMEOUT_S / 2, x_disable_meta=True, save_code=False
            ),
        )
        if not offline and not keyless:
            logger.info("Logging to %s", self._run.url)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    """An MLflow run, which a resumed run finds again by its tag `nemo_rl_run_id`."""

    def __init__(self, config: LoggerConfig, recipe: dict[str, Any], run_id: str, folder: Path) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(config.mlflow.tracking_uri)
        name, tag = config.mlflow.experiment_name, uuid.UUID(run_id).hex  # parsed, since it goes into a query
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.nemo_rl_run_id = '{tag}'", max_results=1):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:  # parameters cannot be changed, so a resumed run keeps its first ones
            run = client.create_run(experiment, tags={"nemo_rl_run_id": tag}, run_name=config.mlflow.run_name)
            self._id, named = run.info.run_id, {self._key(key): value for key, value in leaves(recipe).items()}
            client.log_batch(self._id, params=[Param(key, str(value)[:6000]) for key, value in named.items()])

    @staticmethod
    def _key(name: str) -> str:
        """Replace the characters that MLflow refuses in a name, since one of them fails a whole batch of metrics.

        They can occur because users name their rewards and validation sets.
        """
        return re.sub(r"[^\w/.\- ]", "_", name)[:250]

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 1_000_000
        self._client.log_batch(self._id, [Metric(self._key(name), value, now, step) for name, value in values.items()])

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class Tracker:
    """Queues metrics for the service that `connect` opens, and sends them from a background thread.

    The first failure is a warning. If it was a write that failed, later steps are still tried.
    """

    def __init__(self, name: str, connect: Callable[[], Service]) -> None:
        self._name, self._warned = name, False
        self._calls: queue.SimpleQueue[Callable[[Service], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[connect], name=name, daemon=True)
        self._thread.start()

    def _serve(self, connect: Callable[[], Service]) -> None:
        try:
            service = connect()
        except Exception as error:
            return self._warn(f"could not start, so the run goes on without it: {error}")
        for call in iter(self._calls.get, None):
            try:
                call(service)
            except Exception as error:
                if not self._warned:
                    self._warn(f"failed, so it will lack some steps: {error}")

    def _warn(self, what: str) -> None:
        self._warned = True
        logger.warning("The %s logger %s\nmetrics.jsonl has every step.", self._name, what)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._calls.put(lambda service, own=dict(values): service.log(step, own))

    def close(self, failed: bool) -> None:
        self._calls.put(lambda service: service.finish(failed))
        self._calls.put(None)
        self._thread.join(CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self._warn(f"has not finished in {CLOSE_TIMEOUT_S} s, so it will lack some steps.")


def start_trackers(config: LoggerConfig, recipe_yaml: str, run_id: str, folder: Path) -> list[Tracker]:
    """Start each tracker that the recipe enables. One whose library cannot be imported is skipped with a warning."""
    trackers = []
    for name, kind, enabled in [("wandb", Wandb, config.wandb_enabled), ("mlflow", MLflow, config.mlflow_enabled)]:
        if not enabled:
            continue
        for variable, value in _NO_USAGE_REPORTS.items():
            os.environ.setdefault(variable, value)
        try:
            importlib.import_module(name)  # on this thread, as two threads that import at once can deadlock
        except Exception as error:
            logger.warning("logger.%s_enabled has no effect (%s); install nemo-rl's `loggers` extra.", name, error)
            continue
        recipe = yaml.safe_load(recipe_yaml)
        recipe.pop("logger", None)  # an address in it may hold a password
        trackers.append(Tracker(name, partial(kind, config, recipe, run_id, folder)))
    return trackers
