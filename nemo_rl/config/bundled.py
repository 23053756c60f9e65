"""The recipes that come with the package, and the prompts, rewards and environments that they name."""

import difflib
import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent / "examples"
"""Inside the package in a wheel, and beside it in a checkout."""


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((EXAMPLES / "configs").rglob("*.yaml"))}


def locate(name: str, folder: Path = Path()) -> Path:
    """The file `name` in `folder`, or if there is none, the bundled recipe of that name."""
    path = folder / os.path.expanduser(name)
    return path if os.path.isfile(path) else recipes().get(name, path)


def advice(missing: Path) -> str:
    nearest = difflib.get_close_matches(missing.name.removesuffix(".yaml"), recipes(), n=1)
    return f"; did you mean the bundled recipe `{nearest[0]}`?" if nearest else "; `nemo-rl recipes` lists bundled ones"


def anchored(text: str) -> str:
    """A bundled recipe writes `examples/…`, as seen from a checkout's top. This makes that hold in any folder."""
    return str(EXAMPLES.parent / text) if text.startswith("examples/") and Path.cwd() != EXAMPLES.parent else text
