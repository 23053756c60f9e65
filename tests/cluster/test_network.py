"""What a node and a worker do so that a large cluster does not run out of files."""

import os
import resource
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from nemo_rl.cluster.actors import host
from nemo_rl.cluster.actors.session import private_token, run_node


@pytest.fixture
def hard_limit():
    """Lowers this process's soft limit on open files to the usual one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard <= 1024:
        pytest.skip("the hard limit on open files is no higher")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    yield hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_nodes_daemons_may_open_as_many_files_as_the_system_allows(hard_limit):
    with private_token(), run_node():
        daemons = [own for own in psutil.Process().children(recursive=True) if own.name() in ("gcs_server", "raylet")]
        limits = {own.name(): own.rlimit(psutil.RLIMIT_NOFILE)[0] for own in daemons}
    assert (limits["gcs_server"], limits["raylet"]) == (hard_limit, hard_limit)


def test_a_gpu_worker_raises_that_limit_and_sets_up_gloo_and_nccl_before_it_joins(hard_limit, monkeypatch):
    def init_process_group(*_, **__):
        variables = map(os.environ.get, ["TORCH_GLOO_LAZY_INIT", "TORCH_NCCL_DUMP_ON_TIMEOUT"])
        seen.append((resource.getrlimit(resource.RLIMIT_NOFILE)[0], *variables))

    seen = []
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    for module, name in [(dist, "TCPStore"), (torch.accelerator, "set_device_index"), (host, "silence_libraries")]:
        monkeypatch.setattr(module, name, mock.Mock())
    with mock.patch.dict(os.environ):
        job = host.RankAssignment(0, 1, 1, "cuda", ["0"], ("127.0.0.1", 0), True, 1, torch.get_num_threads())
        host.WorkerHost().join(job)
    assert seen == [(hard_limit, "1", "0")]
