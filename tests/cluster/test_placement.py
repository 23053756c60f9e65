import subprocess
import sys

import pytest
import torch

from nemo_rl.cluster import devices
from nemo_rl.cluster.placement import plan, resolve_device
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from nemo_rl.errors import UserError


def separate(nodes, per_node, **resources):
    return plan(
        ClusterConfig(num_nodes=nodes, gpus_per_node=per_node), ColocatedConfig(enabled=False, resources=resources)
    )


def test_colocated_pools_are_the_whole_cluster_whatever_the_resources():
    placement = plan(ClusterConfig(num_nodes=2, gpus_per_node=4), ColocatedConfig(resources={"gpus_per_node": 1}))
    assert (placement.training_workers, placement.generation_workers, placement.colocated) == (8, 8, True)
    assert placement.nodes == ((4, 0), (4, 0))


def test_generation_takes_workers_out_of_a_single_node():
    placement = separate(1, 8, gpus_per_node=2)
    assert (placement.training_workers, placement.generation_workers, placement.nodes) == (6, 2, ((6, 2),))


@pytest.mark.parametrize("per_node", [4, None])
def test_generation_takes_whole_nodes_of_several(per_node):
    placement = separate(3, 4, num_nodes=1, gpus_per_node=per_node)
    assert (placement.training_workers, placement.generation_workers) == (8, 4)
    assert placement.nodes == ((4, 0), (4, 0), (0, 4))


@pytest.mark.parametrize(
    ("nodes", "per_node", "resources", "message"),
    [
        (1, 1, {"gpus_per_node": 1}, "cluster.gpus_per_node=1; raise it"),
        (1, 4, {}, "needs policy.generation.colocated.resources.gpus_per_node.*use 1 to 3"),
        (1, 4, {"gpus_per_node": 4}, "gpus_per_node=4 leaves none"),
        (1, 4, {"gpus_per_node": 1, "num_nodes": 2}, "num_nodes=2, but cluster.num_nodes=1"),
        (2, 4, {}, "needs policy.generation.colocated.resources.num_nodes.*use 1$"),
        (2, 4, {"num_nodes": 2}, "num_nodes=2 leaves none"),
        (2, 4, {"num_nodes": 1, "gpus_per_node": 2}, "whole nodes; use 4"),
    ],
)
def test_an_impossible_split_names_the_key_and_the_fix(nodes, per_node, resources, message):
    with pytest.raises(UserError, match=message):
        separate(nodes, per_node, **resources)


def test_planning_and_silencing_import_neither_torch_nor_ray():
    code = (
        "import sys, nemo_rl.cluster.placement, nemo_rl.cluster.quiet as quiet; quiet.silence_libraries();"
        "assert not {'torch', 'ray', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_cuda_without_a_gpu_is_refused_unless_a_cluster_may_have_one(monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert resolve_device(ClusterConfig()) == "cpu"
    with pytest.raises(UserError, match="has no CUDA device"):
        resolve_device(ClusterConfig(device="cuda"))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert resolve_device(ClusterConfig(device="cuda")) == "cuda"


@pytest.mark.parametrize(
    ("settings", "message"), [({"num_nodes": 2}, "RAY_ADDRESS is not set"), ({"gpus_per_node": 8}, "machine has 2")]
)
def test_more_than_this_machine_has_is_refused_at_once(monkeypatch, settings, message):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(devices, "accelerator", lambda: "cuda")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(UserError, match=message), start_cluster(ClusterConfig(**settings)):
        pass
