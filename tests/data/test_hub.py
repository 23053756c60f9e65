"""Against a stand-in for the Hub on loopback, whose answer depends on the repository's name."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import huggingface_hub
import pytest

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.errors import UnavailableError, UserError

ANSWERS = {"absent": (404, "RepoNotFound"), "gated": (403, "GatedRepo"), "served": (404, "EntryNotFound")}


@pytest.fixture(autouse=True)
def requests(monkeypatch, tmp_path):
    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "agent-harnesses" not in self.path:  # The client asks for this once, whatever it is told to fetch.
                seen.append(self.path)
            status, code = next((answer for name, answer in ANSWERS.items() if name in self.path), (503, "Down"))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    yield seen
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["gsm8k", "APPS", "owner/down"])
def test_an_unreachable_dataset_fails_after_one_request(read, requests, name):
    with pytest.raises(UnavailableError, match=r"set data\.train\.data_path to a local copy"):
        read(None, dataset_name=name)
    assert len(requests) == 1


def test_an_unreachable_tokenizer_fails_after_one_request(requests):
    with pytest.raises(UnavailableError, match=r"policy\.model_name=owner/down .*cannot be reached"):
        load_tokenizer(PolicyConfig(model_name="owner/down"))
    assert len(requests) == 1


def test_a_cached_tokenizer_needs_no_hub(tmp_path, write, tokenizer):
    write("a" * 40, "hub/models--owner--down/refs/main")
    write('{"model_type": "llama"}', f"hub/models--owner--down/snapshots/{'a' * 40}/config.json")
    tokenizer.save_pretrained(tmp_path / "hub/models--owner--down/snapshots" / ("a" * 40))
    assert load_tokenizer(PolicyConfig(model_name="owner/down")).encode("Q") == tokenizer.encode("Q")


def test_cached_files_of_a_dataset_need_no_hub(write, read):
    write("a" * 40, "hub/datasets--codeparrot--apps/refs/main")
    row = {"question": "Q", "solutions": '["pass"]', "input_output": ""}
    write([row], f"hub/datasets--codeparrot--apps/snapshots/{'a' * 40}/train.jsonl")
    assert read(None, "conversation", dataset_name="APPS")[0][1] == "a:```python\npass\n```"


@pytest.mark.parametrize(
    ("name", "message"),
    [("owner/absent", "nor a model on the Hub"), ("owner/gated", "is gated"), ("/no/such/folder", "nor a Hub name")],
)
def test_a_model_that_cannot_be_had_is_the_users_mistake(name, message):
    with pytest.raises(UserError, match=message) as raised:
        load_tokenizer(PolicyConfig(model_name=name))
    assert not isinstance(raised.value, UnavailableError)


def test_a_hub_dataset_gives_the_split_for_its_role(read, monkeypatch):
    def load_dataset(name, subset):
        rows = {split: [{"input": f"{name} {subset}", "output": split}] for split in ("train", "test")}
        return datasets.DatasetDict({split: datasets.Dataset.from_list(rows[split]) for split in rows})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/served", subset="main") == [("u:owner/served main", "train")]
    assert read("owner/served", role="validation") == [("u:owner/served None", "test")]
    with pytest.raises(UserError, match=r"no dev split; set data.train.split to one of \['train', 'test'\]"):
        read("owner/served", split="dev")
