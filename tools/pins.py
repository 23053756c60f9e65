"""Keeps the committed versions in step with uv.lock.

uv.lock records the index's address in every entry, so it stays out of git. Its versions alone are committed:

- `constraint-dependencies` in pyproject.toml makes uv resolve the same way on any machine. A package that the
  back ends need at different versions gets their range, and the group `pins` has the version of a plain `uv run`.
- `nemo_rl/cluster/venvs/<extra>.txt` lists all that a worker environment installs.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
LISTS = Path("nemo_rl/cluster/venvs")
BUILT_FROM_SOURCE = {"antlr4-python3-runtime", "transformer-engine-torch"}
"""The packages with no wheel that are known to build. The nightly tests build them again."""
INSTALLERS = {"tensorrt", "tensorrt-cu13", "tensorrt-cu13-libs", "tensorrt-llm"}
"""The source packages that download a wheel from NVIDIA."""


def project(root: Path) -> dict[str, Any]:
    return tomllib.loads((root / "pyproject.toml").read_text())


def back_ends(root: Path) -> dict[str, list[str]]:
    """Return the requirements of each extra that is a worker environment."""
    return {name: own for name, own in project(root)["project"]["optional-dependencies"].items() if name != "loggers"}


def locked(root: Path) -> list[str]:
    """Return one constraint for each package in uv.lock."""
    versions: dict[str, list[str]] = {}
    for package in tomllib.loads((root / "uv.lock").read_text())["package"]:
        if "registry" in package["source"]:
            versions.setdefault(package["name"], []).append(package["version"])
    return [
        f"{name}=={found[0]}" if len(found) == 1 else f"{name}>={min(found, key=Version)},<={max(found, key=Version)}"
        for name, found in sorted(versions.items())
    ]


def pinned(root: Path) -> list[str]:
    return project(root)["tool"]["uv"]["constraint-dependencies"]


def drift(root: Path) -> list[str]:
    """List the differences between uv.lock and the committed constraints."""
    lock, pins = set(locked(root)), set(pinned(root))
    unpinned = [f"{pin} is in uv.lock but not pinned" for pin in sorted(lock - pins)]
    return unpinned + [f"{pin} is pinned but not in uv.lock" for pin in sorted(pins - lock)]


def without_wheels(root: Path) -> Iterator[str]:
    """Yield a message for each package of uv.lock that has only source, and is not known to build."""
    for package in tomllib.loads((root / "uv.lock").read_text())["package"]:
        known = package["name"] in BUILT_FROM_SOURCE | INSTALLERS
        if "registry" in package["source"] and not package.get("wheels") and not known:
            yield f"{package['name']} has no wheel; exclude it, or see that it builds and add it to BUILT_FROM_SOURCE"


def disagreements(root: Path) -> Iterator[str]:
    """Yield each way in which a worker environment's list breaks its extra, the dependencies or the constraints."""
    declared = project(root)["project"]
    constraints = {(parsed := Requirement(pin)).name: parsed for pin in pinned(root)}
    for extra, own in back_ends(root).items():
        file = LISTS / f"{extra}.txt"
        if not (root / file).is_file():
            yield f"{file} is missing"
            continue
        listed = dict(line.split("==") for line in (root / file).read_text().split())
        for needed in map(Requirement, declared["dependencies"] + own):
            version = listed.get(canonicalize_name(needed.name))
            if version is None or not needed.specifier.contains(version, prereleases=True):
                yield f"the extra `{extra}` needs {needed}, but {file} has {version or 'none'}"
        for name, version in listed.items():
            if name not in constraints or not constraints[name].specifier.contains(version, prereleases=True):
                yield f"{file} has {name}=={version}, but the constraint is {constraints.get(name, 'missing')}"


def write(root: Path, key: str, pins: list[str]) -> None:
    path = root / "pyproject.toml"
    lines = "".join(f'  "{pin}",\n' for pin in pins)
    path.write_text(re.sub(rf"(?ms)^{key} = \[\n.*?^\]\n", f"{key} = [\n{lines}]\n", path.read_text()))


def exported(root: Path, *options: str) -> list[str]:
    command = ["uv", "export", "--frozen", "--no-hashes", "--no-header", "--no-annotate", "--no-emit-project", *options]
    lines = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True, timeout=600).stdout
    found = map(Requirement, lines.splitlines())
    return [f"{pin.name}{pin.specifier}" for pin in found if not pin.marker or pin.marker.evaluate()]


def refresh(root: Path, upgrade: list[str] | None) -> None:
    """Resolves again with the pins of `upgrade` lifted: all of them if it is empty, none if it is None."""
    before, settings = (root / "pyproject.toml").read_text(), project(root)
    names = [canonicalize_name(name) for name in upgrade or []]
    everything = upgrade == []
    options = ["--upgrade"] if everything else [f"--upgrade-package={name}" for name in names]
    for key, pins in {"constraint-dependencies": pinned(root), "pins": settings["dependency-groups"]["pins"]}.items():
        write(root, key, [] if everything else [pin for pin in pins if Requirement(pin).name not in names])
    try:
        subprocess.run(["uv", "lock", *options], cwd=root, check=True, timeout=1800)
    except BaseException:
        (root / "pyproject.toml").write_text(before)
        raise
    ranges = {Requirement(pin).name for pin in locked(root) if "==" not in pin}
    plain = [pin for pin in exported(root) if Requirement(pin).name in ranges]
    for extra in back_ends(root):
        listed = exported(root, "--extra", extra, "--no-default-groups")
        (root / LISTS / f"{extra}.txt").write_text("".join(f"{pin}\n" for pin in listed))
    write(root, "constraint-dependencies", locked(root))
    write(root, "pins", plain)
    subprocess.run(["uv", "lock"], cwd=root, check=True, timeout=1800)  # the lock lists its constraints too


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="change nothing; fail if the pins and uv.lock differ")
    action.add_argument("--upgrade", nargs="*", metavar="PACKAGE", help="move these, or all, to the newest versions")
    arguments = parser.parse_args()
    if not arguments.check:
        refresh(ROOT, arguments.upgrade)
    elif differences := [*drift(ROOT), *disagreements(ROOT), *without_wheels(ROOT)]:
        sys.exit("\n".join([*differences, "Run `uv run --no-sync tools/pins.py` and commit what it changes."]))


if __name__ == "__main__":
    main()
