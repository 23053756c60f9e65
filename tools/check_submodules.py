"""Checks that each submodule's pin has only moved forward since a commit of this repository.

A merge or a stale checkout can move a pin back, or onto another branch, and the diff shows only two hashes.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def git(folder: Path | str, *arguments: str) -> str:
    done = subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True, text=True, timeout=1800)
    return done.stdout.strip()


def pins(root: Path, revision: str) -> dict[str, str]:
    """Return the commit of each submodule at `revision`, by path."""
    entries = (line.split(None, 3) for line in git(root, "ls-tree", "-r", "-z", revision).split("\0") if line)
    return {path: commit for _, kind, commit, path in entries if kind == "commit"}


def url(root: Path, revision: str, path: str) -> str:
    listed = git(root, "config", "--blob", f"{revision}:.gitmodules", "--list").splitlines()
    settings = dict(line.split("=", 1) for line in listed)
    return next(settings[key.removesuffix("path") + "url"] for key, value in settings.items() if value == path)


def faults(root: Path, base: str, head: str) -> Iterator[str]:
    """Yield a message for each pin that did not move forward. Nothing is fetched unless a pin has moved."""
    before = pins(root, base)
    for path, new in pins(root, head).items():
        if (old := before.get(path, new)) == new:
            continue
        with tempfile.TemporaryDirectory() as clone:
            git(root, "clone", "--quiet", "--bare", "--filter=tree:0", "--", url(root, head, path), clone)
            published = set(git(clone, "rev-list", "--all").split())
            if new not in published:
                yield f"{path}: {new[:12]} is on no branch or tag of its repository; push it first"
            elif old not in git(clone, "rev-list", new).split():
                back = old in published and new in git(clone, "rev-list", old).split()
                yield f"{path}: {new[:12]} is {'behind' if back else 'not descended from'} {old[:12]}; pin a descendant"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare with, such as origin/main")
    parser.add_argument("head", nargs="?", default="HEAD")
    arguments = parser.parse_args()
    try:
        root = Path(git(".", "rev-parse", "--show-toplevel"))
        if found := list(faults(root, arguments.base, arguments.head)):
            sys.exit("\n".join(found))
    except subprocess.CalledProcessError as error:
        sys.exit(f"git {error.cmd[3]} failed: {error.stderr.strip()}")


if __name__ == "__main__":
    main()
