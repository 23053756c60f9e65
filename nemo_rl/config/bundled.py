"""Finds the recipes that come with the package, and the prompts, rewards and environments that they name."""

import difflib
import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent / "examples"
"""The `examples` folder, which is inside the package in a wheel and beside it in a checkout."""


def recipes() -> dict[str, Path]:
    """Return the file of each bundled recipe, by name."""
    return {path.stem: path for path in sorted((EXAMPLES / "configs").rglob("*.yaml"))}


def locate(name: str, folder: Path = Path()) -> Path:
    """Return the file `name` in `folder` or, if there is none, the bundled recipe of that name."""
    path = folder / os.path.expanduser(name)
    return path if os.path.isfile(path) else recipes().get(name, path)


def advice(missing: Path) -> str:
    """Return the end of the message about a missing recipe, which suggests the nearest bundled one."""
    nearest = difflib.get_close_matches(missing.name.removesuffix(".yaml"), recipes(), n=1)
    return f"; did you mean the bundled recipe `{nearest[0]}`?" if nearest else "; `nemo-rl recipes` lists bundled ones"


def anchored(text: str) -> str:
    """Make a bundled recipe's `examples/…` path absolute, unless the current folder already holds `examples`."""
    return str(EXAMPLES.parent / text) if text.startswith("examples/") and Path.cwd() != EXAMPLES.parent else text
