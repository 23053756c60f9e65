"""Each worker environment's CUDA profile, as far as a machine with no GPU can show that it works."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from nemo_rl.cluster.venvs.build import BUILD_TIMEOUT_S, ensure
from nemo_rl.cluster.venvs.catalogue import NAMES, venv
from tests.cluster.installed import link_faults, unmet_requirements
from tools.pins import ROOT, project

nightly, engines, mcore = pytest.mark.nightly, pytest.mark.engines, pytest.mark.mcore
BUILT = [name for name in NAMES if name != "trtllm"]  # the package index has only installers for its libraries

# What pyproject.toml overrides or excludes on purpose, as (package, package that it needs).
WAIVED = {
    "mcore": {
        ("cuda-toolkit", "nvidia-cublas"),
        ("megatron-bridge", "flashinfer-python"),
        ("megatron-bridge", "megatron-core"),
        *(("megatron-bridge", name) for name in project(ROOT)["tool"]["uv"]["exclude-dependencies"]),
    },
}
# Libraries that are loaded only on request, and need what a particular system has.
OPTIONAL = r"nvshmem_(transport|bootstrap)_|libcufile_rdma|^torchcodec/|^numba/.*pool"
# These packages carry builds for other versions of torch or CUDA, and choose among them.
OPTIONAL += r"|^torch_c_dlpack_ext/|^torch_memory_saver_hook_mode_(preload|torch)(_cu12)?\."


def built(name, device="cuda"):
    """The environment's `site-packages`."""
    (site,) = Path(ensure(venv(name, device)).python).parents[1].glob("lib/python*/site-packages")
    return site


def package(site, name, version, *requirements):
    (folder := site / f"{name}-{version}.dist-info").mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {own}" for own in requirements)]
    (folder / "METADATA").write_text("\n".join(lines))


def test_a_requirement_is_unmet_if_its_package_is_absent_or_has_another_version(tmp_path):
    package(tmp_path, "Engine", "1", "kit[blas]>=2", "absent", "other; sys_platform == 'win32'")
    package(tmp_path, "kit", "2", "blas==1.*; extra == 'blas'", "fft; extra == 'fft'")
    package(tmp_path, "blas", "2")
    assert unmet_requirements(tmp_path) == {("engine", "absent"), ("kit", "blas")}


def test_a_library_that_needs_a_newer_one_or_an_absent_one_is_found(tmp_path):
    def library(name, source, *options):
        (tmp_path / "source.c").write_text(source)
        command = ["cc", "-shared", "-fPIC", "-o", name, f"-Wl,-soname,{name},--default-symver", "source.c", *options]
        subprocess.run(command, cwd=tmp_path, check=True)

    library("libblas.so.1", "void gemm() {} void grouped_gemm() {}")
    library("libuser.so", "void gemm(), grouped_gemm(); void run() { gemm(); grouped_gemm(); }", "libblas.so.1")
    assert link_faults(tmp_path) == {}
    library("libblas.so.1", "void gemm() {}")
    assert link_faults(tmp_path) == {"libuser.so": ["grouped_gemm@libblas.so.1"]}
    (tmp_path / "libblas.so.1").unlink()
    assert link_faults(tmp_path) == {"libuser.so": ["libblas.so.1"]}


@pytest.mark.timeout(BUILD_TIMEOUT_S)
@pytest.mark.parametrize(
    ("name", "device"),
    [
        pytest.param("vllm", "cuda", marks=engines),
        pytest.param("sglang", "cuda", marks=engines),
        pytest.param("mcore", "cpu", marks=mcore),
        *(pytest.param(name, "cuda", marks=nightly) for name in BUILT if name not in ("vllm", "sglang")),
    ],
)
def test_every_requirement_is_met(name, device):
    own, whole = venv(name, device), venv(name, "cuda")
    left_out = {pin.partition("==")[0] for pin in {*whole.wheels, *whole.compiled} - {*own.wheels, *own.compiled}}
    unmet = unmet_requirements(built(name, device), WAIVED.get(name, ()))
    assert {pair for pair in unmet if pair[1] not in left_out} == set()


@nightly
@pytest.mark.timeout(BUILD_TIMEOUT_S)
@pytest.mark.parametrize("name", BUILT)
def test_every_shared_library_finds_the_libraries_and_symbols_that_it_needs(name):
    assert {path: lacking for path, lacking in link_faults(built(name)).items() if not re.search(OPTIONAL, path)} == {}


@nightly
@pytest.mark.timeout(BUILD_TIMEOUT_S)
def test_megatron_is_imported_with_transformer_engine():
    script = """
import torch
from nemo_rl.training.backends.megatron.library import import_megatron
import_megatron(torch.device("cuda"))
import transformer_engine.pytorch
from nemo_rl.training.backends.megatron import build, worker
assert build.HAVE_TE
"""
    interpreter = ensure(venv("mcore", "cuda"))
    subprocess.run([interpreter.python, "-P", "-c", script], env=os.environ | interpreter.variables, check=True)
