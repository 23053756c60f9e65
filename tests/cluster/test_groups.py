"""What a group does while all is well. The first tests are the contract that both kinds of group keep."""

import dataclasses
import logging
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from nemo_rl import plugins
from nemo_rl.cluster import network
from nemo_rl.cluster.handle import Handle
from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.errors import RunError, UserError
from tests.cluster import transfers
from tests.cluster.probes import Probe, eventually


@pytest.fixture(scope="module")
def cluster():
    """Two training workers, and a third for generation."""
    separate = ColocatedConfig(enabled=False, resources={"gpus_per_node": 1})
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=3), separate) as cluster:
        yield cluster


@pytest.fixture(params=["local", "ray"])
def group(request):
    if request.param == "ray":
        yield request.getfixturevalue("cluster").training
    else:
        with start_cluster(ClusterConfig(device="cpu")) as cluster:
            yield cluster.training


@pytest.fixture
def probe(cluster):
    return cluster.training.create(Probe)


@dataclasses.dataclass
class Record:
    weights: torch.Tensor
    config: ClusterConfig


def test_results_come_in_rank_order_from_one_process_group(group):
    probe = group.create(Probe)
    places = probe.call("apply", lambda rank: (rank.index, rank.world_size, dist.get_rank(), dist.get_world_size()))
    assert places == [(index, group.size, index, group.size) for index in range(group.size)]
    assert probe.call("total") == {1: [1], 2: [3, 3]}[group.size]
    assert (probe.local is None) == (group.size > 1)


def test_scatter_gives_each_rank_its_own_arguments(group):
    probe = group.create(Probe)
    assert probe.scatter("echo", [(f"to {index}",) for index in range(group.size)]) == ["to 0", "to 1"][: group.size]
    with pytest.raises(ValueError):
        probe.scatter("echo", [(0,)] * 3)


def test_tensors_dataclasses_and_configs_make_the_round_trip(group):
    sent = Record(torch.arange(300_000).bfloat16(), ClusterConfig(num_nodes=3))
    for back in group.create(Probe).call("echo", sent):
        assert back.config == sent.config and back.weights.dtype == torch.bfloat16
        assert torch.equal(back.weights, sent.weights)


@pytest.mark.parametrize("kind", [UserError, RunError])
def test_our_own_errors_arrive_as_themselves_and_the_group_goes_on(group, kind):
    def refuse(rank):
        raise kind("policy.x=3 is too large")

    with pytest.raises(kind, match=r"^policy\.x=3 is too large$") as caught:
        group.create(refuse)
    assert type(caught.value) is kind
    assert group.create(Probe).call("echo", 1) == [1] * group.size


