"""The keys and the rows of other people's environments, with none of their packages installed."""

import re
import subprocess
import sys
import time

import psutil
import pytest

from nemo_rl.cluster.venvs.catalogue import EXTERNAL, external_venv
from nemo_rl.config.loading import SCHEMAS
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.validation import RecipeValidator
from nemo_rl.data.origins import Origin
from nemo_rl.environments.agents.external.launch import PACKAGES, with_own_rows
from nemo_rl.environments.registry import problems
from tools import pins


def validated(env, env_name="nemo_gym"):
    data = {"default": {"env_name": env_name, "dataset_name": "NemoGymDataset", "processor": "nemo_gym_data_processor"}}
    tree = {"policy": {"model_name": "m"}, "grpo": {}, "data": data, "env": env}
    return RecipeValidator(tree, SCHEMAS["grpo"], found := {}).recipe, "".join(found.values())


def test_nemo_rls_keys_for_nemo_gym_are_honoured_or_refused():
    gym = {"config_paths": ["a.yaml"], "judge": {"responses_api_models": {"vllm_model": {"model": "m"}}}}
    env = {"should_use_nemo_gym": True, "should_log_nemo_gym_responses": True, "nemo_gym": gym | {"num_workers": 2}}
    recipe, found = validated(env)
    assert not found and recipe.env == {"nemo_gym": EnvConfig(nemo_gym=gym, num_workers=2)}
    assert validated(recipe.model_dump()["env"])[0].env == recipe.env  # as when a stored recipe is read
    assert "no dataset uses it" in validated(env, "math")[1]
    assert "a dataset's env_name uses it" in validated(env | {"should_use_nemo_gym": False})[1]
    assert "should_mask_flagged_samples=false" in validated(env | {"should_mask_flagged_samples": False})[1]
    recipe, found = validated(env | {"should_use_nemo_gym": False, "should_mask_flagged_samples": False}, "math")
    assert not found and not recipe.env


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"verifiers": {"taskset": {}}, "nemo_gym": {"config_paths": []}}, "has both verifiers and nemo_gym"),
        ({"verifiers": {"taskset": {}}, "packages": ["./nowhere"]}, "neither a project's folder nor a wheel"),
        ({"verifiers": {"taskset": {}}, "packages": ["--no-index"]}, "is no requirement"),
        ({"verifiers": {"taskset": {}}, "packages": ["a\n--no-index"]}, "is no requirement"),
        ({"agent_command": "true", "packages": ["a"]}, "packages is for an environment of verifiers"),
        ({"openenv": {"path": "nowhere"}}, "has no openenv.yaml"),
        ({"nemo_gym": {"config_paths": "a.yaml"}}, "must be a list"),
    ],
)
def test_mistakes_are_found_without_a_build(keys, message):
    [found] = problems({"mine": EnvConfig(**keys)}, {"mine"})
    assert message in found


def test_openenv_has_seeds_for_rows_unless_a_dataset_names_its_own():
    train = [{"max_samples": 3}, {"dataset_name": "arithmetic"}, {"env_name": "math"}]
    data = DataConfig(default={"env_name": "mine"}, train=train, validation={})
    filled = with_own_rows(data, {"mine": EnvConfig(openenv={"url": "http://127.0.0.1:1"})})
    assert filled.train[1:] == data.train[1:]
    [rows], [held] = Origin(filled.train[0], "data").open(), Origin(filled.validation, "data").open()
    assert [rows[index] for index in range(len(rows))] == [{"seed": 0}, {"seed": 1}, {"seed": 2}]
    assert len(held) == 500 and held[0] == {"seed": 10**9}


def test_each_package_has_exact_pins_without_torch_and_a_folder_is_built_again_when_its_dependencies_change(tmp_path):
    assert sorted(PACKAGES) == EXTERNAL == sorted(pins.EXTERNAL)
    for name in EXTERNAL:
        wheels = external_venv(name).wheels
        assert pins.EXTERNAL[name][0] in wheels and not [pin for pin in wheels if pin.startswith("torch")]
        assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+(; .*)?", pin) for pin in wheels)
    specified = []
    for file, text in (("pyproject.toml", "a"), ("code.py", "b"), ("pyproject.toml", "c")):
        (tmp_path / file).write_text(text)
        specified.append(external_venv("verifiers", [str(tmp_path), "wordle>=1"]))
    assert specified[0] == specified[1] != specified[2]
    assert specified[0].further[1:] == ("wordle>=1", "verifiers==0.4.0")


ORPHANING = """
import subprocess, time
from nemo_rl.environments.agents.reaper import reaping
with reaping():
    subprocess.run("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
    time.sleep(600)
"""


def test_an_orphan_in_a_session_of_its_own_ends_with_a_host_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", ORPHANING], stdout=subprocess.PIPE, cwd=pins.ROOT) as host:
        orphan = psutil.Process(int(host.stdout.readline()))
        host.kill()
    for _ in range(600):
        try:
            if orphan.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    orphan.kill()
    pytest.fail("the orphan is still running")
