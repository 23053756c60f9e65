"""`nemo_rl.backend`, the one module that the author of a back end imports."""

import re
from pathlib import Path

from nemo_rl import backend
from nemo_rl.generation import engine


def test_the_example_trainer_imports_nothing_else_from_the_package():
    source = Path("examples/backends/titan.py").read_text()
    assert set(re.findall(r"(?:from|import) (nemo_rl\S*)", source)) == {"nemo_rl.backend"}


def test_it_has_the_engines_names_and_documents_every_name():
    assert all(getattr(backend, name) is getattr(engine, name) for name in engine.__all__)
    assert [name for name in backend.__all__ if f"`{name}`" not in backend.__doc__] == []
