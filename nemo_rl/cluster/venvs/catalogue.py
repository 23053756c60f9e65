"""Lists the packages that each worker environment installs."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.markers import Marker

from nemo_rl import env_vars
from nemo_rl.errors import UserError

_HERE = Path(__file__).resolve().parent
NAMES = sorted(file.stem for file in _HERE.glob("*.txt"))
EXTERNAL = sorted(file.stem for file in _HERE.glob("external/*.txt"))
"""The packages of other people's environments. Their worker environments hold none of our dependencies."""
DRIVER = "automodel"
SUBMODULES = {"automodel": ("Automodel", "nemo-automodel"), "mcore": ("Megatron-Bridge", "megatron-bridge")}
"""For an environment, its back end's folder under 3rdparty/ and the package that the folder replaces."""

PROJECT_FILES = ("pyproject.toml", "setup.py")

_COMPILED = ("transformer-engine-torch",)
_LEFT_OUT_ON_A_CPU = {
    # They take long to compile, or a GPU to import.
    "mcore": (
        *_COMPILED,
        "transformer-engine",
        "transformer-engine-cu13",
        "flashinfer-python",
        "flash-linear-attention",
    ),
}
_RUNS_WHERE = "# It runs where "
_THIS_RUN = secrets.token_hex(8)


@dataclass(frozen=True)
class Venv:
    """The specification of an environment, which the driver sends to every node. `wheels` are pinned requirements."""

    name: str
    wheels: tuple[str, ...]
    compiled: tuple[str, ...] = ()
    """Packages that are built against the torch among `wheels`."""
    checkout: Path | None = None
    rebuild: str | None = None
    """If set, a token that forces a rebuild. All workers of a run carry the same token, so a node rebuilds once."""
    further: tuple[str, ...] = ()
    """The lines of a requirements file, which are installed last and with their dependencies. They may move pins."""

    def on_this_node(self) -> "Venv":
        """Keep the requirements whose markers hold for this process's platform and Python, without the markers."""

        def needed(requirements: tuple[str, ...]) -> tuple[str, ...]:
            parts = (requirement.partition("; ") for requirement in requirements)
            return tuple(pin for pin, _, marker in parts if not marker or Marker(marker).evaluate())

        return replace(self, wheels=needed(self.wheels), compiled=needed(self.compiled))


def unsupported(name: str, device_type: str) -> str | None:
    """Say so if the back end has no build for this platform or Python. A machine with an accelerator has Linux."""
    first = _lines(name)[0]
    marker = first.removeprefix(_RUNS_WHERE)
    if marker != first and not Marker(marker).evaluate(None if device_type == "cpu" else {"sys_platform": "linux"}):
        return f"the `{name}` back end runs only where {marker}; run it there, or choose another back end"
    return None


def _lines(name: str) -> list[str]:
    return (_HERE / f"{name}.txt").read_text().splitlines()


def venv(name: str, device_type: str) -> Venv:
    """Specify the environment of the extra `name`. For a CPU, packages that need CUDA are left out."""
    if reason := unsupported(name, device_type):
        raise UserError(reason)
    source = checkouts().get(name)
    left_out = {*(_LEFT_OUT_ON_A_CPU.get(name, ()) if device_type == "cpu" else ())}
    left_out |= {SUBMODULES[name][1]} if source else set()
    pins = [(pin.split("==")[0], pin) for pin in _lines(name) if not pin.startswith("#")]
    return Venv(
        name,
        wheels=tuple(pin for package, pin in pins if package not in (*left_out, *_COMPILED)),
        compiled=tuple(pin for package, pin in pins if package not in left_out and package in _COMPILED),
        checkout=source,
        rebuild=_THIS_RUN if env_vars.force_rebuild_venvs() else None,
    )


def external_venv(name: str, packages: Sequence[str] = ()) -> Venv:
    """Specify the environment of one of `EXTERNAL`, with further requirements and folders of projects.

    A folder is installed in place, so an edit to its code needs no new build, though one to its dependencies does.
    """
    pins, further = _lines(f"external/{name}"), []
    for package in packages:
        if is_path(package) and (folder := Path(package).expanduser().resolve()).is_dir():
            declared = (file.read_bytes() for file in map(folder.joinpath, PROJECT_FILES) if file.is_file())
            further.append(f"--editable {folder.as_uri()}  # {hashlib.sha256(b''.join(declared)).hexdigest()}")
        else:
            further.append(Path(package).expanduser().resolve().as_uri() if is_path(package) else package)
    # The adaptors are written for this version of the package, and our use of Ray for this version of Ray.
    fixed = [pin for pin in pins if further and pin.split("==")[0] in (name.replace("_", "-"), "ray")]
    rebuild = _THIS_RUN if env_vars.force_rebuild_venvs() else None
    return Venv(name, tuple(pins), rebuild=rebuild, further=(*further, *fixed))


def is_path(package: str) -> bool:
    """Whether an item of `packages` names a folder or a file, and is no requirement."""
    return package.startswith((".", "~")) or ("/" in package and "://" not in package)


def checkouts() -> dict[str, Path]:
    """The source folder of each back end that NRL_SOURCE_CHECKOUTS names."""
    found = {}
    for name, path in env_vars.source_checkouts().items():
        if name not in SUBMODULES:
            raise UserError(f"NRL_SOURCE_CHECKOUTS names `{name}`; use {' or '.join(SUBMODULES)}")
        submodule = Path("3rdparty", SUBMODULES[name][0])
        found[name] = Path(path).expanduser().resolve() if path else _HERE.parents[2] / submodule
        if not (found[name] / "pyproject.toml").is_file():
            fetch = f"run `git submodule update --init --checkout {submodule}`"
            fix = "name the top folder of a checkout" if path else fetch
            raise UserError(f"NRL_SOURCE_CHECKOUTS names `{name}`, but {found[name]} has no pyproject.toml; {fix}")
    return found
