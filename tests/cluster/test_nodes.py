"""Joining a cluster through RAY_ADDRESS."""

import socket
import subprocess
import sys

import psutil
import pytest
import ray
import torch

from nemo_rl.cluster.actors.session import connected
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.placement import resolve_device
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.errors import UserError
from tests.cluster import transfers
from tests.cluster.probes import Probe, eventually, living
from tests.cluster.two_nodes import two_nodes


@pytest.fixture(scope="module")
def address():
    with two_nodes() as address:
        yield address


def test_training_and_generation_get_a_node_each(address):
    separate = ColocatedConfig(enabled=False, resources={"num_nodes": 1})
    with start_cluster(ClusterConfig(device="cpu", num_nodes=2), separate) as cluster:
        trainer, engine = cluster.training.create(Probe), cluster.generation.create(Probe)
        assert trainer.call("node") != engine.call("node")
        transfers.run(cluster.training, cluster.generation)


def test_ranks_are_contiguous_by_node(address):
    with start_cluster(ClusterConfig(device="cpu", num_nodes=2, gpus_per_node=2)) as cluster:
        probe = cluster.training.create(Probe)
        a, b, c, d = probe.call("node")
        assert a == b != c == d
        assert probe.call("total") == [10] * 4


def test_too_few_nodes_fail_with_what_was_asked_and_what_there_is(address):
    config = ClusterConfig(device="cpu", num_nodes=3, placement_timeout_s=1)
    with pytest.raises(UserError, match=r"3 × 1 CPU workers, but the Ray cluster has 2 nodes"), start_cluster(config):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a cluster without GPUs")
def test_the_device_is_judged_by_the_cluster(address):
    assert resolve_device(ClusterConfig()) == "cpu"
    config = ClusterConfig(device="cuda", placement_timeout_s=1)
    with pytest.raises(UserError, match="0 of 0 GPUs free"), start_cluster(config):
        pass


def test_under_uv_run_the_working_folder_is_not_shipped(address, monkeypatch):
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run", "x"])
    with connected(address):
        assert not ray.get_runtime_context().runtime_env


@pytest.mark.nightly
def test_a_killed_driver_leaves_no_worker_on_a_cluster_that_it_joined(address, request):
    command = [sys.executable, "-m", "tests.cluster.driver", "dies", "2"]
    with subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert driver.stdout.readline() == "ready\n"
            workers = [own for own in living(psutil.Process().children(recursive=True)) if "ray::Worker" in own.name()]
        finally:
            driver.kill()
    assert len(workers) == 2
    assert eventually(lambda: not living(workers))


def test_an_address_that_is_malformed_or_dead_is_refused(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, message in [("head", "write `host:port`"), (f"127.0.0.1:{deaf.getsockname()[1]}", "not answer")]:
            monkeypatch.setenv("RAY_ADDRESS", address)
            with pytest.raises(UserError, match=message), start_cluster(ClusterConfig(device="cpu", gpus_per_node=2)):
                pass


@pytest.mark.nightly
def test_a_lost_node_is_reported_by_rank():
    with two_nodes(), start_cluster(ClusterConfig(device="cpu", num_nodes=2)) as cluster:
        probe = cluster.training.create(Probe)
        raylets = [psutil.Process(pid).parent() for pid in probe.call("pid")]
        (rank,) = [rank for rank, raylet in enumerate(raylets) if "--join" in raylet.parent().cmdline()]
        raylets[rank].kill()
        with pytest.raises(WorkerError, match=rf"^training rank {rank} .* died"):
            probe.call("work", 60)
