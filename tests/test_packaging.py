import ast
import configparser
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from nemo_rl.config import bundled, files
from tools import pins

PROJECT = tomllib.loads((pins.ROOT / "pyproject.toml").read_text())["project"]


def canonical(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_every_library_that_the_source_imports_is_declared():
    extras = [requirement for extra in PROJECT["optional-dependencies"].values() for requirement in extra]
    declared = {canonical(requirement) for requirement in PROJECT["dependencies"] + extras}
    providers = importlib.metadata.packages_distributions()
    modules = {module for path in (pins.ROOT / "nemo_rl").rglob("*.py") for module in imported_modules(path)}
    libraries = modules - sys.stdlib_module_names - {"nemo_rl", "reasoning_gym"}  # optional, as docs/rewards.md says
    libraries -= {*pins.EXTERNAL, "httpx", "uvicorn"}  # The adaptors run in those packages' own worker environments.
    assert "pydantic" in libraries
    providers = {**providers, "megatron": ["megatron-bridge"], "transformer_engine": ["megatron-bridge"]}
    assert {name for name in libraries if not declared & set(map(canonical, providers.get(name, [name])))} == set()


READ_EVERY_RECIPE = """
import json
from nemo_rl.config import bundled, files
print(json.dumps({name: files.leaves(files.read(name)) for name in bundled.recipes()}))
"""


def test_the_wheel_alone_has_every_recipe_and_every_file_that_they_name(tmp_path):
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", tmp_path, pins.ROOT], check=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "nemo_rl/reporting/page.html").is_file() and (site / pins.LISTS / "vllm.txt").is_file()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    recipes = json.loads(subprocess.check_output([sys.executable, "-c", READ_EVERY_RECIPE], **outside))
    assert sorted(recipes) == sorted(path.stem for path in (pins.ROOT / "examples/configs").rglob("*.yaml"))
    named = {value for own in recipes.values() for value in re.findall(r'"([^":]*examples/[^":]*)', json.dumps(own))}
    assert str(site / "nemo_rl/examples/prompts/cot.txt") in named
    assert [name for name in named if not (Path(name).is_relative_to(site) and Path(name).exists())] == []


def test_a_bundled_recipe_can_be_a_base_and_never_stands_in_for_a_file_of_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("defaults: grpo_guess\ndata: {train: {prompt_file: examples/prompts/cot.txt}}")
    assert files.read(Path("mine.yaml"))["data"]["train"] == files.read(Path("grpo_guess"))["data"]["train"] | {
        "dataset_name": f"{bundled.EXAMPLES}/environments/guess.py:games",
        "prompt_file": "examples/prompts/cot.txt",
    }
    Path("quickstart").write_text("grpo: {seed: 1}")
    assert files.read(Path("quickstart")) == {"grpo": {"seed": 1}}


def test_pins_are_exact_and_hold_no_address():
    assert "torch" in map(canonical, pins.pinned(pins.ROOT))
    assert [pin for pin in pins.pinned(pins.ROOT) if not re.fullmatch(r"[a-z0-9-]+(==|>=[\w.]+,<=)[\w.]+", pin)] == []


def test_a_worker_environments_list_must_agree_with_its_extra_and_the_constraints(tmp_path):
    assert list(pins.disagreements(pins.ROOT)) == []
    (tmp_path / "pyproject.toml").write_text("""
        project = {dependencies = ["ray==2"], optional-dependencies = {a = ["engine==3"], b = []}}
        tool.uv.constraint-dependencies = ["ray==2", "engine==3", "torch>=1,<=2"]""")
    (tmp_path / pins.LISTS).mkdir(parents=True)
    (tmp_path / pins.LISTS / "a.txt").write_text("ray==2\ntorch==3\n")
    assert [fault.replace(f"{pins.LISTS}/", "") for fault in pins.disagreements(tmp_path)] == [
        "the extra `a` needs engine==3, but a.txt has none",
        "a.txt has torch==3, but the constraint is torch<=2,>=1",
        "b.txt is missing",
    ]


def test_drift_is_found_both_ways_and_writing_the_pins_ends_it(tmp_path):
    project = '[tool.uv]\nconstraint-dependencies = [\n  "gone==1",\n  "kept==1",\n]\n[other]\nitems = [\n]\n'
    (tmp_path / "pyproject.toml").write_text(project)
    (tmp_path / "uv.lock").write_text("""package = [
        {name = "kept", version = "1", source = {registry = "index"}},
        {name = "new", version = "2", source = {registry = "index"}},
        {name = "ours", version = "0", source = {editable = "."}},
    ]""")
    assert pins.drift(tmp_path) == ["new==2 is in uv.lock but not pinned", "gone==1 is pinned but not in uv.lock"]
    pins.write(tmp_path, "constraint-dependencies", pins.locked(tmp_path))
    assert pins.drift(tmp_path) == []
    assert (tmp_path / "pyproject.toml").read_text() == project.replace("kept==1", "new==2").replace("gone", "kept")


def test_a_package_needs_a_wheel_for_each_target_unless_it_is_known_to_build(tmp_path):
    wheels = {
        "plain": ["py3-none-any"],
        "stable": ["cp39-abi3-manylinux_2_28_x86_64", "cp39-abi3-manylinux2014_aarch64", "cp39-abi3-macosx_11_0_arm64"],
        "old": ["cp312-cp312-manylinux_2_28_x86_64", "cp313-cp313t-manylinux_2_28_x86_64"],
        "intel": ["py3-none-manylinux_2_28_x86_64", "py3-none-musllinux_1_2_aarch64"],
        "transformer-engine-torch": [],
    }
    (tmp_path / "uv.lock").write_text(
        "".join(
            f'[[package]]\nname = "{name}"\nversion = "1"\nwheels = [{files}]\n'
            for name, tags in wheels.items()
            for files in [", ".join(f'{{url = "index/{name}-1-{tag}.whl"}}' for tag in tags)]
        )
    )
    markers = {"old": "; platform_machine == 'x86_64'", "intel": "; sys_platform == 'linux'"}
    asked = [Requirement(f"{name}==1{markers.get(name, '')}") for name in wheels]
    assert [fault.split(";")[0] for fault in pins.without_wheels(tmp_path, asked, list(pins.TARGETS))] == [
        "old has no wheel for Python 3.13 on Linux x86_64",
        "intel has no wheel for Python 3.12 on Linux aarch64",
        "intel has no wheel for Python 3.13 on Linux aarch64",
    ]


WITHOUT_LINUX = """
import os, sys
import torch, transformers.modeling_utils
del os.sched_getaffinity, os.sched_setaffinity, os.memfd_create
sys.modules |= dict.fromkeys(["nemo_automodel", "nemo_rl.kernels.cuda"])
from nemo_rl.cli.main import main
from nemo_rl.cluster.devices import usable_cpus
assert usable_cpus() == os.cpu_count()
sys.exit(main(["check", "--config", "quickstart", f"policy.model_name={sys.argv[1]}"]))
"""


@pytest.mark.nightly
def test_a_recipe_is_checked_without_automodel_triton_or_the_calls_of_linux(tiny_model, tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_LINUX, tiny_model()], cwd=tmp_path, check=True)


def test_the_image_has_the_drivers_without_which_libibverbs_finds_no_device():
    (packages,) = re.findall(r"apt-get install (.*?)&&", (pins.ROOT / "Dockerfile").read_text(), re.S)
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages.split())


def test_installing_from_a_git_url_fetches_no_submodule():
    """uv and pip run `git submodule update --init`, which would clone both back ends for nothing."""
    submodules = configparser.ConfigParser()
    submodules.read(pins.ROOT / ".gitmodules")
    assert {submodules[name].get("update") for name in submodules.sections()} == {"none"}
