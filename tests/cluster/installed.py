"""Checks the packages in a `site-packages` folder against one another, without importing or loading any of them."""

import importlib.metadata
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_RUNTIME = re.compile(r"(ld-linux-x86-64|lib(c|m|mvec|dl|rt|pthread|util|resolv|gcc_s|stdc\+\+|gomp|z))\.so")
_DRIVER = {"libcuda.so.1", "libnvidia-ml.so.1"}
_PYTHON_OR_DRIVER = re.compile(r"_?Py|cu[A-Z]|nvml[A-Z]")


def unmet_requirements(site, waived=()):
    """Return the (package, package that it needs) pairs where the second is absent or has another version."""
    found = {canonicalize_name(own.name): own for own in importlib.metadata.distributions(path=[str(site)])}
    waiting, seen, unmet = {(name, "") for name in found}, set(), set()
    while waiting:
        seen.add(asked := waiting.pop())
        for needed in map(Requirement, found[asked[0]].requires or []):
            name = canonicalize_name(needed.name)
            if (asked[0], name) in waived or (needed.marker and not needed.marker.evaluate({"extra": asked[1]})):
                continue
            if name not in found or not needed.specifier.contains(found[name].version, prereleases=True):
                unmet.add((asked[0], name))
            if name in found:
                waiting |= {(name, extra) for extra in needed.extras} - seen
    return unmet


@dataclass(frozen=True)
class Library:
    """The libraries that a shared library names, the symbols that it defines, and those that it cannot do without."""

    needed: list[str]
    defined: set[str]
    undefined: set[str]


def read_library(path):
    """Symbols are spelt `name@version` where they have a version, and a defined one also without it."""
    listing = subprocess.run(["readelf", "--wide", "--dynamic", "--dyn-syms", path], capture_output=True, text=True)
    symbols = re.findall(r" (GLOBAL|WEAK|UNIQUE) +\w+ +(\w+) (\S+)", listing.stdout)
    defined = {name.replace("@@", "@") for _, section, name in symbols if section != "UND"}
    return Library(
        re.findall(r"\(NEEDED\).*\[(.*)\]", listing.stdout),
        defined | {name.partition("@")[0] for name in defined},
        {name for binding, section, name in symbols if section == "UND" and binding == "GLOBAL"},
    )


def link_faults(site):
    """Map each shared library that cannot be loaded to the libraries that it lacks, or else to the symbols.

    Packages load one another's libraries by path, so any in the folder counts. Of the system's, only the C and C++
    runtimes do: a CUDA toolkit on this machine must not make up for a package.
    """
    paths = [path for path in site.rglob("*.so*") if re.search(r"\.so[.\d]*$", path.name) and path.is_file()]
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    system = [Path(path) for path in re.findall(r"x86-64.*=> (\S+)", listing) if _RUNTIME.match(Path(path).name)]
    libraries = {path: read_library(path) for path in paths + system}
    names, defined = {path.name for path in libraries}, set().union(*(own.defined for own in libraries.values()))
    faults = {}
    for path in paths:
        library = libraries[path]
        lacking = set(library.needed) - names - _DRIVER
        if lacking := lacking or {name for name in library.undefined - defined if not _PYTHON_OR_DRIVER.match(name)}:
            faults[str(path.relative_to(site))] = sorted(lacking)
    return faults
