"""The commands as functions, one after another in one process, as a notebook calls them."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import nemo_rl
from nemo_rl.cli.main import main
from tests.algorithms import rewards


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_script_trains_as_the_command_does_and_then_resumes_exports_scores_and_reports(tiny_model):
    scored = ["env.mine.reward_function=" + f"{rewards.__file__}:letters", "cluster.device=cpu"]
    small = [*scored, f"policy.model_name={tiny_model()}", "data.train.env_name=mine", "grpo.max_val_samples=2"]
    small += ["grpo.num_prompts_per_step=2", "policy.generation.max_new_tokens=4", "~policy.scheduler"]
    assert main(["grpo", "--config", "quickstart", *small, "grpo.max_num_steps=2", "logger.log_dir=command"]) == 0
    expected = [json.loads(line) for line in Path("command/exp_001/metrics.jsonl").read_text().splitlines()]

    nemo_rl.train("quickstart", *small, "checkpointing.enabled=true", "grpo.max_num_steps=1")
    run = nemo_rl.train("quickstart", *small, "checkpointing.enabled=true", "grpo.max_num_steps=2")
    assert run.path == Path("logs/quickstart/exp_001") and run.config["grpo"]["max_num_steps"] == 2
    assert run.metrics["train/grad_norm"] == {line["step"]: line["train/grad_norm"] for line in expected[1:]}
    assert run.metrics["train/grad_norm"][2] > 0

    exported = nemo_rl.export(next(Path().rglob("step_2")), "exported")
    ours, theirs = (load_file(next(folder.glob("*.safetensors"))) for folder in (exported, run.model))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    few = ["data.env_name=mine", "data.split_validation_size=3", "generation.max_new_tokens=2"]
    assert nemo_rl.evaluate("quickstart_eval", f"generation.model_name={run.model}", *scored, *few)["samples"] == 24
    assert "Validation, step 2" in nemo_rl.report(run, "command").read_text()
    assert logging.getLogger("nemo_rl").handlers == []


def test_the_manuals_example_runs(tiny_model):
    page = Path(__file__).parents[1] / "docs/public-surface.md"
    small = {  # a file of a bundled recipe's name comes first
        "quickstart": {"policy": {"model_name": str(tiny_model())}, "grpo": {"max_val_samples": 1}},
        "quickstart_eval": {"data": {"split_validation_size": 2}},
    }
    for name, changes in small.items():
        Path(name).write_text(json.dumps({"defaults": str(nemo_rl.recipes()[name]), **changes}))
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[0], names := {})
    assert names["results"]["samples"] == 16 and Path("report.html").is_file()


def test_a_mistake_is_an_exception():
    with pytest.raises(nemo_rl.UserError, match=r"did you mean grpo\.seed"):
        nemo_rl.train("quickstart", "grpo.sede=1")
    with pytest.raises(nemo_rl.UserError, match="did you mean the bundled recipe `quickstart`"):
        nemo_rl.check("quickstart.yaml")
    with pytest.raises(nemo_rl.UserError, match="algorithm=grop is not known"):
        nemo_rl.train("quickstart", algorithm="grop")
    with pytest.raises(nemo_rl.UserError, match="trains nothing"):
        nemo_rl.train("quickstart_eval")


@pytest.mark.parametrize(("command", "recipe"), [("grpo", "quickstart"), ("eval", "quickstart_eval")])
def test_a_command_says_that_it_has_started_before_it_imports_torch(command, recipe, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from nemo_rl.cli.main import main; main()"
    arguments = [sys.executable, "-c", script, command, "--config", recipe]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("Starting") and "ModuleNotFoundError" in done.stderr
