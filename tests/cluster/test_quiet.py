import os
import subprocess
import sys

import pytest

LOAD = """
import sys
from nemo_rl.cluster.quiet import silence_libraries
silence_libraries()
from nemo_automodel import NeMoAutoModelForCausalLM
import transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


@pytest.mark.nightly
@pytest.mark.parametrize(("level", "silent"), [("INFO", True), ("DEBUG", False)])
def test_loading_a_model_prints_nothing_unless_debugging(tiny_model, level, silent):
    environment = {"PATH": os.environ["PATH"], "NRL_LOG_LEVEL": level}
    command = [sys.executable, "-c", LOAD, str(tiny_model())]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=300)
    assert (run.stdout + run.stderr == "") == silent, run.stderr


def test_compiling_an_installed_library_is_silent_and_the_users_own_file_is_not(tmp_path):
    for file in (tmp_path / "site-packages" / "library.py", tmp_path / "mine.py"):
        file.parent.mkdir(exist_ok=True)
        file.write_text(r'PATTERN = "\."')
    script = "from nemo_rl.cluster.quiet import silence_libraries; silence_libraries(); import library, mine"
    environment = {"PYTHONPATH": f"{tmp_path}:{tmp_path / 'site-packages'}"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert "mine.py:1: SyntaxWarning" in run.stderr and "library.py" not in run.stderr
