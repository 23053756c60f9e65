import textwrap

import pytest

from nemo_rl.environments.interface import Episode


@pytest.fixture(scope="session")
def episode():
    def make(reply="4", ground_truth="4", *, env="mine", finish_reason="stop", line=1, **columns):
        messages = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": reply}]
        columns = {"ground_truth": ground_truth, **columns}
        return Episode(env, messages, columns, finish_reason, [5, 6], f"rows.jsonl:{line}")

    return make


@pytest.fixture
def python_file(tmp_path):
    def write(source, name="mine.py"):
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip())
        return tmp_path / name

    return write
