"""Environments of verifiers, OpenEnv and NeMo Gym, in the worker environments that these tests build."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

import nemo_rl
from nemo_rl import env_vars
from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.cluster.venvs.catalogue import external_venv
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.origins import Origin
from nemo_rl.environments.agents.environment import ChatEnvironment
from nemo_rl.environments.agents.external.launch import with_own_rows
from nemo_rl.errors import UserError

pytestmark = pytest.mark.engines
HERE = Path(__file__).parent
TASKSET = {"taskset": {"id": "letter-count"}, "agent": {"harness": {"id": None}}}
PACKAGES = [str(HERE / "letter_count")]


@pytest.fixture(autouse=True)
def no_process_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STARTED_BY_TEST", mark := uuid.uuid4().hex)

    def started():
        marked = (own for own in psutil.process_iter(["environ"]) if mark in (own.info["environ"] or {}).values())
        return [own for own in marked if own.pid != os.getpid() and "resource_tracker" not in str(own.cmdline())]

    yield started
    psutil.wait_procs(started(), timeout=2)
    assert not started()


def printed(package, *words, **options):
    built = ensure(external_venv(package))
    variables = os.environ | built.variables | {"WANDB_ERROR_REPORTING": "false"}
    return subprocess.check_output([built.python, *words], text=True, env=variables, **options)


def trained(model, env, data, *, size=4):
    """Train for two steps, and return the run with its samples."""
    run = nemo_rl.train(
        {
            "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": size, "max_num_steps": 2},
            "loss_fn": {"reference_policy_kl_penalty": 0},
            "policy": {
                "model_name": model(max_position_embeddings=2048),
                "precision": "float32",
                "max_total_sequence_length": 2048,
                "generation": {"max_new_tokens": 8},
            },
            "cluster": {"device": "cpu"},
            "env": env,
            "data": data,
        }
    )
    for step in (1, 2):
        assert run.metrics["train/grad_norm"][step] > 0 and run.metrics["train/reward_failures"][step] == 0
        assert run.metrics["train/token_mult_prob_error"][step] < 1.001
    print({name: run.metrics[f"train/{name}"] for name in ("reward", "grad_norm", "token_mult_prob_error")})
    files = sorted(run.path.glob("train_data_step*.jsonl"))
    return run, [json.loads(line) for file in files for line in file.read_text().splitlines()]


def test_a_verifiers_taskset_trains_on_its_own_tasks(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LETTER_COUNT_LOG", str(log := tmp_path / "rewards.jsonl"))
    env = {"mine": {"verifiers": TASKSET, "packages": PACKAGES}}
    run, samples = trained(tiny_model, env, {"train": {"env_name": "mine"}}, size=2)
    theirs = sorted(map(json.loads, log.read_text().splitlines()))
    assert sorted([own["content"][0], own["content"][1].strip(), own["rewards"]] for own in samples) == theirs
    assert len(theirs) == 8 and sum(run.metrics["train/reward/bonus"].values()) == (0 + 1 + 2 + 3) / 8 / 2


REPLAY = """
import json, sys
from models import EchoAction
from server.echo_environment import EchoEnvironment
(environment := EchoEnvironment()).reset()
print([sum(environment.step(EchoAction(message=text.strip())).reward for text in own) for own in json.load(sys.stdin)])
"""


def test_the_environment_that_openenv_scaffolds_trains_on_seeds(tiny_model):
    # A folder's worker environment is found by its path, so a lasting one is built only once.
    folder = env_vars.venv_dir() / "openenv-0.10.0-scaffold"
    if not (folder / "echo").is_dir():
        printed("openenv", "-m", "openenv.cli.__main__", "init", "echo", "--output-dir", str(folder))
    env = {"mine": {"openenv": {"path": str(folder / "echo")}, "max_agent_calls": 2}}
    run, samples = trained(tiny_model, env, {"train": {"env_name": "mine", "max_samples": 4}})
    replies = json.dumps([sample["content"][2::2] for sample in samples])
    theirs = json.loads(printed("openenv", "-c", REPLAY, input=replies, cwd=folder / "echo"))
    assert [sample["rewards"] for sample in samples] == pytest.approx(theirs, abs=1e-6) and len(theirs) == 16
    assert run.metrics["train/mean_turns"] == {1: 2, 2: 2}


VERIFY = """
import json, sys
from resources_servers.format_verification.app import FormatVerificationResourcesServer as Server
print([Server._verify_regex(*own)[0] for own in json.load(sys.stdin)])
"""


@pytest.mark.nightly
def test_an_environment_that_nemo_gym_ships_trains_from_nemo_rls_keys(tiny_model, tmp_path):
    verifiers = {f"Use one of {own}.": {"type": "regex", "verify_regex": [f"[{own}]"]} for own in ("a-z", "A-Z")}
    verifiers |= {f"Use any of {own}.": {"type": "regex", "verify_regex": [f"[{own}]"]} for own in ("a-z", "0-9A-M")}
    rows = [
        {"responses_create_params": {"input": [{"role": "user", "content": prompt}]}, "verifier": verifier}
        for prompt, verifier in verifiers.items()
    ]
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    paths = [
        "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml",
        "resources_servers/format_verification/configs/freeform_formatting.yaml",
    ]
    default = {"dataset_name": "NemoGymDataset", "env_name": "nemo_gym", "processor": "nemo_gym_data_processor"}
    env = {"should_use_nemo_gym": True, "nemo_gym": {"config_paths": paths}}
    _, samples = trained(tiny_model, env, {"default": default, "train": {"data_path": "rows.jsonl"}})
    replies = json.dumps([[sample["content"][1], verifiers[sample["content"][0]]] for sample in samples])
    theirs = json.loads(printed("nemo_gym", "-c", VERIFY, input=replies))
    assert [sample["rewards"] for sample in samples] == theirs and len(theirs) == 16 and set(theirs) == {0, 1}


@pytest.mark.nightly
def test_openenvs_seeds_validate_resume_and_evaluate(tiny_model):
    env = {"mine": {"openenv": {"path": str(HERE / "calculator")}}}
    model = {"model_name": tiny_model(), "max_total_sequence_length": 512}
    recipe = {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "val_at_end": True},
        "policy": model | {"generation": {"max_new_tokens": 2}},
        "checkpointing": {"enabled": True},
        "cluster": {"device": "cpu"},
        "data": {"default": {"env_name": "mine", "max_samples": 4}, "validation": {"max_samples": 1}},
        "env": env,
    }
    nemo_rl.train(recipe, "grpo.max_num_steps=1")
    run = nemo_rl.train(recipe, "grpo.max_num_steps=2")

    def prompts(pattern):
        lines = [line for file in run.path.glob(pattern) for line in file.read_text().splitlines()]
        return {json.loads(json.loads(line)["content"][0])["task"] for line in lines}

    assert prompts("train_data_step*") == {f"Reach {seed}." for seed in range(4)}
    assert prompts("val_data_step*") == {"Reach 1000000000."}
    generation = {"model_name": tiny_model(), "max_new_tokens": 2}
    data = {"env_name": "mine", "max_samples": 3}
    results = nemo_rl.evaluate({"generation": generation, "cluster": {"device": "cpu"}, "data": data, "env": env})
    assert (results["prompts"], results["failed_scores"]) == (3, 0)


@pytest.mark.nightly
def test_nemo_gyms_own_datasets_are_rows_and_its_tools_keep_each_episodes_state():
    name = "example_session_state_mgmt"
    keys = {"nemo_gym": {"config_paths": [f"resources_servers/{name}/configs/{name}.yaml"]}}
    data = with_own_rows(DataConfig(train={"env_name": "mine", "split": "example"}), {"mine": EnvConfig(**keys)})
    [rows] = Origin(data.train, "data.train").open()
    row = rows[0] | {"initial_count": 3, "expected_count": 7}
    with playing(**keys) as play:
        played = play(*((row, [("increment_counter", {"count": count}), "Done."]) for count in (4, 1, 4)))
    assert len(rows) == 5 and [outcome.value for outcome, _ in played] == [{"reward": own} for own in (1, 0, 1)]


class Scripted(BaseHTTPRequestHandler):
    """Stands for the endpoint. Each key has a list of replies: a text, a (tool, arguments) or an error's code."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"].removeprefix("Bearer ")
        self.server.requests.setdefault(key, []).append(request)
        reply = self.server.scripts[key].pop(0)
        message = {"role": "assistant", "content": reply}
        if isinstance(reply, tuple):
            function = {"name": reply[0], "arguments": json.dumps(reply[1])}
            call = {"index": 0, "id": "c", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        refused = reply in ("max_agent_calls", "context_length_exceeded")
        streams = bool(request.get("stream")) and not refused
        choice = {"index": 0, "delta" if streams else "message": message, "finish_reason": "stop"}
        body = {"id": "r", "object": "chat.completion" + ".chunk" * streams, "created": 1, "model": "m"}
        text = json.dumps({"error": {"message": "No.", "code": reply}} if refused else body | {"choices": [choice]})
        self.send_response(400 if refused else 200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {text}\n\ndata: [DONE]\n\n" if streams else text).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def playing(**keys):
    """Give a function that plays (row, script) pairs side by side, and returns each one's outcome and requests."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server,
        contextlib.closing(ChatEnvironment("env.mine", EnvConfig(**keys), None)) as environment,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def play(*episodes):
            server.requests, server.scripts = {}, {f"key{n}": list(own) for n, (_, own) in enumerate(episodes)}
            given = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m"}
            calls = [environment.pool.submit(row=own[0], api_key=f"key{n}", **given) for n, own in enumerate(episodes)]
            return [(call.outcome.result(300), server.requests.get(f"key{n}")) for n, call in enumerate(calls)]

        yield play
        server.shutdown()


@pytest.mark.nightly
def test_verifiers_runs_its_tools_and_a_failed_reward_is_no_zero():
    config, row = TASKSET | {"taskset": {"id": "letter-count", "with_tool": True}}, {"prompt": "Go.", "bonus": 1}
    shout = ("text_shout", {"text": "hi"})
    with playing(verifiers=config, packages=PACKAGES) as play:
        (used, requests), (cut, _), (crashed, _) = play(
            (row, [shout, "abc"]), (row, [shout, "max_agent_calls"]), (row, ["crash"])
        )
    assert used.value == {"letters": 1 + 2 + 3, "bonus": 1, "reward": 5} and "HI" in str(requests[1]["messages"][-1])
    assert cut.value == {"letters": 0, "bonus": 1, "reward": 2}
    assert crashed.value is None and "the reward has a bug" in crashed.error and not crashed.fatal


@pytest.mark.nightly
def test_verifiers_mistakes_name_their_keys():
    for config, message in (
        ({"taskset": {"id": "letter-count"}}, r"`bash` harness runs the model's commands.*agent\.runtime\.type"),
        ({"taskset": {"id": "absent"}}, r"No module named 'absent'.*env\.mine\.packages"),
        ({"taskset": {"id": "letter-count", "tool": 1}}, r"env\.mine\.verifiers\.taskset\.tool: Extra inputs"),
    ):
        with pytest.raises(UserError, match=message), playing(verifiers=config, packages=PACKAGES):
            pass
    with playing(verifiers=TASKSET | {"id": "best-of-n", "n": 2}, packages=PACKAGES) as play:
        [(outcome, _)] = play(({"prompt": "Go.", "bonus": 1}, ["a", "b"]))
    assert outcome.fatal and "only one run of one trainable agent" in outcome.error


@pytest.mark.nightly
@pytest.mark.parametrize(("reward", "expected"), [("sum", [3 + 9, 2, 0, -1 + 4]), ("last", [9, 2, 0, 4])])
def test_openenvs_tools_are_the_models_and_episodes_wait_for_the_one_session(reward, expected):
    config = {"path": str(HERE / "calculator"), "reset": {"verb": "Make"}, "invalid_action_reward": -1}
    with playing(openenv=config | {"reward": reward}) as play:
        played = play(
            ({"seed": 9}, [("add", {"a": 1, "b": 2}), ("add", {"a": 4, "b": 5})]),
            ({"seed": 7}, [("add", {"a": 1, "b": 1}), "context_length_exceeded"]),
            ({"seed": 7}, ["I give up."]),
            ({"seed": 4}, [("add", [2, 2]), ("add", {"a": 2, "b": 2})]),
        )
    assert [outcome.value for outcome, _ in played] == expected
    request = played[0][1][1]
    assert (
        request["tools"][0]["function"]["name"] == "add" and request["messages"][0]["content"] == '{"task": "Make 9."}'
    )
    assert request["messages"][2]["role"] == "tool" and '"3"' in request["messages"][2]["content"]


@pytest.mark.nightly
def test_nemo_gym_has_a_ray_of_its_own_on_loopback_and_never_trains_on_a_judge(monkeypatch, no_process_is_left):
    monkeypatch.chdir(HERE / "gym")
    monkeypatch.setenv("RAY_ADDRESS", "the run's own cluster")  # Ray would fail on this, if it were given it.

    def row(do):
        return {"responses_create_params": {"input": "Go."}, "do": do}

    with playing(nemo_gym={"config_paths": ["on_ray.yaml"]}) as play:
        assert not [own for own in no_process_is_left() if own.name() == "raylet"]
        played = play((row("count"), ["abc"]), (row("count"), ["abcde"]), (row("count"), ["max_agent_calls"]))
        assert [outcome.value for outcome, _ in played] == [{"reward": 3}, {"reward": 5}, {"reward": 0}]
        assert [own for own in no_process_is_left() if own.name() == "raylet"]
        sockets = [each for own in no_process_is_left() for each in own.net_connections()]
        listening = {own.laddr.ip.removeprefix("::ffff:") for own in sockets if own.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        [(died, _)] = play((row("die"), ["a"]))
        assert "lost its process" in died.error and not died.fatal
        [(judged, requests)] = play((row("judge"), ["a"]))
        assert judged.fatal and "outside an episode" in judged.error and len(requests) == 1


@pytest.mark.nightly
def test_openenv_plays_on_a_running_server_and_its_old_name_replaces_nothing():
    built = ensure(external_venv("openenv", ["openenv-core"]))
    assert not list(Path(built.python).parents[1].glob("lib/*/site-packages/openenv_core-*"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [built.python, "-m", "uvicorn", "server.app:app", "--fd", str(listener.fileno())]
        with subprocess.Popen(command, cwd=HERE / "calculator", pass_fds=[listener.fileno()]) as server:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
                with playing(openenv={"url": url}, packages=["openenv-core"]) as play:
                    played = play(*(({"seed": 1 + b}, [("add", {"a": 1, "b": b})]) for b in (1, 2)))
            finally:
                server.kill()
    assert [outcome.value for outcome, _ in played] == [2, 3]
