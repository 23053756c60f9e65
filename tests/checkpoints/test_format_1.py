"""`format_1/` is a GRPO run as format 1 left it after two steps. Never make it again: a new format gets a new folder.

`expected.json` has the metrics up to step 4, and the weights' norms after steps 2 and 4, from unbroken runs.
`format_1_last/` and `format_2/` are runs of the same recipe, by the last release of format 1 and the first of format 2.
`released_lora/` is that recipe with LoRA, by the last release without `base_precision`, and its adapter at step 4.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_rl.checkpoints.changes import report_changes, settings
from nemo_rl.checkpoints.format import TrainingInfo, open_checkpoint
from nemo_rl.cli.main import main
from nemo_rl.config.loading import SCHEMAS, ConfigError, load_recipe
from nemo_rl.preflight.recipe import preflight
from nemo_rl.reporting.folder import RunFolder
from tests import tiny
from tests.checkpoints.runs import tensors_in


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "run"))
    return json.loads(Path("expected.json").read_text())


def norms(folder):
    return {name: value.norm().item() for name, value in tiny.plain(folder).state_dict().items()}


def test_it_resumes_to_the_recorded_values_in_its_own_log(expected, capsys):
    assert main(["grpo", "--config", "recipe.yaml"]) == 0
    output = capsys.readouterr().out
    assert "step_2" in output and "step 2/4" not in output
    assert [path.name for path in Path("logs").iterdir()] == ["exp_001"]
    lines = [json.loads(line) for line in Path("logs/exp_001/metrics.jsonl").read_text().splitlines()]
    for line, recorded in zip(lines, expected["metrics"], strict=True):
        assert {name: line[name] for name in recorded} == pytest.approx(recorded, rel=1e-4, abs=1e-6)
    manifests = [json.loads(Path(f"checkpoints/step_{step}/manifest.json").read_text()) for step in (2, 4)]
    assert [manifest["format_version"] for manifest in manifests] == [1, 2]
    assert norms("logs/exp_001/model") == pytest.approx(expected["norms_at_4"], rel=1e-5)


def test_it_exports(expected):
    assert main(["export", "checkpoints/step_2", "exported"]) == 0
    assert norms("exported") == pytest.approx(expected["norms_at_2"], rel=1e-6)


def test_its_run_folder_is_read_and_reported_on(expected):
    run = RunFolder("logs")
    assert run.config["policy"]["model_name"] == "base" and run.last_step == 2
    for recorded in expected["metrics"][:3]:
        values = {name: value for name, value in recorded.items() if name != "step"}
        assert {name: run.metrics[name][recorded["step"]] for name in values} == pytest.approx(values)
    assert main(["report", "logs"]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert f"step 2: {run.metrics['train/reward'][2]:.6g}" in page
    assert all(title in page for title in ("Validation, step 0", "Validation, step 2", "Training, step 2"))
    assert run.samples("train", 2)[0]["content"][0] in page


def test_a_resumed_run_keeps_the_split_that_it_started_with(expected):
    Path("train.jsonl").write_text("".join(Path("train.jsonl").read_text().splitlines(keepends=True)[:5]) * 4)

    def held_out(*overrides):
        loaded = load_recipe("recipe.yaml", ["data.train.split_validation_size=5", *overrides], SCHEMAS["grpo"])
        found = preflight(loaded.recipe)
        return found.data.validation["default"].parts[0].rows.tolist(), found.sampler.state_dict(), loaded.recipe

    old, state, recipe = held_out()
    assert old == np.random.default_rng(recipe.loop.seed).choice(20, 5, replace=False).tolist()
    new, new_state, _ = held_out("checkpointing.checkpoint_dir=fresh")
    assert len(new) == 8 and len({row % 5 for row in new}) == 2
    for saved, rows in ((state, old), (new_state, new)):
        folder = Path("checkpoints/step_2")
        replace(TrainingInfo.read(folder), data=saved).write(folder)
        assert held_out()[0] == rows


@pytest.mark.parametrize("stored", ["format_1_last", "format_2"])
def test_the_same_recipe_as_later_releases_left_it_resumes_exports_and_is_reported_on(expected, stored, capsys):
    here = Path(__file__).parent
    for name in ("checkpoints", "logs"):
        shutil.rmtree(name)
        shutil.copytree(here / stored / name, name)
    assert main(["export", "checkpoints/step_2", "exported"]) == main(["report", "logs"]) == 0
    assert main(["grpo", "--config", "recipe.yaml"]) == 0
    assert "step 2/4" not in capsys.readouterr().out
    unbroken = json.loads((here / "format_1_last/expected.json").read_text())["norms_at_4"]
    resumed = norms("logs/exp_001/model")
    assert {name: resumed[name] for name in unbroken} == pytest.approx(unbroken, rel=1e-5)


@pytest.fixture
def resume_lora(expected):
    for name in ("checkpoints", "logs"):
        shutil.rmtree(name)
    shutil.copytree(Path(__file__).parent / "released_lora/step_2", "checkpoints/step_2")
    lora = "++policy.dtensor_cfg.lora_cfg={enabled: true, dim: 2}"
    return lambda *overrides: main(["grpo", "--config", "recipe.yaml", lora, *overrides])


def test_a_released_lora_checkpoint_resumes_to_that_releases_own_adapter(resume_lora):
    assert resume_lora() == 0
    theirs = tensors_in(Path(__file__).parent / "released_lora/weights_at_4")
    torch.testing.assert_close(tensors_in("checkpoints/step_4/policy/weights"), theirs, atol=1e-5, rtol=0)


def test_another_back_end_is_not_given_automodels_earlier_precision(resume_lora):
    overrides = ["++policy.megatron_cfg={enabled: true, peft: {enabled: true, dim: 2}}"]
    loaded = load_recipe("recipe.yaml", overrides, SCHEMAS["grpo"])
    assert not preflight(loaded.recipe).problems
    saved = open_checkpoint(folder := Path("checkpoints/step_2"))
    report_changes(folder, saved, loaded, saved.model_digest, finished=False)


@pytest.mark.slow
def test_a_key_that_a_checkpoint_lacks_keeps_the_value_that_it_had_then(resume_lora, capsys):
    assert resume_lora("++policy.dtensor_cfg.lora_cfg.base_precision=bfloat16") == 2
    assert 'was trained with "float32"' in " ".join(capsys.readouterr().err.split())
    for step in (3, 4):  # the second resume is from a checkpoint that has the key
        assert resume_lora("++policy.precision=bfloat16", f"grpo.max_num_steps={step}") == 0
        saved = TrainingInfo.read(Path(f"checkpoints/step_{step}")).recipe
        assert saved["policy"]["dtensor_cfg"]["lora_cfg"]["base_precision"] == "float32"


def test_a_finished_run_opens_with_the_tuning_hints_that_its_release_did_not_record(expected, caplog):
    hints = "apply_rope_fusion: true, moe_grouped_gemm: false, moe_router_bias_update_rate: 0.001, "
    hints += "distributed_data_parallel_config: {overlap_grad_reduce: true}"
    overrides = [f"policy.megatron_cfg={{enabled: true, {hints}}}", "policy.generation.vllm_cfg.use_deep_gemm=true"]
    loaded = load_recipe("recipe.yaml", overrides, SCHEMAS["grpo"])
    saved = TrainingInfo.read(folder := Path("checkpoints/step_2"))
    saved.recipe["policy"].setdefault("megatron_cfg", {})["enabled"] = True
    report_changes(folder, saved.completed(), loaded, saved.model_digest, finished=True)
    assert caplog.messages == ["Changed since the checkpoint: grpo.max_num_steps, from 2 to 4"]


def test_a_resume_keeps_the_number_of_mtp_layers_that_have_weights(expected):
    def loaded(repeated):
        mtp = f"policy.megatron_cfg={{enabled: true, mtp_num_layers: 2, mtp_use_repeated_layer: {repeated}}}"
        return load_recipe("recipe.yaml", [mtp], SCHEMAS["grpo"])

    saved = replace(TrainingInfo.read(folder := Path("checkpoints/step_2")), recipe=settings(loaded("true")))
    with pytest.raises(ConfigError, match=r"mtp_use_repeated_layer=false, but .* was trained with true"):
        report_changes(folder, saved, loaded("false"), saved.model_digest, finished=False)
