"""Builds a worker environment on this node, once and under a file lock, in a folder named by a hash of its packages."""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from nemo_rl import env_vars
from nemo_rl.cluster import progress
from nemo_rl.cluster.venvs.catalogue import Venv
from nemo_rl.errors import RunError, UserError

logger = logging.getLogger(__name__)

BUILD_TIMEOUT_S = 4 * 3600
_REPORT_EVERY_S = 15
_COMPLETE = "complete"
_OLD_NAME_OF_OPENENV = "openenv-core"  # Many environments ask for it, and it would overwrite the files of `openenv`.
# Transformer Engine is compiled against the headers of the environment's own CUDA libraries, which it will run with.
# Without the second variable it would first look for a ready-made wheel outside the package index.
_BUILD_VARIABLES = {"NVTE_BUILD_USE_NVIDIA_WHEELS": "1", "NVTE_PYTORCH_FORCE_BUILD": "TRUE"}


@dataclass(frozen=True)
class Interpreter:
    """A built environment's Python, and the environment variables that let it import the driver's `nemo_rl`."""

    python: str
    variables: dict[str, str]


def ensure(venv: Venv) -> Interpreter:
    """Return the environment's interpreter, after building the environment if this node has no complete copy."""
    root, venv = env_vars.venv_dir(), venv.on_this_node()
    folder = (
        root / f"{venv.name}-{_digest(venv.wheels, venv.compiled, venv.checkout, sys.version_info[:3], *venv.further)}"
    )
    try:
        if not _ready(folder, venv):
            root.mkdir(parents=True, exist_ok=True)
            with _locked(folder.with_suffix(".lock"), venv.name) as lock:
                if not _ready(folder, venv):
                    _build(folder, venv, lock)
        package = _package_alone(root)
    except OSError as error:
        raise UserError(
            f"the `{venv.name}` environment cannot be kept in {root} ({error}); "
            "set NEMO_RL_VENV_DIR to a writable folder with 10 GB free"
        ) from error
    # Without bytecode files, each process would compile some ten thousand modules again.
    return Interpreter(str(folder / "bin" / "python"), {"PYTHONPATH": str(package), "PYTHONDONTWRITEBYTECODE": ""})


def _ready(folder: Path, venv: Venv) -> bool:
    mark = folder / _COMPLETE
    return mark.is_file() and (folder / "bin" / "python").exists() and venv.rebuild in (None, mark.read_text())


def _build(folder: Path, venv: Venv, lock: int) -> None:
    logger.info("Building the `%s` environment in %s. This is done once, and takes minutes.", venv.name, folder)
    started = time.monotonic()
    (folder / _COMPLETE).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    install = ["pip", "install", "--no-deps", "--python", str(folder / "bin" / "python")]
    steps = [["venv", "--allow-existing", "--no-project", "--python", os.path.realpath(sys.executable), str(folder)]]
    steps += [[*install, *venv.wheels]] if venv.wheels else []
    steps += [[*install, "--no-build-isolation", *venv.compiled]] if venv.compiled else []
    steps += [[*install, "--editable", str(venv.checkout)]] if venv.checkout else []
    if venv.further:
        (folder / "further.txt").write_text("\n".join(venv.further))
        (folder / "excluded.txt").write_text(_OLD_NAME_OF_OPENENV)
        steps += [[*(own for own in install if own != "--no-deps"), "-r", "further.txt", "--excludes", "excluded.txt"]]
    try:
        for arguments in steps:
            _uv(arguments, folder, venv.name, lock)
    finally:
        (folder / "further.txt").unlink(missing_ok=True)  # a requirement's address may hold a token
    os.sync()  # or a power cut could leave the marker file without the packages
    (folder / _COMPLETE).write_text(venv.rebuild or "")
    logger.info("Built the `%s` environment in %.0f s", venv.name, time.monotonic() - started)


def _uv(arguments: list[str], folder: Path, name: str, lock: int) -> None:
    log, started = folder / "build.log", time.monotonic()
    with log.open("ab") as output:
        # uv inherits the lock, so that no second build starts beside one whose parent was killed.
        process = subprocess.Popen(
            [find_uv_bin(), *arguments],
            cwd=folder,
            env=_BUILD_VARIABLES | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock],
        )
    try:
        while process.poll() is None and time.monotonic() - started < BUILD_TIMEOUT_S:
            try:
                process.wait(_REPORT_EVERY_S)
            except subprocess.TimeoutExpired:
                logger.info("Building `%s`: %s", name, _tail(log, 1))
                progress.tick()
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        raise RunError(f"the `{name}` environment could not be built. The end of {log}:\n{_tail(log, 15)}")


def _tail(log: Path, lines: int) -> str:
    return "\n".join(log.read_text(errors="replace").strip().splitlines()[-lines:]).strip()


@contextlib.contextmanager
def _locked(path: Path, name: str) -> Iterator[int]:
    """Hold an exclusive lock on `path`, waiting for any other builder, and yield the lock's file descriptor."""
    deadline, told = time.monotonic() + BUILD_TIMEOUT_S, False
    with path.open("w") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise RunError(f"another process has held {path} for {BUILD_TIMEOUT_S} s; end it and run again")
            if not told:
                logger.info("Waiting for another process that is building the `%s` environment", name)
                told = True
            progress.tick()
            time.sleep(0.2)
        yield file.fileno()


def _package_alone(root: Path) -> Path:
    """Return a folder for PYTHONPATH with only a link to `nemo_rl`, whose real folder may hold the driver's torch."""
    package = Path(env_vars.__file__).resolve().parent
    folder = root / f"package-{_digest(package)}"
    if not (folder / package.name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / package.name).symlink_to(package)
    return folder


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
