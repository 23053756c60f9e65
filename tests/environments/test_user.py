import json
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.interface import TrainerState
from nemo_rl.environments.registry import Environments
from nemo_rl.environments.tally import FailureTally
from nemo_rl.errors import UserError
from nemo_rl.plugins import ObjectName

PROMPT = [{"role": "user", "content": "2 + 2?"}]
RECORD = "import json\ndef reward(**kwargs):\n    print(json.dumps(kwargs))\n    return [0] * len(kwargs['prompts'])"
ENVIRONMENT = """
    from nemo_rl.environments.interfaces import EnvironmentInterface, EnvironmentReturn

    class Mine(EnvironmentInterface[dict]):
        def __init__(self, cfg):
            self.prize = cfg["prize"]

        def step(self, message_log_batch, metadata):
            replies = [log[-1]["content"] for log in message_log_batch]
            rewards = [self.prize * (reply == row.pop("ground_truth")) for reply, row in zip(replies, metadata)]
            return EnvironmentReturn([], metadata, [], rewards, [reply != "wait" for reply in replies], replies)
"""


def start(**config):
    return Environments({"mine": EnvConfig(**config)}, {"mine"})


@pytest.fixture
def function(python_file):
    return lambda source, **config: start(reward_function=f"{python_file(source)}:reward", **config)


@pytest.fixture(scope="module")
def returning(tmp_path_factory, episode):
    """Scores two episodes with a function that returns the given expression."""
    path = tmp_path_factory.mktemp("reward") / "mine.py"
    path.write_text("import sys, numpy as np\ndef reward(code):\n    return eval(compile(code[0], '<frozen>', 'eval'))")
    with start(reward_function=f"{path}:reward") as environments:
        yield lambda code: environments.score([episode(code=code, line=1), episode(code=code, line=2)])


def test_a_function_gets_trls_arguments_and_can_print(function, episode, capfd):
    with function(RECORD) as environments:
        environments.score([episode("four", level=3), episode("5", finish_reason="length")])
    assert json.loads(capfd.readouterr().out) == {
        "prompts": [PROMPT, PROMPT],
        "completions": [[{"role": "assistant", "content": "four"}], [{"role": "assistant", "content": "5"}]],
        "completion_ids": [[5, 6], [5, 6]],
        "finish_reason": ["stop", "length"],
        "ground_truth": ["4", "4"],
        "level": [3, None],
    }


def test_a_function_can_ask_for_strings(function, episode, capfd):
    with function(RECORD, reward_input="text") as environments:
        environments.score([episode("four")])
    arguments = json.loads(capfd.readouterr().out)
    assert (arguments["prompts"], arguments["completions"]) == (["2 + 2?"], ["four"])


def test_an_async_function_keeps_its_state_and_its_loop(function, episode):
    source = """
        import asyncio
        loops = []
        async def reward(completions, bonus=10):
            loops.append(asyncio.get_running_loop())
            return [bonus + loops.count(loops[0])]
    """
    with function(source) as environments:
        assert [environments.score([episode()]) for _ in range(2)] == [[11], [12]]


def test_a_file_imports_its_neighbours_and_its_open_files_are_flushed(function, python_file, episode, tmp_path):
    python_file("PRIZE = 7", "neighbour.py")
    source = """
        from neighbour import PRIZE
        log = open(__file__ + ".log", "w")
        def reward(prompts, completions):
            log.write("called")
            return [PRIZE]
    """
    with function(source) as environments:
        assert environments.score([episode()]) == [7]
    assert (tmp_path / "mine.py.log").read_text() == "called"


def test_a_dotted_path_is_found_where_the_driver_would_find_it(python_file, episode, monkeypatch):
    monkeypatch.syspath_prepend(python_file("def reward(completions): return [2]", "my_rewards.py").parent)
    with start(reward_function="my_rewards.reward") as environments:
        assert environments.score([episode()]) == [2]


