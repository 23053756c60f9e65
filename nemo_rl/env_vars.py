"""Every environment variable of ours. Nothing else in the package reads an `NRL_*` variable."""

import difflib
import logging
import os
from pathlib import Path

from nemo_rl.errors import UserError

DECLARED = {
    "NRL_LOG_LEVEL": "`DEBUG`, `INFO` (the default), `WARNING`, `ERROR` or `CRITICAL`.",
    "NRL_SKIP_TIED_WEIGHT_CHECK": "`1` skips the check that tied embeddings are still one tensor.",
    "NRL_DISABLE_AMX": "`1` keeps fp32 matrix products off the AMX units of an Intel CPU.",
    "NEMO_RL_VENV_DIR": "Where each node keeps worker environments. By default `~/.cache/nemo_rl/venvs`.",
    "NRL_FORCE_REBUILD_VENVS": "`1` builds the run's worker environments again, once on each node.",
    "NRL_SOURCE_CHECKOUTS": "Back ends to run from source: `automodel`, `mcore` or `name=folder`, with commas between.",
}

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def log_level() -> int:
    value = os.environ.get("NRL_LOG_LEVEL", "").strip() or "INFO"
    if value.upper() not in _LEVELS:
        raise UserError(f"NRL_LOG_LEVEL={value} is not a level; use one of {', '.join(_LEVELS)}")
    return logging.getLevelNamesMapping()[value.upper()]


def skip_tied_weight_check() -> bool:
    return _flag("NRL_SKIP_TIED_WEIGHT_CHECK")


def disable_amx() -> bool:
    return _flag("NRL_DISABLE_AMX")


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_rl").expanduser().absolute()


def venv_dir() -> Path:
    return Path(os.environ.get("NEMO_RL_VENV_DIR") or cache_dir() / "venvs").expanduser().absolute()


def force_rebuild_venvs() -> bool:
    return _flag("NRL_FORCE_REBUILD_VENVS")


def source_checkouts() -> dict[str, str]:
    """Each back end that is named, with its folder or an empty text."""
    entries = (entry.partition("=") for entry in os.environ.get("NRL_SOURCE_CHECKOUTS", "").split(","))
    return {name.strip(): folder.strip() for name, _, folder in entries if name.strip()}


def forwarded() -> dict[str, str]:
    """The declared variables that are set, for a worker's environment."""
    return {name: os.environ[name] for name in DECLARED if name in os.environ}


def warn_unknown() -> None:
    for name in sorted(os.environ):
        if name.startswith("NRL_") and name not in DECLARED:
            nearest = difflib.get_close_matches(name, DECLARED, n=1, cutoff=0.8)
            advice = f"did you mean {nearest[0]}?" if nearest else f"the known ones are {', '.join(DECLARED)}"
            logging.getLogger(__name__).warning("The environment variable %s has no effect; %s", name, advice)


def _flag(name: str) -> bool:
    value = os.environ.get(name, "").strip()
    if value.lower() in ("1", "true", "yes", "on"):
        return True
    if value.lower() in ("", "0", "false", "no", "off"):
        return False
    raise UserError(f"{name}={value} is neither on nor off; use 1 or 0")
