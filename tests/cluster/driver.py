"""A driver for tests to send signals to. It says `ready` in the midst of its work, and `saved` after a signal."""

import signal
import sys

from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from tests.cluster.probes import Probe

if __name__ == "__main__":
    mode, nodes = sys.argv[1], int(sys.argv[2])
    signals = []
    if mode == "handles":
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_cluster(ClusterConfig(device="cpu", num_nodes=nodes, gpus_per_node=2 // nodes)) as cluster:
        probe = cluster.training.create(Probe)
        print("ready", flush=True)
        while not signals:
            probe.call("work", 0.3 if mode == "handles" else 1000)
        print("saved", probe.call("work", 1.5), flush=True)
    signal.raise_signal(signal.SIGTERM)  # the handler outlives Ray
    sys.exit(7)
