"""A config that is a dict, and the objects in it."""

import copy
import functools
import pickle
import threading
from pathlib import Path

import numpy
import pytest
import yaml

from nemo_rl import plugins
from nemo_rl.checkpoints.changes import settings
from nemo_rl.cluster.actors.serialization import pack, unpack
from nemo_rl.config.loading import ConfigError, load_recipe
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.environments.pool import ScorerPool
from nemo_rl.errors import UserError


def load(*overrides, **sections):
    return load_recipe({"policy": {"model_name": "m"}} | sections, overrides, GRPORecipe)


def times(factor):
    return lambda value: factor * value


def test_a_dict_is_read_as_the_same_yaml_is_and_is_left_unchanged(tmp_path):
    plain = {"defaults": "quickstart", "grpo": {"seed": 3, "val_period": "${grpo.seed}"}, "logger": {"log_dir": "a"}}
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(plain))
    config = plain | {"logger": {"log_dir": Path("a")}, "grpo": plain["grpo"] | {"seed": numpy.int64(3)}}
    before = copy.deepcopy(config)
    ours, theirs = (load_recipe(source, ["grpo.max_num_steps=7"], GRPORecipe) for source in (config, file))
    assert ours.recipe == theirs.recipe and ours.recipe.grpo.val_period == 3 and config == before


def test_each_object_is_loaded_here_as_itself_and_elsewhere_as_a_copy():
    double, triple = times(2), times(3)
    env = {"a": {"reward_function": double}, "b": {"reward_function": triple}}
    env["c"] = {"reward_function": "${env.b.reward_function}"}
    recipe = load(env=env, data={"train": {}, "default": {"dataset_name": double}}).recipe
    assert [plugins.load(own.reward_function, "key") for own in recipe.env.values()] == [double, triple, triple]
    assert plugins.load(recipe.model_copy(deep=True).data.train.dataset_name, "key") is double

    sent = unpack(pack(pickle.loads(pickle.dumps(recipe))))
    assert [plugins.load(own.reward_function, "key")(5) for own in sent.env.values()] == [10, 15, 15]
    pool = ScorerPool("env.b", functools.partial(plugins.load, recipe.env["b"].reward_function, "key"), 1, 60, 60)
    try:
        assert pool.map([7]) == [21]
    finally:
        pool.close()


def test_only_a_stable_name_is_stored_and_it_asks_for_the_object_again(tmp_path):
    def shorter(completions, key): ...

    first, second = (load(env={"a": {"reward_function": functools.partial(shorter, key=key)}}) for key in ("k1", "k2"))
    assert settings(first) == settings(second) and first.to_yaml() == second.to_yaml()
    assert yaml.safe_load(first.to_yaml())["env"] == {"a": {"reward_function": "<object>:shorter"}}
    (file := tmp_path / "config.yaml").write_text(first.to_yaml())
    name = load_recipe(file, [], GRPORecipe).recipe.env["a"].reward_function
    assert "pass it again" in plugins.cannot_load(name)
    with pytest.raises(UserError, match=r"key=<object>:shorter: .* pass it again"):
        plugins.load(name, "key")


def test_what_cannot_be_pickled_fails_only_where_it_is_needed():
    name = load(env={"a": {"reward_function": times(threading.Lock())}}).recipe.env["a"].reward_function
    assert "cannot be pickled (TypeError: cannot pickle '_thread.lock'" in plugins.cannot_load(name)
    sent = pickle.loads(pickle.dumps(name))
    with pytest.raises(UserError, match=r"key=<object>:<lambda>: .* cannot be pickled"):
        plugins.load(sent, "key")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"env": {"a": {"cfg": {"client": object()}}}}, "env.a.cfg.client is a object, and takes only plain values"),
        ({"policy": {"model_name": object()}}, "pass objects as model="),
        ({"grpo": {"seed": print}}, "grpo.seed=.*print.* should be a valid integer"),
        ({"grpo.seed": 1}, "nest each part"),
        ({"grpo": {"seed": "${"}}, "cannot be resolved"),
        ({"defaults": "quickstrat"}, "did you mean the bundled recipe `quickstart`"),
    ],
)
def test_a_mistake_in_a_dict_is_named(sections, message):
    with pytest.raises(ConfigError, match=message):
        load(**sections)


def test_each_copy_of_a_closure_has_its_newest_state():
    weight = [2]
    config = load(loss_fn={"loss_function": lambda logprobs: weight[0] * logprobs}).recipe.loss_fn
    first = pack(config)
    weight[0] = 3
    assert [plugins.load(unpack(sent).loss_function, "key")(5) for sent in (first, pack(config))] == [10, 15]
