import math

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.registry import Environments, own_rewards, problems


def test_parts_are_weighted_and_given_by_name(python_file, episode):
    function = f"{python_file('def reward(n, scale): return [each and each * scale for each in n]')}:reward"
    parts = [
        {"name": "format", "weight": 2, "kwargs": {"answer_tag": "a"}},
        {"name": "arithmetic", "weight": 7},
        {"name": "mine", "reward_function": function, "weight": -1, "kwargs": {"scale": 10}},
    ]
    episodes = [episode("<a>4</a>", n=0.1), episode(env="arithmetic"), episode("5", n=0.4), episode(n=None)]
    with Environments({"mine": EnvConfig(reward_functions=parts)}, {"mine", "arithmetic"}) as environments:
        assert environments.score_parts(episodes) == [
            ((2 * 0.75 + 7 - 1) / 8, {"format": 0.75, "arithmetic": 1, "mine": 1}),
            (1, {}),
            (-4 / 8, {"format": 0, "arithmetic": 0, "mine": 4}),
            (None, {"format": 0, "arithmetic": 1, "mine": None}),
        ]
        assert environments.score(episodes) == [0.9375, 1, -0.5, None]


def test_a_part_of_weight_0_may_fail_and_takes_its_environments_time_out(python_file, episode):
    slow = f"{python_file('def reward(): __import__("time").sleep(600)')}:reward"
    parts = [{"name": "arithmetic"}, {"name": "slow", "reward_function": slow, "weight": 0}]
    with Environments({"mine": EnvConfig(reward_functions=parts, timeout_seconds=0.1)}, {"mine"}) as environments:
        assert environments.score_parts([episode()]) == [(1, {"arithmetic": 1, "slow": None})]


def test_a_part_may_leave_rows_to_the_others_as_in_trl(python_file, episode, caplog):
    file = python_file("def first(a): return __import__('os')._exit(1) if 'die' in a else a\ndef second(b): return b")
    parts = [
        {"name": name, "reward_function": f"{file}:{name}", "weight": w} for name, w in (("first", 3), ("second", 1))
    ]
    rows = [(1, None), (None, 1), (math.nan, 2), (1, 1), (None, None), (math.inf, 1)]
    episodes = [episode(a=a, b=b) for a, b in rows]
    with Environments({"mine": EnvConfig(reward_functions=parts, skip_none=True)}, {"mine"}) as environments:
        assert environments.score(episodes) == [3 / 4, 1 / 4, 2 / 4, 1, None, None]
        assert [environments.score(episodes[:1]) for _ in range(4)] == [[3 / 4]] * 4
        assert not caplog.text
        assert environments.score([episode(a="die", b=1)]) == [None]
    with Environments({"mine": EnvConfig(reward_functions=parts)}, {"mine"}) as environments:
        assert environments.score(episodes) == environments.score(episodes) == [None, None, None, 1, None, None]
    assert caplog.text.count("set env.mine.skip_none=true") == 2
    assert "skip_none is for several" in problems({"math": EnvConfig(skip_none=True)}, {"math"})[0]


def test_math_expr_reads_only_the_tagged_answer(episode):
    config = EnvConfig(reward_functions=[{"name": "math_expr"}], num_workers=1, timeout_seconds=60)
    replies = [r"3 <answer>$\sqrt{12}$</answer> 5", r"\boxed{2\sqrt3} <answer>2</answer>", r"\boxed{2\sqrt3}"]
    with Environments({"mine": config}, {"mine"}) as environments:
        assert environments.score([episode(reply, r"2\sqrt{3}") for reply in replies]) == [1, 0, 0]


@pytest.mark.parametrize(
    ("parts", "keys", "message"),
    [
        ([{"name": "formt"}], {}, "reward_functions.0.name=formt is not a built-in reward; did you mean format?"),
        ([{"name": "math"}, {"name": "math"}], {}, "reward_functions.1.name=math is that of an earlier part"),
        ([{"name": "math"}, {"name": "format", "weight": -1}], {}, "divided by their sum, which is 0"),
        ([{"name": "format", "kwargs": {"tag": "a"}}], {}, "kwargs.tag is not an argument of `format`; use think_tag"),
        ([{"name": "a", "reward_function": "gone.py:f"}], {}, "reward_functions.0.reward_function=gone.py:f: cannot"),
        ([{"name": "math"}], {"math_verify_impl": "dapo_math_verify"}, "move it into the part"),
    ],
)
def test_mistakes_are_found_before_the_run(parts, keys, message):
    [problem] = problems({"mine": EnvConfig(reward_functions=parts, **keys)}, {"mine"})
    assert message in problem


def test_rows_need_an_answer_if_any_part_does():
    configs = {name: EnvConfig(reward_functions=[{"name": "format"}, {"name": name}]) for name in ("math", "countdown")}
    assert own_rewards(configs) == {"countdown": ["format", "countdown"]}
    [problem] = problems(configs, set(configs), [("data.train", name, f"{name}.jsonl:1") for name in configs])
    assert problem.startswith("math.jsonl:1: the row has no answer")