def test_one_worker_never_loads_ray():
    code = (
        "import sys; from nemo_rl.cluster.start import ClusterConfig, start_cluster\n"
        "with start_cluster(ClusterConfig()): assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_separate_pools_are_separate_processes_and_process_groups(cluster, probe):
    engine = cluster.generation.create(Probe)
    assert engine.call("total") == [1]
    assert len({*probe.call("pid"), *engine.call("pid"), os.getpid()}) == 4


@pytest.mark.parametrize("pipeline", [False, True])
@pytest.mark.parametrize("pool", ["training", "generation"])
def test_every_rank_sends_its_share_to_every_worker_of_either_pool(cluster, pool, pipeline):
    shares = transfers.run(cluster.training, getattr(cluster, pool), pipeline=pipeline)
    assert shares == [[*range(0, 24, 2)], [*range(1, 24, 2)]]


@pytest.mark.parametrize(
    ("senders", "receivers", "held_back", "reached"),
    [("training", "generation", 3, 7), ("generation", "training", 3, 5), ("training", "training", 6, 6)],
)
def test_a_transfer_gathers_and_sends_while_it_loads_but_only_so_far_ahead(
    cluster, tmp_path, senders, receivers, held_back, reached
):
    """The first load lasts from before the gathering of `held_back` until that of `reached`. Between two groups, that
    one has no room until `held_back` has been sent."""

    def gathering(rank, index):
        assert index != held_back or eventually((tmp_path / "load 0").exists, 20)
        assert index < 10 or (tmp_path / f"load {index - 10}").exists()
        (tmp_path / f"gather {index}").touch()

    def loading(rank, index):
        (tmp_path / f"load {index}").touch()
        assert index or eventually((tmp_path / f"gather {reached}").exists, 20)
        assert index or not eventually((tmp_path / "gather 10").exists, 0.2)

    transfers.run(getattr(cluster, senders), getattr(cluster, receivers), gathering, loading)


@pytest.mark.parametrize("pool", ["training", "generation"])
def test_pipeline_stages_gather_at_the_same_time(cluster, tmp_path, pool):
    def gathering(rank, index):
        (tmp_path / str(index)).touch()
        assert eventually((tmp_path / str(index ^ 1)).exists, 20)

    transfers.run(cluster.training, getattr(cluster, pool), gathering, pipeline=True)


@pytest.mark.parametrize(
    ("senders", "receivers", "stage"),
    [
        ("training", "generation", "gathering"),
        ("generation", "training", "gathering"),
        ("generation", "training", "loading"),
        ("training", "training", "loading"),
    ],
)
def test_a_transfer_that_fails_half_way_gives_its_cause_and_can_be_repeated(cluster, senders, receivers, stage):
    def fail(rank, index):
        if index == 9 and (stage == "gathering" or rank == 1):
            raise MemoryError("no room for tensor 9")

    groups = getattr(cluster, senders), getattr(cluster, receivers)
    guilty = senders if stage == "gathering" else receivers
    with pytest.raises(WorkerError, match=f"{guilty} rank .* MemoryError: no room for tensor 9"):
        transfers.run(*groups, **{stage: fail})
    transfers.run(*groups)


def test_a_stored_value_lives_as_long_as_a_worker_keeps_its_handle(cluster, probe):
    maker = cluster.generation.create(Probe)
    (handles,) = maker.call("apply", lambda _: [Handle.of(torch.full((1 << 20,), float(n))) for n in range(4)])
    used = object_store_bytes()
    probe.scatter("keep", [([handles[3], handles[0]],), ([handles[1], handles[3]],)])
    del handles
    assert eventually(lambda: object_store_bytes() < used - (3 << 20))  # the third, which no worker was given
    assert probe.call("read_kept") == [[3, 0], [1, 3]]
    probe.call("keep", [])
    assert eventually(lambda: object_store_bytes() < used - (15 << 20))


def object_store_bytes():
    """What the object store holds, as its node last reported after a second."""
    time.sleep(1)
    return ray.cluster_resources()["object_store_memory"] - ray.available_resources()["object_store_memory"]


def test_an_object_is_freed_when_its_handle_is_dropped(cluster, probe, tmp_path):
    other = cluster.training.create(Probe, tmp_path)
    assert other.call("total") == [3, 3] and not list(tmp_path.iterdir())
    del other
    assert eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    assert probe.call("total") == [3, 3]


def test_a_class_from_a_users_file_keeps_its_identity(probe, tmp_path, monkeypatch):
    (tmp_path / "neighbour_of_scale.py").write_text("FACTOR = 7")
    (tmp_path / "my_scale.py").write_text(
        "from neighbour_of_scale import FACTOR\nclass Scale:\n    def __call__(self, rank): return FACTOR * rank.index"
    )
    monkeypatch.chdir(tmp_path)
    scale = plugins.load("my_scale.py:Scale", "key")
    assert probe.call("apply", scale()) == [0, 7]
    assert type(probe.call("echo", scale())[1]) is scale


def test_workers_follow_the_drivers_folder_path_and_variables(probe, tmp_path, monkeypatch):
    def look(rank):
        return os.getcwd(), str(tmp_path) in sys.path, os.environ.get("NRL_SKIP_TIED_WEIGHT_CHECK")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NRL_SKIP_TIED_WEIGHT_CHECK", "1")
    assert probe.call("apply", look) == [(str(tmp_path), True, "1")] * 2
    monkeypatch.delenv("NRL_SKIP_TIED_WEIGHT_CHECK")
    assert probe.call("apply", look)[1][2] is None


def test_a_notice_is_logged_once_and_another_ranks_warning_is_not_lost(probe, caplog):
    caplog.set_level(logging.INFO, "nemo_rl")
    probe.call("log", logging.INFO, "100% of all")
    probe.call("log", logging.WARNING, "same")
    probe.scatter("log", [(logging.DEBUG, "hidden"), (logging.WARNING, "mine")])
    assert [record[1:] for record in caplog.record_tuples] == [
        (logging.INFO, "100% of all"),
        (logging.WARNING, "same"),
        (logging.WARNING, "rank 1: mine"),
    ]


def test_workers_share_the_cores(probe):
    threads = probe.call("apply", lambda rank: torch.get_num_threads())
    assert max(threads) <= int(os.environ.get("OMP_NUM_THREADS", max(1, os.cpu_count() // 3)))


def test_calls_from_many_threads_reach_all_ranks_in_one_order_on_one_thread(probe):
    def add(rank, value):
        dist.all_reduce(value := torch.tensor(value))
        return value.item(), threading.get_ident()

    with ThreadPoolExecutor(4) as pool:
        answers = [own[1] for own in pool.map(lambda value: probe.call("apply", add, value), range(20))]
    assert [total for total, _ in answers] == list(range(0, 40, 2))
    assert len({thread for _, thread in answers}) == 1


def test_background_threads_run_between_calls(probe, tmp_path):
    probe.call("write_later", tmp_path)
    (tmp_path / "go").touch()
    assert eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())


def test_another_exception_names_the_rank_and_carries_its_traceback(probe):
    with pytest.raises(WorkerError, match=r"(?s)training rank 1 \(pid \d+ on node .*ZeroDivisionError.*in <lambda>"):
        probe.call("apply", lambda rank: 1 / (rank.index - 1))


def test_private_ray_listens_on_loopback_alone_and_runs_no_dashboard(probe):
    probe.call("total")
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = {own.laddr.ip for process in processes for own in process.net_connections() if own.status == "LISTEN"}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [process for process in processes if any(arg.endswith("/dashboard.py") for arg in process.cmdline())]


@pytest.mark.nightly
def test_no_other_user_can_enter_private_rays_folder(cluster):
    words = [word for child in psutil.Process().children(recursive=True) for word in child.cmdline()]
    (folder,) = {match[1] for word in words if (match := re.match(r"--temp_dir=(.*/nrl-\w+)", word))}
    assert os.stat(folder).st_mode & 0o777 == 0o700


def test_a_tokenizer_makes_the_round_trip(probe, tiny_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    assert probe.call("apply", lambda rank, own: own.encode("1 + 2"), tokenizer) == [tokenizer.encode("1 + 2")] * 2


@pytest.mark.gpu
def test_each_worker_has_its_own_gpu_and_nccl_works():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with start_cluster(ClusterConfig(device="cuda", gpus_per_node=2)) as cluster:
        probe = cluster.training.create(Probe)
        assert probe.call("total") == [3, 3]
        assert len(set(probe.call("apply", lambda rank: str(torch.cuda.get_device_properties().uuid)))) == 2


def test_gloo_opens_no_connection_for_a_subgroup_that_sends_no_cpu_tensor(probe):
    def connections_for_ten_groups(rank):
        def connections():
            return sum(own.status == psutil.CONN_ESTABLISHED for own in psutil.Process().net_connections())

        opened = []
        with mock.patch.dict(os.environ):
            for prepare in (lambda: None, network.connect_gloo_lazily):
                prepare()
                before, groups = connections(), [dist.new_group([0, 1]) for _ in range(10)]
                dist.all_reduce(total := torch.ones(1), group=groups[0])
                opened.append(connections() - before)
                dist.barrier()
        return opened, total.item()

    for (eager, lazy), total in probe.call("apply", connections_for_ten_groups):
        assert (eager >= 10, lazy <= 3, total) == (True, True, 2)  # Ray may open one of its own meanwhile
