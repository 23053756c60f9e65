"""Agents and tools in real processes, against the real endpoint and a generator whose replies are known."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.secrets import Secrets
from nemo_rl.data.examples import Prompt
from nemo_rl.environments import registry
from nemo_rl.environments.agents import pool
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.metrics import values
from nemo_rl.rollouts import stored
from nemo_rl.rollouts.episodes import EpisodeRunner
from tests.rollouts import users_agents
from tests.rollouts.test_multi_turn import EOS, TOKENIZER, Says, policy, prompt, shown

FILE = users_agents.__file__
COUNTS = ("agent_errors", "agent_timeouts", "agent_bad_requests", "reward_failures")


class Answers(Says):
    """Replies with `text(prompt)`, after `seconds`."""

    def __init__(self, text=lambda prompt: "ok", seconds=0):
        super().__init__()
        self.text, self.seconds, self.prompts, self.futures = text, seconds, [], []

    def submit(self, request, sampling):
        self.prompts.append(TOKENIZER.decode(request.prompt))
        ids, future = [*TOKENIZER.encode(self.text(self.prompts[-1])), EOS], Future()
        result = [Completion(ids, [-1.0] * len(ids), "stop")]
        future.set_running_or_notify_cancel()
        self.futures.append(future)
        threading.Timer(self.seconds, future.set_result, [result]).start()
        return future


@contextmanager
def player(generator=None, turns=1, length=2048, **config):
    """Yields a function that plays one episode for each row or prompt."""
    with (
        Environments({"mine": EnvConfig(**config)}, {"mine", "arithmetic"}) as environments,
        closing(EpisodeRunner(policy(length), generator or Answers(), environments, TOKENIZER, turns)) as runner,
    ):

        def play(*rows, samples=1):
            prompts = [row if isinstance(row, Prompt) else Prompt([], [], row, "mine", "rows.jsonl:1") for row in rows]
            return runner.sample(prompts, [range(samples)] * len(rows), Sampling())()

        yield play


def rewards(rollout):
    return [None if reward != reward else reward for reward in rollout.batch.samples["rewards"].tolist()]


def counts(rollout):
    return [values(rollout.metrics())[name] for name in COUNTS]


@pytest.fixture(scope="module")
def play():
    with player(agent=f"{FILE}:scripted", max_agent_calls=5) as play:
        yield play


def test_an_episode_is_one_sample_with_the_agents_reward_and_its_number_of_calls(play):
    rollout = play({"calls": 3, "reward": 0.5}, {"calls": 0, "reward": True}, prompt(env="arithmetic"))
    assert rewards(rollout) == [0.5, 1, 0] and rollout.batch.samples["turns"].tolist() == [3, 0, 1]
    assert shown(rollout) == "<bos>u:Q<eos>a:[ok<eos>ok<eos>ok<eos>]" and rollout.batch.trained[1] == 0
    assert rollout.records()[0]["content"] == ["Q", "ok", "ok", "ok"]


def test_named_parts_are_logged(play):
    metrics = values(play({"reward": {"reward": 2, "style": 3}}, {"reward": 4}).metrics())
    assert (metrics["reward"], metrics["reward/style"]) == (3, 3)


def test_each_failure_is_counted_and_leaves_the_other_episodes_alone(play, caplog):
    rows = [{"then": "raise"}, {"then": "exit"}, {"reward": "1"}, {"reward": None}, {"then": "bad request"}, {}]
    rollout = play(*rows, {"reward": float("inf")})
    assert rewards(rollout) == [None, None, None, None, 400, 1, None] and counts(rollout) == [5, 0, 1, 5]
    errors = [record.get("error", "") for record in rollout.records()]
    assert (
        "ValueError: no luck with <hidden-secret> at" in errors[0] and "returned '1', which is no reward" in errors[2]
    )
    assert "5 of 7 episodes failed; on rows.jsonl:1, the agent raised" in caplog.text and "bad request" in caplog.text


def test_calls_past_the_limit_are_refused(play):
    rollout = play({"calls": 7, "then": "count"})
    assert (rewards(rollout), counts(rollout), rollout.episodes[0].finish_reason) == ([5], [0, 0, 2, 0], "length")


def test_an_agent_that_changes_its_row_does_not_change_that_of_its_group(play):
    assert rewards(play({"then": "append", "messages": []}, samples=16)) == [1] * 16


def test_an_agent_that_goes_on_after_a_history_was_too_long_is_not_truncated(play):
    rollout = play({"then": "too long", "after": 0}, {"then": "too long", "after": 1})
    assert [episode.finish_reason for episode in rollout.episodes] == ["length", "stop"] and counts(rollout)[2] == 2


def test_a_key_dies_with_its_episode(play):
    assert [rewards(play({"then": "old key"})) for _ in range(2)] == [[200], [401]]


def test_a_rollout_with_trees_comes_back_from_a_checkpoint(play, tmp_path):
    rollout = play({"calls": 2}, {"then": "raise"})
    stored.write(tmp_path, 2, 1, {}, rollout)
    ((_, _, read),) = stored.read(tmp_path, {}, Secrets())
    assert json.dumps(read.records()) == json.dumps(rollout.records())
    assert read.answers([Prompt([], [], {}, "mine", "rows.jsonl:1")] * 2)
    assert not read.answers([Prompt([], [], {}, "mine", "rows.jsonl:2")] * 2)


def test_a_process_that_dies_is_replaced_and_three_batches_of_failures_end_the_run():
    with player(agent=f"{FILE}:scripted") as play:
        assert "exited with status 3" in play({"then": "die"}).episodes[0].error
        assert rewards(play({})) == [1]
        for _ in range(2):
            play({"then": "raise"})
        with pytest.raises(UserError, match=r"every episode has failed in 3 batches in a row.*no luck"):
            play({"then": "raise"})


def test_an_agent_that_hangs_is_timed_out_and_its_process_is_ended():
    with player(agent=f"{FILE}:scripted", timeout_seconds=1) as play:
        rollout = play({"then": "hang"}, {"then": "pid"})
        (failed, pid) = rewards(rollout)
        assert failed is None and counts(rollout) == [0, 1, 0, 1]
        while psutil.pid_exists(int(pid)):  # pytest's timeout bounds this
            time.sleep(0.1)
        assert rewards(play({})) == [1]


def test_what_an_agent_raises_after_its_timeout_is_not_printed(capfd):
    with player(agent=f"{FILE}:late", timeout_seconds=0.25) as play:
        for _ in range(2):  # the first one raises while the second is played
            assert counts(play({})) == [0, 1, 0, 1]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(("agent", "timeout", "reward"), [("blocks", 0.25, None), ("forks", 600, 1)])
def test_closing_waits_neither_for_a_blocked_loop_nor_for_a_fork(monkeypatch, agent, timeout, reward):
    monkeypatch.setattr(pool, "_STOP_S", 3600)  # pytest's timeout bounds this
    with player(agent=f"{FILE}:{agent}", timeout_seconds=timeout) as play:
        assert rewards(play({})) == [reward]


def test_an_async_agent_that_hangs_is_cancelled():
    with player(agent=f"{FILE}:never_ends", timeout_seconds=0.5) as play:
        assert rewards(play({"seconds": 3600}, {"seconds": 0})) == [None, 1]


def test_waiting_for_the_model_does_not_count_towards_the_timeout():
    with player(Answers(seconds=3), agent=f"{FILE}:scripted", timeout_seconds=2) as play:
        assert rewards(play({})) == [1]


@pytest.mark.parametrize("calls", [0, 1])
def test_a_reply_that_the_agent_did_not_wait_for_is_finished_but_not_trained_on(calls, tmp_path):
    model = Answers(lambda prompt: (tmp_path / "arrived").touch() or f"reply {len(model.prompts)}", seconds=1)
    with player(model, agent=f"{FILE}:gives_up") as play:
        rollout = play({"arrived": str(tmp_path / "arrived"), "calls": calls})
        assert len(model.futures) == 1 + calls and all(future.done() for future in model.futures)
    assert rollout.batch.samples["turns"].item() == calls and rollout.episodes[0].reply == "reply 2" * calls


def test_a_failure_of_the_engine_ends_the_run_and_is_not_blamed_on_the_agent():
    def broken(prompt):
        raise RunError("the engine has died")

    with player(Answers(broken), agent=f"{FILE}:scripted") as play, pytest.raises(RunError, match="engine has died"):
        play({})


def test_a_reward_function_adds_to_what_the_agent_returns():
    with player(agent=f"{FILE}:scripted", reward_function=f"{FILE}:turns") as play:
        assert rewards(play({"calls": 2, "reward": 0.5}, {"reward": None}, {"then": "raise"})) == [3.5, 2, None]


@pytest.mark.parametrize("command", [[sys.executable, FILE, "play"], f"cd / && {sys.executable} {FILE} play"])
def test_a_program_gets_the_episode_in_its_environment_and_prints_its_reward(command, tmp_path):
    with player(agent_command=command) as play:
        rollout = play(
            {"calls": 2, "reward": 3, "text": f"$(touch {tmp_path}/ran)"}, {"then": "raise"}, {"reward": "x"}
        )
    assert rewards(rollout) == [3, None, None] and rollout.batch.samples["turns"].tolist() == [2, 1, 1]
    assert "exited with status 1" in rollout.episodes[1].error and "no luck" in rollout.episodes[1].error
    assert not (tmp_path / "ran").exists()


def test_a_program_gets_strict_json_and_may_itself_run_a_command_that_does_not_exist(tmp_path):
    with player(agent_command=f"cat > {tmp_path}/row; sh -c no-such-program") as play:
        assert "exited with status 127" in play({"score": float("nan"), "image": b"\xff"}).episodes[0].error
    assert json.loads((tmp_path / "row").read_text()) == {"score": None, "image": "/w=="}


def test_a_program_that_hangs_is_killed_with_its_children(tmp_path):
    with player(agent_command=f"sleep 3600 & echo $! > {tmp_path}/pid; wait", timeout_seconds=1) as play:
        assert counts(play({})) == [0, 1, 0, 1]
        pid = int((tmp_path / "pid").read_text())
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie":
            time.sleep(0.1)


def test_a_daemon_that_a_program_leaves_behind_ends_with_the_run(tmp_path):
    daemon = f"setsid sh -c 'echo $$ > {tmp_path}/pid; exec sleep 3600' &"
    with player(agent_command=f"{daemon} until [ -s {tmp_path}/pid ]; do sleep 0.01; done; echo 1") as play:
        assert rewards(play({})) == [1]
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(int((tmp_path / "pid").read_text())).status() != "zombie":  # pytest's timeout bounds this
            time.sleep(0.1)


def calling(*calls):
    """A model that makes these calls at once, and then repeats what it was told."""
    text = "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)
    return Answers(lambda prompt: "Done" if "<tool_response>" in prompt.partition("<eos>a:")[2] else text)


def results(rollout):
    return [message["content"] for message in rollout.episodes[0].messages if message["role"] == "tool"]


SCORED = {"reward_function": f"{FILE}:turns"}


def test_the_model_gets_each_tools_result_or_its_error():
    calls = [("add", {"a": "2", "b": 3}), ("add", {"b": 3}), ("fail", {"why": "x"}), ("sub", {}), ("stall", {})]
    tools, model = [f"{FILE}:{name}" for name in ("add", "fail", "stall")], calling(*calls)
    with player(model, tools=tools, timeout_seconds=1, **SCORED) as play:
        rollout = play(prompt())
    assert results(rollout) == [
        "5",
        "Error: a: Missing required argument",
        "Error: KeyError: 'x'",
        "Error: there is no tool `sub`; use add, fail, stall",
        "Error: the tool took over 1 seconds",
    ]
    assert '"name": "add", "description": "Adds two numbers."' in model.prompts[0] and "title" not in model.prompts[0]
    assert (rewards(rollout), values(rollout.metrics())["tool_errors"]) == ([8], 4)
    assert not rollout.batch.has_trees and shown(rollout).endswith("a:[Done<eos>]")
    assert rollout.records()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 2, "b": 3}


def test_a_secret_in_a_tools_error_reaches_neither_the_model_nor_the_samples(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", secret := "Zq81hTr5mW02xLp7")
    Secrets()
    model = calling(("search", {}))
    with player(model, tools=[f"{FILE}:search"], **SCORED) as play:
        records = play(prompt()).records()
    assert "403 for /search?key=" in model.prompts[1] and secret not in json.dumps([records, model.prompts])


@pytest.mark.parametrize(("limits", "turns"), [({"turns": 3}, 3), ({"max_agent_calls": 2}, 2), ({"length": 620}, None)])
def test_a_model_that_never_stops_calling_is_cut_short_and_scored(limits, turns):
    model = Answers(lambda prompt: '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>')
    with player(model, tools=[f"{FILE}:add"], **limits, **SCORED) as play:
        rollout = play(prompt())
    made = rollout.batch.samples["turns"].item()
    assert (
        made == (turns or made) < 9 and rewards(rollout) == [2 * made] and rollout.episodes[0].finish_reason == "length"
    )


def test_tools_come_from_mcp_servers_on_a_pipe_and_over_http():
    server = {"command": sys.executable, "args": [FILE, "mcp"], "env": {"GREETING": "Hi"}}
    model = calling(("greet", {"name": "x"}), ("greet", {}), ("add", {"a": 1}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, FILE, "mcp", str(port)], stderr=subprocess.PIPE) as over_http:
        try:
            with player(model, mcp_servers=[server], tools=[f"{FILE}:add"], **SCORED) as play:
                greeting, error, total = results(play(prompt()))
            assert (greeting, total) == ("Hi x", "2") and error.startswith("Error:") and "name" in error
            assert any(b"running on" in line for line in over_http.stderr)
            with player(model, mcp_servers=[f"http://127.0.0.1:{port}/mcp"], **SCORED) as play:
                assert results(play(prompt()))[0] == "Hello x"
        finally:
            over_http.kill()


def test_512_episodes_wait_for_a_tool_side_by_side():
    with player(calling(("meet", {})), tools=[f"{FILE}:meet"], **SCORED) as play:
        rollout = play(prompt(), samples=512)
    assert [episode.messages[2]["content"] for episode in rollout.episodes] == ["met"] * 512


def test_512_plain_agents_wait_side_by_side():
    with player(agent=f"{FILE}:meets") as play:
        assert rewards(play({}, samples=512)) == [1] * 512


@pytest.mark.parametrize("name", ["Meets", "AsyncMeets"])
def test_the_steps_of_a_class_wait_side_by_side(name):
    with player(turns=2, class_path=f"{FILE}:{name}", max_concurrency=32) as play:
        assert rewards(play(prompt(), samples=32)) == [2] * 32


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"agent": f"{FILE}:wants_more"}, "called by keyword with row, base_url, api_key, model, but: .*temperature"),
        ({"agent": f"{FILE}:Meets"}, "is not a function"),
        ({"agent_command": ["no-such-program"]}, "agent_command cannot be run: .*no-such-program"),
        ({"tools": [f"{FILE}:add"] * 2, **SCORED}, "two tools named `add`"),
        ({"tools": [f"{FILE}:KEYS"], **SCORED}, r"tools\.0=.* cannot be a tool"),
        ({"mcp_servers": ["no-such-program --stdio"], **SCORED}, r"mcp_servers\.0 did not list its tools"),
    ],
)
def test_a_mistake_in_the_recipe_ends_the_run_with_its_cause(config, message):
    with pytest.raises(UserError, match=rf"env\.mine.*{message}"), player(**config) as play:
        play({})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"agent": f"{FILE}:absent"}, "defines no `absent`"),
        ({"agent": f"{FILE}:scripted", "tools": [f"{FILE}:add"]}, "has both agent and tools"),
        ({"tools": [f"{FILE}:add"]}, "has tools and no reward"),
        ({"max_agent_calls": 3, **SCORED}, "max_agent_calls is for an agent or for tools"),
        ({"max_concurrency": 3, **SCORED}, "max_concurrency is for an agent, tools or a class_path"),
    ],
)
def test_check_finds_a_mistake_without_running_anything(config, message):
    (problem,) = registry.problems({"mine": EnvConfig(**config)}, {"mine"})
    assert message in problem
