"""Keeps the committed versions in step with uv.lock.

uv.lock records the index's address in every entry, so it stays out of git. Its versions alone are committed:

- `constraint-dependencies` in pyproject.toml makes uv resolve the same way on any machine. A package that the
  back ends need at different versions gets their range, and the group `pins` has the version of a plain `uv run`.
- `nemo_rl/cluster/venvs/<extra>.txt` lists all that a worker environment installs, with a marker on each package that
  only some platforms need. The marker on the extra's first requirement says where the back end runs at all.
- `nemo_rl/cluster/venvs/external/<name>.txt` does the same for a package of other people's environments. These hold
  none of our dependencies, so each is resolved alone, and uv.lock does not have them.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
LISTS = Path("nemo_rl/cluster/venvs")
EXTERNAL = {
    "nemo_gym": ["nemo-gym==0.4.0", "ray"],
    "openenv": ["openenv==0.10.0"],
    "verifiers": ["verifiers==0.4.0"],
}
"""What each list in `external/` is resolved from. A bare name has its version among our own dependencies."""
BUILT_FROM_SOURCE = {"antlr4-python3-runtime", "transformer-engine-torch"}
"""The packages with no wheel that are known to build. The nightly tests build them again."""
INSTALLERS = {"tensorrt", "tensorrt-cu13", "tensorrt-cu13-libs", "tensorrt-llm"}
"""The source packages that download a wheel from NVIDIA."""
TARGETS = {
    f"Python {python} on {system} {machine}": {
        "sys_platform": system.lower(),
        "platform_system": system,
        "platform_machine": machine,
        "python_version": python,
        "python_full_version": f"{python}.0",
    }
    for system, machine in [("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")]
    for python in ("3.12", "3.13")
}
"""The platforms on which the pins must install, as the values that markers test."""
_WHEEL_PLATFORMS = {
    "x86_64": r"(many)?linux.*x86_64",
    "aarch64": r"(many)?linux.*aarch64",
    "arm64": r"macosx.*(arm64|universal2)",
}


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


def where(marker: Marker | None) -> list[str]:
    """Return the targets on which a marker holds."""
    return [name for name, values in TARGETS.items() if not marker or marker.evaluate(values)]


def home(requirements: list[str]) -> Marker | None:
    """Return the marker that says where an extra's back end runs."""
    return Requirement(requirements[0]).marker if requirements else None


def listed(root: Path, extra: str) -> list[Requirement]:
    return [Requirement(line) for line in (root / LISTS / f"{extra}.txt").read_text().splitlines() if line[0] != "#"]


def on(target: str, requirements: list[Requirement]) -> dict[str, str]:
    """Return the version of each package that a list of exact pins installs on a target."""
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in requirements if target in where(pin.marker)}


def without_wheels(root: Path, requirements: list[Requirement], targets: list[str]) -> Iterator[str]:
    """Yield a message for each of the pins that has no wheel for one of the targets, and is not known to build."""
    tags = {
        (package["name"], package["version"]): {
            tag
            for wheel in package.get("wheels", ())
            for tag in parse_wheel_filename(unquote(wheel["url"].rpartition("/")[2]))[3]
        }
        for package in tomllib.loads((root / "uv.lock").read_text())["package"]
    }
    for target in targets:
        python = tuple(map(int, TARGETS[target]["python_version"].split(".")))
        interpreter, platforms = (
            "cp{}{}".format(*python),
            f"any|{_WHEEL_PLATFORMS[TARGETS[target]['platform_machine']]}",
        )
        usable = [*cpython_tags(python, [interpreter], ["any"]), *compatible_tags(python, interpreter, ["any"])]
        kinds = {(tag.interpreter, tag.abi) for tag in usable}
        for name, version in on(target, requirements).items():
            own = tags.get((name, version), ())
            fits = any((tag.interpreter, tag.abi) in kinds and re.fullmatch(platforms, tag.platform) for tag in own)
            if not fits and name not in BUILT_FROM_SOURCE | INSTALLERS:
                yield f"{name} has no wheel for {target}; exclude it, or see that it builds and list it as such"


def uninstallable(root: Path) -> Iterator[str]:
    """Yield what keeps the basic install, a plain `uv run` or a worker environment from installing on a target."""
    for options in (["--no-default-groups"], []):
        pins = exported(root, *options)
        yield from (f"uv.lock does not cover {target}" for target in TARGETS if not on(target, pins))
        yield from without_wheels(root, pins, list(TARGETS))
    for extra, own in back_ends(root).items():
        if (root / LISTS / f"{extra}.txt").is_file():
            yield from without_wheels(root, listed(root, extra), where(home(own)))