def test_several_workers_never_part_a_prompts_samples(function, episode):
    if len(psutil.Process().cpu_affinity()) < 2:
        pytest.skip("needs two cores")
    with function("def reward(n): return [10 * len(n) + i for i in n]", num_workers=2) as environments:
        episodes = [episode(line=line, n=n) for n, line in enumerate([1, 1, 1, 2])]
        assert environments.score(episodes) == [30, 31, 32, 13]


@pytest.mark.parametrize(
    ("code", "rewards"),
    [
        ("(True, 2)", [1, 2]),
        ("np.array([0.5, np.nan])", [0.5, None]),
        ("[np.float32(0.5), np.bool_(False)]", [0.5, 0]),
        ("(n for n in (1, 2))", [1, 2]),
        ("[None, float('-inf')]", [None, None]),
    ],
)
def test_rewards_are_plain_floats_or_failures(returning, code, rewards):
    result = returning(code)
    assert result == rewards
    assert {type(reward) for reward in result} <= {float, type(None)}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("[1]", "returned 1 rewards for 2 completions"),
        ("[1, 2, 3]", "returned 3 rewards for 2 completions"),
        ("None", "returned None as its rewards; return a list"),
        ("1.0", "returned 1.0 as its rewards"),
        ("{0: 1, 1: 1}", "as its rewards"),
        ("[1, '1']", r"returned '1' as the reward of a reply to rows\.jsonl:2"),
        ("np.ones((2, 2))", r"returned \[1\.0, 1\.0\] as the reward"),
        (
            "1 / 0",
            r"raised ZeroDivisionError: division by zero at \S+mine\.py:3; return None for what cannot be scored",
        ),
        ("sys.exit(1)", r"raised SystemExit: 1 at \S+mine\.py:3"),
        ("{}['x' * 10**6]", r"raised KeyError.* at \S+mine\.py:3"),
    ],
)
def test_a_mistake_in_a_function_is_a_short_message(returning, code, message):
    with pytest.raises(UserError, match=rf"env\.mine\.reward_function=\S+mine\.py:reward .*{message}") as caught:
        returning(code)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    ("code", "advised"),
    [
        ("[].strip()", True),
        ("float([])", True),
        ("(_ for _ in ()).throw(ConnectionError('list'))", False),
        ("{}[1]", False),
    ],
)
def test_strings_are_advised_only_if_a_list_was_used_as_one(returning, code, advised):
    with pytest.raises(UserError) as caught:
        returning(code)
    assert ("reward_input=text" in str(caught.value)) == advised


def test_a_missing_column_is_named_with_those_there_are(function, episode):
    with (
        function("def reward(completions, solution, **kwargs): ...") as environments,
        pytest.raises(UserError, match=r"takes `solution`.*ground_truth"),
    ):
        environments.score([episode()])


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("reward_function", "import no_such_module\nreward = 1", r"ModuleNotFoundError.*mine\.py:1"),
        ("reward_function", "class reward: ...", r"not a function.*class_path"),
        ("class_path", "def reward(): ...", r"not a class.*reward_function"),
        ("class_path", ENVIRONMENT.replace("Mine", "reward"), r"KeyError: 'prize' at \S+:5.*env\.mine\.cfg"),
    ],
    ids=["import", "class as function", "function as class", "constructor"],
)
def test_code_that_cannot_start_fails_at_once_and_leaves_no_process(python_file, key, source, message):
    before = set(psutil.Process().children())
    with pytest.raises(UserError, match=message):
        start(**{key: f"{python_file(source)}:reward"})
    assert set(psutil.Process().children()) <= before


def test_a_function_that_hangs_is_killed_and_its_batch_fails(function, episode, caplog):
    source = "import time\ndef reward(wait):\n    time.sleep(wait[0])\n    return [1] * len(wait)"
    with function(source, timeout_seconds=1) as environments:
        assert environments.score([episode(wait=600)] * 2) == [None, None]
        assert environments.score([episode(wait=0)] * 2) == [1, 1]
    assert "env.mine could not score 2 replies: the scorer took over 1 s" in caplog.text


