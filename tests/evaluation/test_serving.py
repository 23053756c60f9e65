"""`nemo-rl serve`, from the command line to a client's replies and a signal."""

import contextlib
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import anthropic
import openai
import pytest
import torch
from peft import PeftModel

from nemo_rl.cli.main import main
from nemo_rl.errors import RunError
from nemo_rl.generation.engines.builtin import runner
from nemo_rl.generation.engines.builtin.engine import BuiltinEngine
from tests import tiny
from tests.evaluation.test_eval import train

ASKED = [{"role": "user", "content": "one"}]
KEY = "a-key-for-the-test"


@pytest.fixture
def serve(tmp_path, monkeypatch, capsys):
    """`serve(client, *arguments)` runs the command, calls `client` with its base URL, and then sends the signal."""
    monkeypatch.chdir(tmp_path)

    def serve(client, *arguments, then=signal.SIGTERM):
        ended, found = threading.Event(), SimpleNamespace(out="", err="")

        def read():
            out, err = capsys.readouterr()
            found.out, found.err = found.out + out, found.err + err

        def use():
            while not (url := re.search(r" at (http://127.0.0.1:\d+/v1)\n", found.out)):
                if ended.wait(0.05):
                    return None
                read()
            try:
                return client(url[1])
            finally:
                if then:
                    signal.pthread_kill(threading.main_thread().ident, then)

        with ThreadPoolExecutor() as pool:
            using = pool.submit(use)
            try:
                found.status = main(["serve", "--port", "0", *arguments, "cluster.device=cpu"])
            finally:
                ended.set()
        found.result = using.result()
        read()
        return found

    return serve


def ask(url, key="any", **options):
    with openai.OpenAI(base_url=url, api_key=key, max_retries=0) as client:
        options = {"messages": ASKED, "max_tokens": 12} | options
        return client.chat.completions.create(model="m", **options).choices[0].message.content


def greedy(model):
    prompt = torch.tensor([tiny.tokenizer().encode("<bos>u:one<eos>a:")])
    ids = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=12)[0, prompt.shape[1] :]
    return tiny.tokenizer().decode(ids, skip_special_tokens=True)


def test_each_protocol_gives_the_reply_of_transformers_and_a_requests_settings_hold(serve, tiny_model, monkeypatch):
    expected, samplers = greedy(tiny.plain(tiny_model())), []
    choose = runner.Runner._sampler
    monkeypatch.setattr(
        runner.Runner, "_sampler", lambda own, *rest: samplers.append(len(own._samplers)) or choose(own, *rest)
    )

    def client(url):
        gpt, claude = openai.OpenAI(base_url=url, api_key="any"), anthropic.Anthropic(base_url=url, api_key="any")
        assert ask(url) == ask(url, temperature=1, top_p=0) == ask(url, temperature=1e-40) == expected
        assert gpt.responses.create(model="m", input="one", max_output_tokens=12).output_text == expected
        assert claude.messages.create(model="m", messages=ASKED, max_tokens=12).content[0].text == expected
        assert claude.messages.count_tokens(model="m", messages=ASKED).input_tokens == len("^u:one$a:")
        drawn = [ask(url, temperature=1, **seed) for seed in ({}, {}, {"seed": 1}, {"seed": 1})]
        assert drawn[0] != drawn[1] and drawn[2] == drawn[3] != expected
        with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
            ask(url, messages=[{"role": "user", "content": "a" * 512}])
        for number in range(1, 21):
            gpt.chat.completions.create(model="m", messages=ASKED, max_tokens=1, temperature=1, top_p=1 / number)

    found = serve(client, tiny_model(), "generation.temperature=0")
    assert found.status == 0 and "The server has stopped" in found.out
    assert max(samplers) == runner._MOST_SAMPLERS


def test_a_lora_checkpoint_is_served_to_those_who_have_the_key(serve, tiny_model, monkeypatch):
    train(tiny_model(), "policy.dtensor_cfg.lora_cfg.enabled=true")
    assert main(["export", "saved/step_1", "adapter"]) == 0
    expected = greedy(PeftModel.from_pretrained(tiny.plain(tiny_model()), "adapter"))
    monkeypatch.setenv("SERVER_KEY", KEY)

    def client(url):
        with pytest.raises(openai.AuthenticationError):
            ask(url)
        return ask(url, KEY, temperature=0)

    found = serve(client, "saved/step_1", "--api-key-env", "SERVER_KEY", then=signal.SIGINT)
    assert found.status == 0 and KEY not in found.out + found.err
    assert found.result == expected != greedy(tiny.plain(tiny_model()))


def test_a_signal_ends_the_calls_under_way_and_the_engines_thread(serve, tiny_model, monkeypatch):
    step, working = BuiltinEngine.step, threading.Event()
    monkeypatch.setattr(BuiltinEngine, "step", lambda engine: working.set() or step(engine))

    with ThreadPoolExecutor() as pool:

        def client(url):
            waiting = pool.submit(ask, url, max_tokens=None)
            assert working.wait(60)
            return waiting

        found = serve(client, tiny_model(), "generation={ignore_eos:true,max_total_sequence_length:20000}")
    assert found.status == 0 and isinstance(found.result.exception(), openai.APIConnectionError)
    assert "nemo_rl generator" not in [thread.name for thread in threading.enumerate()]


def test_a_failed_engine_ends_the_server(serve, tiny_model, monkeypatch):
    monkeypatch.setattr(BuiltinEngine, "step", Mock(side_effect=RunError("the worker has died")))

    def client(url):
        with pytest.raises(openai.InternalServerError, match="the worker has died"):
            ask(url)

    found = serve(client, tiny_model(), then=None)
    assert found.status == 1 and "the worker has died" in found.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "clients need a key"),
        (["generation.endpoint.host=0.0.0.0"], "clients need a key"),
        (["--api-key-env", KEY], "is empty or not set"),
        (["--port", "70000"], "port=70000"),
        (["--port", "{taken}"], "cannot listen on"),
        (["eval.seed=1", "data.data_path=a.jsonl"], "does not read data.data_path, eval"),
        ([], "./absent"),
    ],
)
def test_a_mistake_is_refused_before_the_server_starts(serve, arguments, message):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as taken:
        found = serve(None, "./absent", *(word.format(taken=taken.getsockname()[1]) for word in arguments))
    assert found.status == 2 and message in found.err and KEY not in found.err
