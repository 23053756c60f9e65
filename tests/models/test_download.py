"""Against a stand-in for the Hub, or for a mirror of it, on loopback, which serves files by name and lists none."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from nemo_rl.errors import UnavailableError, UserError
from nemo_rl.models.loading import model_folder, require_weights_on_hub
from nemo_rl.models.source import locate

COMMIT = "a" * 40
CONFIGS = {"config.json": b"{}", "generation_config.json": b'{"eos_token_id": 2}'}
WHOLE = {"model.safetensors": b"whole"}
SHARDED = {
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": b"first",
    "2.safetensors": b"second",
}
PICKLED = {
    "pytorch_model.bin.index.json": json.dumps({"weight_map": {"a": "1.bin"}}).encode(),
    "1.bin": b"first",
}


@pytest.fixture(params=["mirror", "hub"])
def served(request, monkeypatch, tmp_path):
    """Each file's bytes, or the status with which it is refused. Any other gets a 404, which only the Hub explains."""
    files = dict(CONFIGS)

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            answer = files.get(self.path.rpartition("/")[2], 404) if "/resolve/" in self.path else 404
            status, body = (answer, b"") if isinstance(answer, int) else (200, answer)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 200:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
            elif status == 404 and request.param == "hub":
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield files
    server.shutdown()
    server.server_close()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("weights", [WHOLE, SHARDED, PICKLED, {"pytorch_model.bin": b"whole"}])
def test_weights_are_fetched_only_when_asked_for_and_then_need_no_hub(served, weights):
    served |= weights
    assert contents(model_folder("owner/model", weights=False)) == CONFIGS
    assert contents(model_folder("owner/model")) == CONFIGS | weights
    served |= dict.fromkeys(served, 503)
    assert contents(model_folder("owner/model")) == CONFIGS | weights


@pytest.mark.parametrize(
    ("weights", "file", "status"),
    [
        (WHOLE, "config.json", 503),
        (WHOLE, "generation_config.json", 403),
        (WHOLE, "model.safetensors", 403),
        (SHARDED, "2.safetensors", 404),
    ],
)
def test_a_file_that_cannot_be_fetched_is_named_with_the_cause(served, weights, file, status):
    served |= weights | {file: status}
    with pytest.raises(UnavailableError, match=f"its {file} could not be fetched .*{status}"):
        model_folder("owner/model")


def test_bin_files_are_not_fetched_beside_safetensors(served):
    served |= SHARDED | PICKLED
    assert contents(model_folder("owner/model")) == CONFIGS | SHARDED


def test_the_code_that_a_config_names_is_fetched_with_what_it_imports(served):
    named = {"auto_map": {"AutoConfig": "mine.Config", "AutoModel": "owner/other--theirs.Model"}}
    code = {"config.json": json.dumps(named).encode(), "mine.py": b"from .parts import x", "parts.py": b"import os"}
    served |= code | {"theirs.py": b""}
    assert contents(model_folder("owner/model", weights=False)) == CONFIGS | code


def test_a_cached_config_with_the_hub_away_is_not_taken_for_a_model_without_weights(served):
    model_folder("owner/model", weights=False)
    served["config.json"] = 503
    with pytest.raises(UnavailableError, match=r"its model\.safetensors could not be fetched .*503"):
        model_folder("owner/model")


def test_a_model_that_has_no_weights_is_the_users_mistake(served):
    with pytest.raises(UserError, match=r"has neither model\.safetensors nor") as raised:
        model_folder("owner/model")
    assert not isinstance(raised.value, UnavailableError)


@pytest.mark.parametrize("weights", [WHOLE, SHARDED, PICKLED, {"model.safetensors": 503}])
def test_check_learns_that_there_are_no_weights_without_a_download(served, weights, tmp_path):
    with pytest.raises(UserError, match=r"key=owner/model has neither"):
        require_weights_on_hub("owner/model", "key")
    served |= weights
    require_weights_on_hub("owner/model", "key")
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("served", ["mirror"], indirect=True)
def test_a_mirror_that_lacks_the_model_is_not_taken_for_a_model_without_weights(served):
    served |= WHOLE
    model_folder("owner/model")
    served.clear()
    require_weights_on_hub("owner/model", "key")
    assert contents(model_folder("owner/model")) == CONFIGS | WHOLE


@pytest.mark.parametrize("beside", [{}, CONFIGS])
def test_an_adapter_is_fetched_with_its_tokenizer_and_then_found_in_the_cache(served, tiny_model, monkeypatch, beside):
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": tiny_model()}
    files = {"adapter_config.json": json.dumps(settings).encode(), "adapter_model.bin": b"weights"}
    files |= beside | {"tokenizer_config.json": b"{}", "chat_template.jinja": b"text"}
    served.clear(), served.update(files)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        source = locate("owner/adapter")
        assert contents(source.folder) == files and source.tokenizer == str(source.folder)
        assert source.lora.dim == 2 and str(model_folder("owner/adapter")) == tiny_model()
