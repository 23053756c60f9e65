"""The manual's script of 15 lines, with no `__main__` guard, against the same run from YAML."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path

import yaml

import nemo_rl
from nemo_rl.cli.main import main
from tests.library.runs import EXAMPLES, untimed, write_rows

# It is killed with no warning, in the reward of step 4, once step 3 has been saved.
KILLED = """
import os, runpy, signal, time
from nemo_rl.environments.user import UserScorer

def score(self, episodes, calls=[], score=UserScorer.score):
    calls.append(1)
    while len(calls) == 4:
        os.kill(os.getpid(), signal.SIGKILL) if os.path.isdir("results/checkpoints/step_3") else time.sleep(0.05)
    return score(self, episodes)

UserScorer.score = score
runpy.run_path("script.py", run_name="__main__")
"""


def test_the_script_resumes_after_a_kill_and_gives_the_metrics_of_the_recipe(tiny_model, caplog):
    source = (EXAMPLES / "train_from_python.py").read_text()
    assert len(source.splitlines()) <= 15 and source in (EXAMPLES.parent / "docs/library.md").read_text()
    Path("script.py").write_text(source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model()))
    killed = subprocess.run([sys.executable, "-c", KILLED], capture_output=True, text=True, timeout=300)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    names = runpy.run_path("script.py", run_name="__main__")
    assert "Resuming from" in caplog.text and "step_3" in caplog.text and "Changed" not in caplog.text

    Path("reward.py").write_text(source[source.index("def right") : source.index("run = ")])
    recipe = {
        "grpo": names["config"]["grpo"],
        "policy": {"model_name": tiny_model(), "generation": {"max_new_tokens": 14}},
        "data": {"train": {"data_path": write_rows(names["rows"]), "env_name": "mine"}},
        "env": {"mine": {"reward_function": "reward.py:right", "reward_input": "text"}},
        "logger": {"log_dir": "yaml"},
    }
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["grpo", "--config", "recipe.yaml"]) == 0
    metrics = untimed(names["run"])
    assert metrics == untimed(nemo_rl.RunFolder("yaml")) and list(metrics["train/reward"]) == [1, 2, 3, 4, 5]
    assert metrics["train/kl_penalty"][5] > 0
