import json

import pytest

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.sources import Source
from nemo_rl.environments import references
from nemo_rl.errors import UserError

CHAT = [{"role": "user", "content": "Q"}]
MINE = {"reward_function": "mine.py:f"}


@pytest.fixture
def check(tmp_path, caplog):
    def check(env, answers=("4",), prompt="Q", **config):
        (path := tmp_path / "rows.jsonl").write_text(
            "\n".join(json.dumps({"prompt": prompt, "answer": a}) for a in answers)
        )
        (source := Source(DatasetConfig(data_path=str(path), env_name=env), "data.train", "prompt")).check()
        references.check({env: EnvConfig(**config)}, [source, source])
        return caplog.messages

    return check


@pytest.mark.parametrize(
    ("prompt", "config", "key"),
    [
        ("Q", MINE, "env.mine"),
        ("Q", {"reward_functions": [{"name": "math"}, {"name": "f", **MINE}]}, "env.mine.reward_functions.1"),
        ("Q", MINE | {"reward_input": "messages"}, None),
        ("Q", MINE | {"reward_input": "text"}, None),
        (CHAT, MINE, None),
    ],
)
def test_a_function_that_may_expect_strings_gets_one_warning(check, prompt, config, key):
    assert [f"Set {key}.reward_input" in message for message in check("mine", prompt=prompt, **config)] == [
        True
    ] * bool(key)


def test_an_answer_with_two_readings_is_named(check):
    assert check("math", ["1,000", "1, 5", "(1,5)", "1,2,3", "1.5", "2 x", r"3 \text{ m/s}"]) == []
    [warning] = check("math", ["4", "1,5", "2,5"])
    assert "rows.jsonl:2: the answer '1,5' may be the number 1.5" in warning
    assert "the answer '3 m/s' has letters that may be read as variables" in check("math", ["3 m/s"])[-1]


@pytest.mark.parametrize(
    ("env", "answers", "config"),
    [
        ("arithmetic", ["€1 000", "1,5"], {}),
        ("mine", ["1e-5", "½"], {"reward_functions": [{"name": "format"}, {"name": "arithmetic"}]}),
        ("math", ["(b)", "2"], {"verifier_type": "english_multichoice"}),
    ],
)
def test_an_answer_that_no_reply_could_match_is_refused_at_load(check, env, answers, config):
    with pytest.raises(UserError, match=r"rows\.jsonl:2: .* needs a"):
        check(env, answers, **config)
