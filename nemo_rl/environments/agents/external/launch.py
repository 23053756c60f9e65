"""The driver's side of other people's environments: their worker environments, their rows and their mistakes."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from uv import find_uv_bin

from nemo_rl.cluster.venvs.build import Interpreter, ensure
from nemo_rl.cluster.venvs.catalogue import PROJECT_FILES, external_venv, is_path
from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.agents.pool import HostPool, Program
from nemo_rl.errors import UserError
from nemo_rl.plugins import ObjectName

PACKAGES = ("verifiers", "openenv", "nemo_gym")
"""Each is a key of an environment, and a worker environment, and has a module `<name>_agent` here."""
SEEDS = {"train": range(10_000), "validation": range(10**9, 10**9 + 500)}
"""The seeds of OpenEnv's rows, for a dataset without `max_samples`."""
_NO_DATA = (None, "NemoGymDataset")
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
}


def package_of(config: EnvConfig) -> str | None:
    """Return the package that the environment was written for, if it is one of `PACKAGES`."""
    return next((name for name in PACKAGES if getattr(config, name)), None)


def program(key: str, config: EnvConfig) -> Program:
    """Return the program that plays the environment's episodes, after building its worker environment if need be."""
    folder = [str(Path(config.openenv.path).expanduser().resolve())] if config.openenv and config.openenv.path else []
    packages = [*(own for own in folder if _is_project(Path(own))), *config.packages]
    if config.nemo_gym:
        packages += _described(key, config, "requirements", [])
    return _program(key, config, "start", packages)


def with_own_rows(data: DataConfig, configs: dict[str, EnvConfig]) -> DataConfig:
    """Give each dataset that names no data the rows of its environment, if that is one of `PACKAGES`."""

    def filled(dataset: DatasetConfig, role: str) -> DatasetConfig:
        key, config = f"env.{dataset.env_name}", configs.get(dataset.env_name or "")
        if not (config and package_of(config)) or dataset.data_path or dataset.dataset_name not in _NO_DATA:
            return dataset
        split = "tasks" if config.verifiers else dataset.split or role
        rows = ObjectName.of(functools.partial(_rows, key, config, split, dataset.max_samples), f"{key}:{split}")
        return dataset.model_copy(update={"dataset_name": rows} | ({} if config.verifiers else {"split": None}))

    changes = {
        role: [filled(own, role) for own in given] if isinstance(given, list) else filled(given, role)
        for role in ("train", "validation")
        if (given := getattr(data, role))
    }
    return data.model_copy(update=changes)


def problems(key: str, config: EnvConfig) -> Iterator[str]:
    """Yield what is wrong with the keys for other people's environments, as far as that shows without a build."""
    if config.packages and not package_of(config):
        yield f"{key}.packages is for an environment of {', '.join(PACKAGES)}; install them beside nemo-rl instead"
    for index, package in enumerate(config.packages):
        if is_path(package):
            if not ((path := Path(package).expanduser()).is_file() or _is_project(path)):
                yield f"{key}.packages.{index}={package}: {path.absolute()} is neither a project's folder nor a wheel"
            continue
        try:
            Requirement(package)
        except InvalidRequirement:
            yield f"{key}.packages.{index}={package} is no requirement; write `name==1.0`, `name @ url` or `./folder`"
    if config.openenv and (path := config.openenv.path) and not Path(path, "openenv.yaml").expanduser().is_file():
        yield f"{key}.openenv.path={path} has no openenv.yaml; name the folder of an environment, or set its url"
    if config.nemo_gym and not isinstance(config.nemo_gym.get("config_paths", []), list):
        yield f"{key}.nemo_gym.config_paths must be a list of NeMo Gym's YAML files"
    if config.nemo_gym and config.nemo_gym.get("effort_levels"):
        yield f"{key}: `effort_levels` asks for something that is not built; remove it"


def _rows(key: str, config: EnvConfig, split: str, max_samples: int | None) -> list[dict[str, Any]]:
    if not config.openenv:
        packages = config.packages if config.verifiers else []
        return _described(key, config, "rows", packages, split=split, max_samples=max_samples)
    if split not in SEEDS:
        raise UserError(f"{key} has the splits {' and '.join(SEEDS)}; choose one")
    return [{"seed": SEEDS[split].start + index} for index in range(max_samples or len(SEEDS[split]))]


def _described(key: str, config: EnvConfig, name: str, packages: list[str], **settings: Any) -> Any:
    """Ask the adaptor one question, in a process that then ends."""
    asked = _program(key, config, name, packages, **settings)
    with contextlib.closing(HostPool(key, asked, 1, config.startup_timeout_seconds)) as pool:
        return pool.description


def _program(key: str, config: EnvConfig, name: str, packages: list[str], **settings: Any) -> Program:
    package = str(package_of(config))
    settings |= {"key": f"{key}.{package}", "config": config.model_dump()[package], "max_calls": config.max_agent_calls}
    return Program(f"{__package__}.{package}_agent:{name}", settings, _interpreter(package, packages))


def _interpreter(package: str, packages: list[str]) -> Interpreter:
    built = ensure(external_venv(package, packages))
    # verifiers prepares its harnesses with uv, and would download one if it found none.
    folders = os.path.dirname(built.python), os.environ.get("PATH", os.defpath), os.path.dirname(find_uv_bin())
    return replace(built, variables=built.variables | _NO_TELEMETRY | {"PATH": os.pathsep.join(folders)})


def _is_project(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROJECT_FILES)
