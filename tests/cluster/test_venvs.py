"""Worker environments, built for real from small local packages."""

import os
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from packaging import markers

from nemo_rl.cluster.start import start_cluster
from nemo_rl.cluster.venvs import catalogue
from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.cluster.venvs.catalogue import Venv, venv
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError, UserError
from tests.cluster.probes import Probe
from tools.pins import TARGETS

# A build back end that needs nothing from an index.
BACKEND = """
import os, zipfile

def build_editable(folder, *_, **__):
    info = "nemo_automodel-9.dist-info"
    with zipfile.ZipFile(f"{folder}/nemo_automodel-9-py3-none-any.whl", "w") as wheel:
        wheel.writestr("source.pth", os.getcwd())
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: nemo-automodel\\nVersion: 9\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return "nemo_automodel-9-py3-none-any.whl"
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_RL_VENV_DIR", str(tmp_path / "venvs"))
    return tmp_path / "venvs"


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "my source").mkdir()
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "build"\nbackend-path = ["."]\n'
    )
    (folder / "build.py").write_text(BACKEND)
    (folder / "nemo_automodel.py").write_text("MARK = 'first'")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    return folder


def wheel(folder, version):
    path = folder / f"small-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("small.py", f"VERSION = {version}")
        file.writestr(
            f"small-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: small\nVersion: {version}\n"
        )
        file.writestr(f"small-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"small-{version}.dist-info/RECORD", "")
    return str(path)


def printed(interpreter, code):
    command = [interpreter.python, "-P", "-c", code]
    done = subprocess.run(command, env=os.environ | interpreter.variables, capture_output=True, text=True, timeout=60)
    return done.stdout.strip() or done.stderr


def builds(caplog):
    return sum(message.startswith("Built") for message in caplog.messages)


def test_it_is_built_once_for_all_who_ask_and_again_when_the_pins_change(tmp_path, caplog):
    caplog.set_level("INFO", "nemo_rl")
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(ensure, [Venv("small", (wheel(tmp_path, 1),))] * 4)
    assert others == [first] * 3 and builds(caplog) == 1
    second = ensure(Venv("small", (wheel(tmp_path, 2),)))
    assert [printed(own, "import small; print(small.VERSION)") for own in (first, second)] == ["1", "2"]
    assert printed(first, "import nemo_rl.errors; print('ours')") == "ours"
    assert "No module named 'torch'" in printed(first, "import torch")


def test_a_half_built_one_is_never_used(tmp_path, root):
    half = Venv("small", (wheel(tmp_path, 1),), compiled=(str(tmp_path / "small-2-py3-none-any.whl"),))
    for _ in range(2):
        with pytest.raises(RunError, match=r"(?s)`small` environment could not be built.*small-2"):
            ensure(half)
    (leftover := next(root.glob("small-*/lib")) / "leftover").touch()
    wheel(tmp_path, 2)
    assert printed(ensure(half), "import small; print(small.VERSION)") == "2" and not leftover.exists()


def test_a_forced_rebuild_happens_once_in_a_run(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "nemo_rl")
    wheels = (wheel(tmp_path, 1),)
    ensure(replace(venv("vllm", "cpu"), wheels=wheels))
    monkeypatch.setenv("NRL_FORCE_REBUILD_VENVS", "true")
    for _ in range(2):
        ensure(replace(venv("vllm", "cpu"), wheels=wheels))
    assert builds(caplog) == 2


def test_a_folder_that_cannot_be_written_is_named(tmp_path, root):
    root.touch()
    with pytest.raises(UserError, match="set NEMO_RL_VENV_DIR"):
        ensure(Venv("small", ()))


def pretend(monkeypatch, target="Python 3.12 on Linux x86_64"):
    values = {**markers.default_environment(), **TARGETS[target]}
    monkeypatch.setattr(markers, "default_environment", values.copy)


def test_a_node_installs_what_its_own_platform_and_python_need(monkeypatch):
    sent = {name: venv(name, "cpu") for name in ("automodel", "sglang")}

    def installed(name, target):
        pretend(monkeypatch, target)
        pins = [pin.split("==") for pin in sent[name].on_this_node().wheels]
        assert len(dict(pins)) == len(pins)
        return dict(pins)

    mac = installed("automodel", "Python 3.13 on Darwin arm64")
    assert "torch" in mac and not [name for name in mac if name.startswith(("nvidia", "triton"))]
    x86, arm = installed("sglang", "Python 3.12 on Linux x86_64"), installed("sglang", "Python 3.13 on Linux aarch64")
    assert "decord2" in arm and "decord2" not in x86 and "outlines-core" in x86 and "outlines-core" not in arm


def test_a_back_end_is_refused_where_it_has_no_build(monkeypatch):
    pretend(monkeypatch, "Python 3.13 on Darwin arm64")
    assert venv("automodel", "cpu").wheels and venv("vllm", "cuda").wheels  # a recipe for a cluster can be checked
    with pytest.raises(UserError, match=r"`vllm` back end runs only where .*linux"):
        venv("vllm", "cpu")
    with pytest.raises(UserError, match=r"`trtllm` back end runs only where .*3\.12"):
        venv("trtllm", "cuda")


@pytest.mark.parametrize("name", catalogue.NAMES)
def test_cuda_gets_every_package_of_its_extra(name, monkeypatch):
    pretend(monkeypatch)
    own, listed = venv(name, "cuda"), Path(catalogue.__file__).with_name(f"{name}.txt").read_text().splitlines()
    assert sorted([*own.wheels, *own.compiled]) == sorted(line for line in listed if line[0] != "#")
    kernels = {"mcore": "transformer-engine-torch", "sglang": "sglang-kernel", "trtllm": "tensorrt-cu13-libs"}
    assert kernels.get(name, "torch") in [pin.split("==")[0] for pin in listed]


def test_a_source_checkout_replaces_the_release_and_edits_show_without_a_rebuild(checkout, monkeypatch):
    monkeypatch.setenv("NRL_SOURCE_CHECKOUTS", f"automodel={checkout}")
    asked = venv("automodel", "cpu")
    assert (
        not [pin for pin in asked.wheels if pin.startswith("nemo-automodel")] and venv("mcore", "cpu").checkout is None
    )
    interpreter = ensure(replace(asked, wheels=()))
    for mark in ("first", "the second"):
        (checkout / "nemo_automodel.py").write_text(f"MARK = {mark!r}")
        assert printed(interpreter, "import nemo_automodel; print(nemo_automodel.MARK)") == mark


@pytest.mark.nightly
def test_with_a_source_checkout_even_one_training_worker_runs_from_it(checkout, monkeypatch):
    monkeypatch.setenv("NRL_SOURCE_CHECKOUTS", f"automodel={checkout}")
    with start_cluster(ClusterConfig(device="cpu"), None, "automodel") as cluster:
        assert cluster.training.create(Probe).call("apply", lambda _: __import__("nemo_automodel").MARK) == ["first"]


@pytest.mark.parametrize(
    ("value", "message"),
    [("vllm", "use automodel or mcore"), ("mcore=/no/such", "no pyproject.toml"), ("mcore", "submodule update --init")],
)
def test_a_checkout_that_is_not_there_is_refused(monkeypatch, value, message):
    monkeypatch.setitem(catalogue.SUBMODULES, "mcore", ("Not-Fetched", "megatron-bridge"))
    monkeypatch.setenv("NRL_SOURCE_CHECKOUTS", value)
    with pytest.raises(UserError, match=message):
        venv("mcore", "cpu")


def test_the_password_in_a_requirements_address_is_not_kept(root, tmp_path):
    wheel(tmp_path, 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://me:Zq81hTr5mW02@127.0.0.1:{server.server_port}/small-1-py3-none-any.whl"
        folder = Path(ensure(Venv("small", (), further=(f"small @ {address}",))).python).parents[1]
        server.shutdown()
    files = [file for file in folder.rglob("*") if file.is_file() and not file.is_symlink()]
    assert "small.py" in {file.name for file in files}
    assert [file for file in files if b"Zq81hTr5mW02" in file.read_bytes()] == []
