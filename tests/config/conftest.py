import textwrap

import pytest

from nemo_rl.config.loading import ConfigError, load_recipe
from nemo_rl.config.schema.recipe import GRPORecipe


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def load(write):
    """`load("a.b=1", yaml="...")` loads a GRPO recipe that inherits its model's name."""
    write("model.yaml", "policy: {model_name: tiny}")

    def load(*overrides, yaml=""):
        path = write("recipe.yaml", "defaults: model.yaml\n" + textwrap.dedent(yaml))
        return load_recipe(path, overrides, GRPORecipe)

    return load


@pytest.fixture
def problems(load):
    def problems(*overrides, yaml=""):
        with pytest.raises(ConfigError) as caught:
            load(*overrides, yaml=yaml)
        return caught.value.problems

    return problems