def disagreements(root: Path) -> Iterator[str]:
    """Yield each way in which a worker environment's list breaks its extra, the dependencies or the constraints."""
    declared = project(root)["project"]
    constraints = {(parsed := Requirement(pin)).name: parsed for pin in pinned(root)}
    for extra, own in back_ends(root).items():
        file = LISTS / f"{extra}.txt"
        if not (root / file).is_file():
            yield f"{file} is missing"
            continue
        pins, faults = listed(root, extra), []
        for target in where(home(own)):
            versions = on(target, pins)
            for needed in map(Requirement, declared["dependencies"] + own):
                version = versions.get(canonicalize_name(needed.name))
                met = version is not None and needed.specifier.contains(version, prereleases=True)
                if target in where(needed.marker) and not met:
                    faults.append(f"the extra `{extra}` needs {needed}, but {file} has {version or 'none'}")
            for name, version in versions.items():
                if name not in constraints or not constraints[name].specifier.contains(version, prereleases=True):
                    constraint = constraints.get(name, "missing")
                    faults.append(f"{file} has {name}=={version}, but the constraint is {constraint}")
        yield from dict.fromkeys(faults)


def write(root: Path, key: str, pins: list[str]) -> None:
    path = root / "pyproject.toml"
    lines = "".join(f'  "{pin}",\n' for pin in pins)
    path.write_text(re.sub(rf"(?ms)^{key} = \[\n.*?^\]\n", f"{key} = [\n{lines}]\n", path.read_text()))


def exported(root: Path, *options: str) -> list[Requirement]:
    command = ["uv", "export", "--frozen", "--no-hashes", "--no-header", "--no-annotate", "--no-emit-project", *options]
    lines = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True, timeout=600).stdout
    return list(map(Requirement, lines.splitlines()))


def shortened(pins: list[Requirement], targets: list[str]) -> Iterator[str]:
    """Yield the pins that any of the targets needs, each with a short marker that picks the same ones as uv's."""
    variables = ("sys_platform", "platform_machine", "python_version")
    tests = [f"{name} == '{value}'" for name in variables for value in sorted({own[name] for own in TARGETS.values()})]
    markers = ["", *tests, *(f"{first} and {second}" for first, second in combinations(tests, 2))]
    by_targets = {frozenset(where(Marker(text) if text else None)) & {*targets}: text for text in reversed(markers)}
    for pin in pins:
        if needing := frozenset(where(pin.marker)) & {*targets}:
            marker = by_targets.get(needing, str(pin.marker).replace('"', "'"))
            yield f"{pin.name}{pin.specifier}{f'; {marker}' * bool(marker)}"


def external_list(root: Path, name: str, options: list[str]) -> str:
    """Resolve one list of `external/` for all targets, with wheels only. uv keeps the versions that the list has."""
    ours = {Requirement(line).name: line for line in project(root)["project"]["dependencies"]}
    wanted = [ours.get(line, line) for line in (*EXTERNAL[name], "packaging", "psutil")]  # the host process's own
    file = root / LISTS / "external" / f"{name}.txt"
    with tempfile.TemporaryDirectory() as folder:
        (output := Path(folder, "pins.txt")).write_text(file.read_text() if file.is_file() else "")
        command = ["uv", "pip", "compile", "-", "--no-config", "--universal", "--python-version=3.12", "--quiet"]
        command += ["--only-binary=:all:", *(f"--no-binary={own}" for own in BUILT_FROM_SOURCE), *options]
        command += ["--no-header", "--no-annotate", f"--output-file={output}"]
        subprocess.run(command, input="\n".join(wanted), check=True, text=True, stdout=subprocess.DEVNULL, timeout=600)
        pins = list(map(Requirement, output.read_text().splitlines()))
    return "".join(f"{line}\n" for line in shortened(pins, list(TARGETS)))


def external_drift(root: Path) -> Iterator[str]:
    for name in EXTERNAL:
        file = LISTS / "external" / f"{name}.txt"
        if not (root / file).is_file() or (root / file).read_text() != external_list(root, name, []):
            yield f"{file} is not what {EXTERNAL[name][0]} resolves to"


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
    plain = list(shortened([pin for pin in exported(root) if pin.name in ranges], list(TARGETS)))
    for extra, own in back_ends(root).items():
        lines = [f"# It runs where {marker}"] if (marker := home(own)) else []
        lines += shortened(exported(root, "--extra", extra, "--no-default-groups"), where(marker))
        (root / LISTS / f"{extra}.txt").write_text("".join(f"{line}\n" for line in lines))
    for name in EXTERNAL:
        (root / LISTS / "external" / f"{name}.txt").write_text(external_list(root, name, options))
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
    elif differences := [
        *drift(ROOT),
        *disagreements(ROOT),
        *dict.fromkeys(uninstallable(ROOT)),
        *external_drift(ROOT),
    ]:
        sys.exit("\n".join([*differences, "Run `uv run --no-sync tools/pins.py` and commit what it changes."]))


if __name__ == "__main__":
    main()
