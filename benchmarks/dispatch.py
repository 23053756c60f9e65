"""The time of one call to two workers: as the driver makes it, and through a Ray compiled graph.

uv run benchmarks/dispatch.py
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from nemo_rl.cluster.quiet import silence_libraries


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times)


def main() -> None:
    silence_libraries()
    import ray
    import torch
    from ray.dag import InputNode, MultiOutputNode

    from nemo_rl.cluster.actors import serialization
    from nemo_rl.cluster.start import start_cluster
    from nemo_rl.config.schema.cluster import ClusterConfig

    class Echo:  # defined here, so that it travels to the workers by value
        def __init__(self, *_: object) -> None: ...

        def size(self, tensor: Any) -> int:
            return len(tensor)

        def unpacked_size(self, parcel: serialization.Payload) -> int:
            return len(serialization.unpack(parcel))

    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2)) as cluster:
        remote = cluster.training.create(Echo)
        with InputNode() as parcel:
            actors = [ray.remote(Echo).options(num_cpus=0).remote() for _ in range(2)]
            graph = MultiOutputNode([actor.unpacked_size.bind(parcel) for actor in actors])
        compiled = graph.experimental_compile(_submit_timeout=60)
        for size in (16, 8 << 20):
            tensor = torch.zeros(size, dtype=torch.uint8)
            plain = milliseconds(lambda tensor=tensor: remote.call("size", tensor))
            graphed = milliseconds(
                lambda tensor=tensor: ray.get(compiled.execute(serialization.pack(tensor)), timeout=60)
            )
            print(f"{size:,} bytes: {plain:.1f} ms, and {graphed:.1f} ms compiled")
        compiled.teardown()


if __name__ == "__main__":
    main()
