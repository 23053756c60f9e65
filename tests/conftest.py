import functools
import os
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")

# These files start whole runs, several workers or compilers. The other tests take about 8 minutes on two cores.
SLOW = {
    "algorithms": "agents async distillation grpo partial_rollouts ppo relatives objectives rollout_workers streaming",
    "checkpoints": "failures interruptions layouts resume secrets starting_points store weights_only",
    "checks": "fit suite",
    "cli": "recipes",
    "cluster": "failures groups network nodes ray_sub signals",
    "environments": "user",
    "evaluation": "serving",
    "families": "sweep",
    "generation": "hosted replicas",
    "engines": "builtin decode_step",
    "objectives": "trl",
    "kernels": "triton",
    "rollouts": "agents",
    "sweeps": "processes sweep training",
    "library": "inputs loop notebook script",
    "training": "attn_implementation compiled contract distillation fused_head host_waits "
    "layouts lora_options objectives vision",
}


def pytest_configure(config):
    """Whoever names a file or a folder gets its slow tests too."""
    if config.args_source is config.ArgsSource.ARGS:
        config.option.markexpr = config.option.markexpr.replace("mcore or slow)", "mcore)")


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in SLOW.get(item.path.parent.name, "").split():
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama")` is the folder of a tiny random model; keywords change its config."""
    from tests import tiny

    @functools.cache
    def folder(family, **changes):
        return tiny.save(tmp_path_factory.mktemp(family), family, **changes)

    return lambda family="llama", **changes: folder(family, **changes)


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """`tiny_vlm("gemma3")` is the folder of a tiny vision-language model, with its processor."""
    from tests import tiny_vision

    return functools.cache(lambda family: tiny_vision.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def public_data():
    """The folder of public datasets named by NEMO_RL_TEST_DATA. Tests that need it skip without it."""
    folder = os.environ.get("NEMO_RL_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set NEMO_RL_TEST_DATA to a folder of public datasets")
    return Path(folder)
