"""What `ray_internals` assumes about Ray. After an upgrade of Ray, a failure here names the part to look at."""

import inspect
import mmap
import os
import re
from pathlib import Path

import pytest
import ray
from ray._private import node, parameter, ray_constants, services, state, utils, worker

from nemo_rl.cluster import ray_internals

RAY = Path(ray.__file__).parent
PRIVATE = re.compile(r"\bray(\.\w+)*\._(?!_(version|file)__)|from ray\S* import .*\b_|__ray_|\bRAY_[a-z]")


def test_no_other_file_touches_rays_private_parts(request):
    root = request.config.rootpath
    files = [file for top in ("nemo_rl", "examples", "tools", "benchmarks") for file in (root / top).rglob("*.py")]
    assert [file.name for file in files if PRIVATE.search(file.read_text())] == ["ray_internals.py"]


@pytest.mark.parametrize(
    ("reader", "name"),
    [
        (ray.init, "ray._private.utils.set_sigterm_handler("),
        (worker.connect, "target=listen_error_messages"),
        (worker, "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
        (services, "ray_constants.ENABLE_RAY_CLUSTER"),
        (ray_constants, '"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"'),
        (node.Node.start_head_processes, "self.start_api_server("),
    ],
)
def test_ray_still_looks_up_what_is_patched_where_it_is_patched(reader, name):
    assert name in inspect.getsource(reader)


def test_rays_native_code_still_knows_each_setting():
    names = [name.removeprefix("RAY_") for name in ray_internals.NODE_SETTINGS if not name.isupper()]
    with open(ray._raylet.__file__, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        unknown = [name for name in (*names, "DISABLE_FAILURE_SIGNAL_HANDLER") if library.find(name.encode()) < 0]
    assert unknown == []


@pytest.mark.parametrize("loopback", [False, True])
def test_the_patches_apply_and_are_undone(loopback):
    def patched():
        flags = ("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "ENABLE_RAY_CLUSTER")
        return [utils.set_sigterm_handler, worker.listen_error_messages, *(getattr(ray_constants, f) for f in flags)]

    before = patched()
    with ray_internals.patched_for_init(loopback, print_errors=False):
        during = patched()
    assert during[0] is not before[0] and during[1] is not before[1]
    assert during[2:] == [True, False, before[4] and not loopback]
    assert patched() == before


def test_a_node_still_takes_our_arguments_and_names_its_daemons_as_we_expect(monkeypatch):
    """Ray's constructor is replaced, so nothing starts. `test_groups.py` and `test_nodes.py` run real nodes."""
    signature, given = inspect.signature(node.Node), {}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(node.Node, "__init__", lambda _, *a, **k: given.update(signature.bind(*a, **k).arguments))
    monkeypatch.setattr(node.Node, "gcs_address", "127.0.0.1:1")
    daemons = [ray_constants.PROCESS_TYPE_RAYLET, ray_constants.PROCESS_TYPE_GCS_SERVER]
    monkeypatch.setattr(node.Node, "dead_processes", lambda _: [(name, None) for name in (*daemons, "log_monitor")])
    address, dead_daemons = ray_internals.start_node(None, "/tmp", loopback=True, forward_logs=False)
    assert (address, dead_daemons()) == ("127.0.0.1:1", daemons)
    assert given["head"] and isinstance(given["ray_params"], parameter.RayParams)


@pytest.mark.parametrize(
    ("free_gb", "shared_gb", "size_gb", "on_disk"),
    [(20, 20, 6, False), (2000, 1000, 200, False), (30, 4, 2, False), (1000, 16, 8, False), (20, 0.064, 6, True)],
)
def test_the_object_store_leaves_half_of_the_shared_memory(monkeypatch, free_gb, shared_gb, size_gb, on_disk):
    monkeypatch.setattr("ray._private.utils.estimate_available_memory", lambda: int(free_gb * 1e9))
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: int(shared_gb * 1e9))
    assert ray_internals.object_store_size() == (size_gb * 10**9, on_disk)


def test_ray_still_asks_for_its_cloud_before_it_looks_whether_statistics_are_off():
    """Once this fails, `start_node` may no longer need to suppress the dashboard's process."""
    run = (RAY / "dashboard/modules/usage_stats/usage_stats_head.py").read_text().partition("async def run(")[2]
    assert run.index("get_cluster_config_to_report(") < run.index("self.usage_stats_enabled")


def test_the_queries_still_answer(monkeypatch):
    assert 1 <= ray_internals.cpu_quota() <= os.cpu_count()
    assert ray_internals.visibility_variable("NPU") == "ASCEND_RT_VISIBLE_DEVICES"
    monkeypatch.setattr(state.state, "available_resources_per_node", lambda: {"id": {"CPU": 1.0}})
    assert ray_internals.free_resources() == {"id": {"CPU": 1.0}}


def test_an_actor_class_still_leads_back_to_the_plain_one():
    class Plain: ...

    assert ray_internals.undecorated(ray.remote(Plain)) is ray_internals.undecorated(Plain) is Plain
