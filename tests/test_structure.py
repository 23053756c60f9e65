"""The package stays one that a newcomer can find their way in."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "nemo_rl"
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def top_level(file):
    return ast.parse(file.read_text()).body


def test_no_folder_holds_over_20_modules():
    sizes = Counter(file.parent for file in MODULES.values())
    assert [folder for folder, size in sizes.items() if size > 20] == []


def test_no_public_class_name_is_defined_twice():
    names = Counter(
        node.name for file in MODULES.values() for node in top_level(file) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_modules_import_each_other_in_no_circle():
    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module

    # The package itself names the API's functions for type checkers, and imports them only on first use.
    graph = {name: set(imported(file)) & MODULES.keys() - {"nemo_rl"} for name, file in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
