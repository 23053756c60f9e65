"""A worker dies or hangs in the middle of a transfer between two groups of two. Each test starts a cluster."""

import os
import signal

import pytest

from nemo_rl.cluster.interface import WorkerError
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import ColocatedConfig
from tests.cluster import transfers
from tests.cluster.probes import Probe, sleep_for_ever

pytestmark = pytest.mark.nightly


def die(rank, index):
    if (rank, index) == (1, 5):
        os.kill(os.getpid(), signal.SIGKILL)


def hang(rank, index):
    if (rank, index) == (1, 5):
        sleep_for_ever()


@pytest.mark.parametrize(
    ("fault", "message", "survivor"),
    [
        ({"loading": die}, r"generation rank 1 .* died", "training"),
        ({"gathering": die}, r"training rank 1 .* died", "generation"),
        ({"loading": hang}, r"generation rank .* no progress in `receive`", "training"),
    ],
)
def test_the_error_names_the_lost_worker_and_the_other_group_can_transfer_again(fault, message, survivor):
    separate = ColocatedConfig(enabled=False, resources={"gpus_per_node": 2})
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=4, hang_timeout_s=8), separate) as cluster:
        assert transfers.run(cluster.training, cluster.generation) == [[*range(0, 24, 2)], [*range(1, 24, 2)]]
        transfers.run(cluster.training, cluster.generation, order=reversed)  # another plan on the same communicators
        with pytest.raises(WorkerError, match=message):
            transfers.run(cluster.training, cluster.generation, **fault)
        group = getattr(cluster, survivor)
        assert group.create(Probe).call("total") == [3, 3]
        with start_cluster(ClusterConfig(device="cpu")) as new:
            transfers.run(*((group, new.generation) if survivor == "training" else (new.training, group)))