def test_a_function_that_dies_every_time_ends_the_run(function, episode):
    with function("import os\ndef reward(): os._exit(5)") as environments:
        assert [environments.score([episode()]) for _ in range(2)] == [[None], [None]]
        with pytest.raises(UserError, match="3 batches in a row: the scorer exited with status 5"):
            environments.score([episode()])


def test_a_function_that_scores_nothing_three_times_in_a_row_ends_the_run(function, episode):
    with function("def reward(n): return n") as environments:
        for batch in ([None], [None], [None, 0], [None], [None]):
            assert environments.score([episode(n=n) for n in batch]) == batch
        with pytest.raises(UserError, match="3 batches in a row: every reward was None"):
            environments.score([episode(n=None)])


def test_groups_that_are_scored_apart_are_reported_once_and_in_their_order(python_file, episode, caplog):
    source = "import time\ndef reward(wait):\n    time.sleep(wait[0])\n    return [None]"
    part = {"name": "own", "reward_function": f"{python_file(source)}:reward", "timeout_seconds": 0.5}

    def rollout(*waits):
        tally = FailureTally()
        for group, wait in reversed(list(enumerate(waits))):
            with tally.collecting(group):
                environments.score([episode(wait=wait, line=group + 1)])
        tally.conclude()

    with start(reward_functions=[part]) as environments:
        rollout(0, 0)
        assert ["a reply to rows.jsonl:1," in line for line in caplog.messages] == [True]
        rollout(0)
        with pytest.raises(UserError, match="3 batches in a row: the scorer took over"):
            rollout(600, 600, 0)
    assert ["could not score 2 replies" in line for line in caplog.messages[1:]] == [True]


def test_an_environment_gets_its_cfg_and_its_own_copy_of_each_row(python_file, episode):
    with start(class_path=f"{python_file(ENVIRONMENT)}:Mine", cfg={"prize": 3}) as environments:
        assert environments.score([episode("4")] * 2 + [episode("5")]) == [3, 3, 0]
        with pytest.raises(UserError, match=r"asked for another turn on rows\.jsonl:8"):
            environments.score([episode("4"), episode("wait", line=8)])


def test_an_environment_written_as_a_ray_actor_with_tensors_runs_as_it_is(python_file, episode):
    source = """
        import ray, torch
        from nemo_rl.environments.interfaces import EnvironmentInterface, EnvironmentReturn

        @ray.remote(max_restarts=-1)
        class Mine(EnvironmentInterface):
            def step(self, message_log_batch, metadata):
                rewards = torch.tensor([0.5 + ray.is_initialized(), torch.nan])
                return EnvironmentReturn([], metadata, [], rewards, torch.ones(2), None)
    """
    with start(class_path=f"{python_file(source)}:Mine") as environments:
        assert environments.score([episode(), episode()]) == [0.5, None]


def test_the_example_prefers_short_right_answers(episode):
    example = Path(__file__).parents[2] / "examples/rewards/brevity.py"
    with start(reward_function=f"{example}:right_and_brief") as environments:
        assert environments.score([episode("It is 4."), episode("5"), episode("4", "four")]) == [0.998, 0, None]


def test_an_object_gets_every_turn_after_the_rows_prompt_as_its_completion(episode):
    roles = ["system", "user", "assistant", "user", "assistant", "tool", "assistant"]
    messages, seen = [{"role": role, "content": str(index)} for index, role in enumerate(roles)], []
    reward = ObjectName.of(lambda prompts, completions: seen.extend(prompts + completions) or [0], "<object>:reward")
    with start(reward_function=reward) as environments:
        environments.score([replace(episode(prompt=messages[1:4]), messages=messages)])
    assert seen == [messages[:4], messages[4:]]


def test_a_named_function_gets_trls_other_arguments_if_it_mentions_them(function, episode):
    with function("def reward(**kwargs): return [kwargs['trainer_state'].global_step]") as environments:
        with TrainerState(global_step=7).applied():
            assert environments.score([episode()]) == [7]
        assert environments.score([episode()]) == [0]
