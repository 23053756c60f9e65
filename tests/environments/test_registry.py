import re
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.registry import Environments, problems
from nemo_rl.errors import RunError, UserError


def test_each_episode_goes_to_its_own_environment(python_file, episode):
    config = EnvConfig(reward_function=f"{python_file('def reward(n): return n')}:reward")
    with Environments({"mine": config}, {"mine", "arithmetic"}) as environments:
        episodes = [episode(n=7), episode(env="arithmetic"), episode(n=8), episode("5", env="arithmetic")]
        assert environments.score(episodes) == [7, 1, 8, 0]
        assert environments.score([]) == []


def test_a_users_function_replaces_the_built_in_of_that_name(python_file, episode):
    config = EnvConfig(reward_function=f"{python_file('def reward(): return [9]')}:reward")
    with Environments({"math": config}, {"math"}) as environments:
        assert environments.score([episode(env="math")]) == [9]


def test_threads_share_the_scorer_and_the_queue_does_not_time_them_out(python_file, episode):
    source = "import os, time\ndef reward(n): return time.sleep(0.05) or [os.getpid() * 100 + n[0]]"
    config = EnvConfig(reward_function=f"{python_file(source)}:reward", timeout_seconds=1)
    with Environments({"mine": config}, {"mine"}) as environments, ThreadPoolExecutor(24) as threads:
        rewards = list(threads.map(lambda n: environments.score([episode(n=n)])[0], range(24)))
    assert [reward - rewards[0] for reward in rewards] == list(range(24))


def test_closing_raises_in_the_threads_that_are_scoring_or_queued(python_file, episode, tmp_path, caplog):
    source = f"import os, time\ndef reward(): os.mkdir({str(tmp_path / 'busy')!r}); time.sleep(600)"
    config = EnvConfig(reward_function=f"{python_file(source)}:reward")
    with ThreadPoolExecutor(3) as threads, Environments({"mine": config}, {"mine"}) as environments:
        calls = [threads.submit(environments.score, [episode()]) for _ in range(3)]
        while not (tmp_path / "busy").exists():
            time.sleep(0.01)
    for call in (*(call.result for call in calls), lambda: environments.score([episode()])):
        with pytest.raises(RunError, match=r"env\.mine has been closed"):
            call()
    assert "could not score" not in caplog.text


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(UserError, match="env_name=maths is not an environment; did you mean math"):
        Environments({}, {"maths"})


def test_rows_with_no_answer_are_a_problem_only_for_a_built_in_environment(python_file):
    unanswered = [("data.train", "math", "rows.jsonl:1")]
    [problem] = problems({}, {"math"}, unanswered)
    assert re.match(r"rows.jsonl:1: the row has no answer.*data.train.output_key", problem)
    config = EnvConfig(reward_function=f"{python_file('def reward(): ...')}:reward")
    assert problems({"math": config}, {"math"}, unanswered) == []


def test_all_problems_are_found_without_running_anything(python_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(subprocess, "Popen")
    python_file("raise SystemExit\ndef reward(): ...")
    python_file("\n\nx = 1\ndef reward(:", "broken.py")
    cases = {
        "a": ({}, "env_name=a is not an environment"),
        "b": ({"reward_function": "gone.py:reward"}, r"cannot read \S+/gone\.py: No such file"),
        "c": ({"reward_function": "./mine.py:reward", "class_path": "mine.py:reward"}, "has both"),
        "d": ({"reward_function": "mine.py:rewrad"}, "defines no `rewrad`"),
        "e": ({"reward_function": "mine.py"}, "names no object"),
        "f": ({"class_path": "no_such_package.envs.Mine"}, "no module no_such_package"),
        "g": ({"reward_function": "broken.py:reward"}, r"broken\.py:2 is not valid Python"),
        "h": ({"reward_function": "mine.py:reward", "cfg": {"a": 1}}, r"env\.h\.cfg is for"),
        "math": ({"reward_input": "text"}, r"env\.math\.reward_input is for"),
    }
    configs = {name: EnvConfig(**keys) for name, (keys, _) in cases.items()}
    for found, (_, expected) in zip(problems(configs, set(cases)), cases.values(), strict=True):
        assert re.search(expected, found)
    assert problems({"mine": EnvConfig(reward_function="mine.py:reward")}, {"mine", "math", "arithmetic"}) == []


def test_a_reward_in_the_running_script_is_told_where_to_go(python_file, monkeypatch):
    script = types.ModuleType("__main__")
    script.__file__ = str(python_file("def reward(): ...\nprint('training')"))
    monkeypatch.setitem(sys.modules, "__main__", script)
    for name in ("__main__.reward", "__main__:reward", f"{script.__file__}:reward"):
        [problem] = problems({"mine": EnvConfig(reward_function=name)}, {"mine"})
        assert "move `reward` to a" in problem
    python_file("def reward(): ...\nif __name__ == '__main__': print('training')")
    assert problems({"mine": EnvConfig(reward_function=f"{script.__file__}:reward")}, {"mine"}) == []
