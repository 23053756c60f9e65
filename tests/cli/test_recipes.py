"""The bundled recipes, and the shapes that stand in for their models."""

import re

import huggingface_hub
import pytest

from nemo_rl.checks.suite.expectations import cases
from nemo_rl.cli.main import main
from nemo_rl.config import bundled, files
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models import shapes
from nemo_rl.models.loading import skeleton

ROOT = bundled.EXAMPLES / "configs"
RECIPES = sorted(ROOT.glob("recipes/*/*.yaml"))
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)


@pytest.fixture
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


@each_recipe
def test_a_recipe_passes_check_with_the_hub_away_and_fits_its_gpus(recipe, no_hub, capsys):
    assert main(["check", "--config", str(recipe), "cluster.device=cuda"]) == 0
    output = capsys.readouterr().out
    assert "against the bundled shape" in output
    assert 1.25 * float(re.search(r"([\d.]+) GiB  in all", output)[1]) < 80e9 / 2**30


def test_a_bundled_shape_finds_a_wrong_layout_but_starts_no_run(no_hub, capsys):
    recipe = ["--config", "grpo-gemma3-1b-it-1n8g-fsdp2tp1"]
    assert main(["check", *recipe, "policy.dtensor_cfg.tensor_parallel_size=8"]) == 2
    assert "does not divide the model's 4 attention heads" in capsys.readouterr().err
    assert main(["grpo", *recipe]) == 2
    assert "could not be fetched" in capsys.readouterr().err


def test_a_recipe_lists_only_what_differs_from_its_base_and_is_named_for_its_cluster():
    for recipe in RECIPES:
        own, whole = files.leaves(files._parse(recipe)), files.leaves(files.read(recipe))
        base = files.leaves(files.read(recipe.parent / own.pop("defaults"))) if "defaults" in own else {}
        replaced = tuple(key.removesuffix("_override_") for key in own if key.endswith("_override_"))
        assert not [key for key in own.keys() & base if own[key] == base[key] and not key.startswith(replaced)], recipe
        assert f"-{whole.get('cluster.num_nodes', 1)}n{whole.get('cluster.gpus_per_node', 1)}g" in recipe.stem


def test_the_cpu_suite_rehearses_every_recipe_and_the_baseline_names_no_other_run():
    rehearsals = [case for case in cases(ROOT, "cpu") if case.expectation.rehearse]
    assert {case.recipe for case in rehearsals} >= set(RECIPES)
    assert {case.name for case in rehearsals} >= files.read(ROOT / "expectations" / "baseline.json").keys()
    assert len(cases(ROOT, "nightly")) > 30 < len(cases(ROOT, "release"))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "billions"),
    {  # of parameters, as their makers state them; for Qwen3.5, those of the language model
        "HuggingFaceTB/SmolLM2-135M-Instruct": 0.135,
        "HuggingFaceTB/SmolLM2-360M-Instruct": 0.36,
        "HuggingFaceTB/SmolVLM-256M-Instruct": 0.256,
        "meta-llama/Llama-3.1-8B-Instruct": 8.03,
        "meta-llama/Llama-3.2-1B-Instruct": 1.23,
        "Qwen/Qwen2.5-0.5B-Instruct": 0.49,
        "Qwen/Qwen2.5-1.5B": 1.54,
        "Qwen/Qwen2.5-7B-Instruct": 7.61,
        "Qwen/Qwen2.5-VL-3B-Instruct": 3.75,
        "Qwen/Qwen3-1.7B": 1.7,
        "Qwen/Qwen3-8B": 8.2,
        "Qwen/Qwen3-32B": 32.8,
        "Qwen/Qwen3-30B-A3B": 30.5,
        "Qwen/Qwen3.5-9B": 9,
        "Qwen/Qwen3.5-35B-A3B": 35,
        "google/gemma-3-1b-it": 1.0,
        "google/gemma-3-4b-it": 4.3,
        "google/gemma-3-27b-it": 27.4,
        "google/gemma-4-E2B-it": 5.1,
        "google/gemma-4-31B-it": 31.3,
    }.items(),
)
def test_a_shape_has_as_many_parameters_as_its_model(name, billions):
    model = skeleton(shapes.stand_in(PolicyConfig(model_name=name)))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(billions * 1e9, rel=0.015)
