"""Keeps the exact versions in pyproject.toml in step with uv.lock.

uv.lock records the index's address in every entry, so it stays out of git. Its versions alone are committed, as
`constraint-dependencies`, and they make uv resolve the same way on any machine.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_LIST = re.compile(r"^constraint-dependencies = \[\n.*?^\]\n", re.MULTILINE | re.DOTALL)


def locked(root: Path) -> list[str]:
    packages = tomllib.loads((root / "uv.lock").read_text())["package"]
    versions: dict[str, str] = {}
    for package in (package for package in packages if "registry" in package["source"]):
        name, version = package["name"], package["version"]
        if versions.setdefault(name, version) != version:
            sys.exit(f"uv.lock has {name} at both {versions[name]} and {version}, which one constraint cannot pin")
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def pinned(root: Path) -> list[str]:
    return tomllib.loads((root / "pyproject.toml").read_text())["tool"]["uv"]["constraint-dependencies"]


def drift(root: Path) -> list[str]:
    lock, pins = set(locked(root)), set(pinned(root))
    unpinned = [f"{pin} is in uv.lock but not pinned" for pin in sorted(lock - pins)]
    return unpinned + [f"{pin} is pinned but not in uv.lock" for pin in sorted(pins - lock)]


def write(root: Path, pins: list[str]) -> None:
    path = root / "pyproject.toml"
    lines = "".join(f'  "{pin}",\n' for pin in pins)
    path.write_text(_LIST.sub(f"constraint-dependencies = [\n{lines}]\n", path.read_text()))


def refresh(root: Path, upgrade: list[str] | None) -> None:
    """Resolves again with the pins of `upgrade` lifted: all of them if it is empty, none if it is None."""
    before = pinned(root)
    names = [re.sub(r"[-_.]+", "-", name).lower() for name in upgrade or []]
    everything = upgrade == []
    options = ["--upgrade"] if everything else [f"--upgrade-package={name}" for name in names]
    write(root, [] if everything else [pin for pin in before if pin.split("==")[0] not in names])
    try:
        subprocess.run(["uv", "lock", *options], cwd=root, check=True, timeout=1800)
        write(root, locked(root))
    except BaseException:
        write(root, before)
        raise
    subprocess.run(["uv", "lock"], cwd=root, check=True, timeout=1800)  # the lock lists its constraints too


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="change nothing; fail if the pins and uv.lock differ")
    action.add_argument("--upgrade", nargs="*", metavar="PACKAGE", help="move these, or all, to the newest versions")
    arguments = parser.parse_args()
    if not arguments.check:
        refresh(ROOT, arguments.upgrade)
    elif differences := drift(ROOT):
        sys.exit("\n".join([*differences, "Run `uv run --no-project tools/pins.py` and commit pyproject.toml."]))


if __name__ == "__main__":
    main()
