"""Times a refit of the built-in engine on Ray workers, against the slowest of its three stages.

    uv run benchmarks/refit.py                                               # two minutes on a CPU
    uv run benchmarks/refit.py --model Qwen3-8B --trainers 4 --engines 4     # on 8 GPUs

A stage alone is a refit whose other two stages do nothing. It includes the cost of the driver's calls, which `Idle`
shows: a refit in which all three do nothing. The serial order gathers, sends and loads each bucket before it begins the
next, with calls from the driver for each.

A CPU with fewer cores than workers cannot overlap stages that compute. In the rows marked `simulated`, the same code
runs with stages that only wait, as a host does for its device and its network: each sleeps in proportion to its bytes,
for one second in all.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.gpu_workloads import SHAPES, save_random_model
from nemo_rl.cluster.quiet import silence_libraries

silence_libraries()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from nemo_rl.cluster import link, transfer  # noqa: E402
from nemo_rl.cluster.start import start_cluster  # noqa: E402
from nemo_rl.config.schema.cluster import ClusterConfig  # noqa: E402
from nemo_rl.config.schema.generation import ColocatedConfig  # noqa: E402
from nemo_rl.config.schema.policy import PolicyConfig  # noqa: E402
from nemo_rl.data.chat.tokenizer import load_tokenizer  # noqa: E402
from nemo_rl.generation.engines.builtin.worker import BuiltinWorker  # noqa: E402
from nemo_rl.generation.registry import build_generator  # noqa: E402
from nemo_rl.training.trainer import build_trainer  # noqa: E402

STAGES, AIM, SIMULATED_S = ("gather", "send", "load"), 1.25, 1.0
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
SMALL |= {"num_attention_heads": 8, "vocab_size": 4096}


class Switches:
    """Lives on each worker, where it replaces stages by a sleep."""

    def __init__(self, rank: object) -> None:
        self._patches = ExitStack()
        self._wires: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    def set(self, seconds_a_byte: dict[str, float]) -> None:
        """Replace the named stages, and put the others back."""
        self._patches.close()
        broadcast, cost = link.LinkEnd.broadcast, seconds_a_byte

        def gathered(bucket: transfer.Bucket, rank: Any, gather: object, device: torch.device) -> Any:
            time.sleep(bucket.contents.nbytes * cost["gather"])
            return transfer._buffer(bucket, device) if bucket.sender in (None, rank.index) else None

        def on_wire(name: str, buffer: torch.Tensor, start: Callable[[torch.Tensor], Any]) -> Any:
            """One byte travels, so that both ends still meet. A communicator carries one bucket at a time."""
            work = start(buffer[:1])
            if not cost["send"]:
                return work
            done = self._wires[name].submit(lambda: (work.wait(), time.sleep(buffer.nbytes * cost["send"])))
            return SimpleNamespace(is_completed=done.done, wait=done.result)

        def over_link(end: link.LinkEnd, name: str, buffer: torch.Tensor, root: int) -> Any:
            return on_wire(name, buffer, lambda byte: broadcast(end, name, byte, root))

        def in_group(route: object, buffer: torch.Tensor, root: int) -> Any:
            return on_wire("", buffer, lambda byte: dist.broadcast(byte, root, async_op=True))

        def load(worker: object, tensors: dict[str, torch.Tensor]) -> None:
            time.sleep(sum(tensor.nbytes for tensor in tensors.values()) * cost["load"])

        for stage, *patch in (
            ("gather", transfer, "_gathered", gathered),
            ("send", link.LinkEnd, "broadcast", over_link),
            ("send", transfer._Colocated, "_broadcast", in_group),
            ("load", BuiltinWorker, "_load", load),
        ):
            if stage in cost:
                self._patches.enter_context(mock.patch.object(*patch))


def in_series(run: Callable[..., None]) -> Callable[..., None]:
    def serial(source: transfer.Supply, *rest: Any) -> None:
        for bucket in source.buckets:
            run(replace(source, buckets=[bucket]), *rest)

    return serial


def measure(refit: Callable[[], None], switches: list[Any], simulated: float | None, rounds: int) -> list[str]:
    """Return a row's cells. `simulated` is a stage's seconds a byte, or None for the real stages."""

    def seconds(working: Collection[str], serial: bool = False) -> float:
        costs = {stage: 0.0 for stage in STAGES if stage not in working}
        for own in switches:
            own.call("set", costs | dict.fromkeys(working if simulated else (), simulated))
        with mock.patch.object(transfer, "run", in_series(transfer.run) if serial else transfer.run):
            start = time.perf_counter()
            refit()
            return time.perf_counter() - start

    runs = [()], *([[stage]] for stage in STAGES), [STAGES], [STAGES, True]
    times = [[seconds(*run) for run in runs] for _ in range(rounds)]
    idle, *alone, whole, serial = map(median, zip(*times, strict=True))
    ratios = [f"{own:.2f} ({own / max(alone):.2f}×)" for own in (whole, serial)]
    return [*(f"{own:.2f}" for own in (idle, *alone)), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    gpu = torch.cuda.is_available()
    parser.add_argument("--model", choices=["small", *SHAPES], default="Qwen3-1.7B" if gpu else "small")
    parser.add_argument("--trainers", type=int, default=2, help="training workers")
    parser.add_argument("--engines", type=int, default=2, help="generation workers")
    parser.add_argument("--pipeline", type=int, default=1, help="the trainer's pipeline stages")
    parser.add_argument("--bucket-gb", type=float, default=0.25 if gpu else 2**-7)
    parser.add_argument("--rounds", type=int, default=3, help="how often each is timed; the median is shown")
    args = parser.parse_args()

    devices = ClusterConfig(device="cuda" if gpu else "cpu", gpus_per_node=args.trainers + args.engines)
    apart = ColocatedConfig.model_validate({"enabled": False, "resources": {"gpus_per_node": args.engines}})
    with tempfile.TemporaryDirectory() as folder, start_cluster(devices, apart) as cluster:
        save_random_model(SHAPES.get(args.model, SMALL), TOKENIZER, Path(folder), gpu=False)
        settings = {"refit_buffer_size_gb": args.bucket_gb, "dtensor_cfg": {"pipeline_parallel_size": args.pipeline}}
        policy = PolicyConfig.model_validate({"model_name": folder, "generation": {"backend": "builtin"}, **settings})
        weights: Any = build_trainer(policy, cluster.training).weights()
        buckets = weights.source(cluster.generation).buckets
        nbytes = sum(bucket.contents.nbytes for bucket in buckets)
        switches = [group.create(Switches) for group in (cluster.training, cluster.generation)]
        print(f"{nbytes / 1e9:.2f} GB in {len(buckets)} buckets. Times are seconds, and the aim is {AIM}×.\n")
        print("| Engine | Stages | Idle | Gather | Send | Load | Refit | Serial order |\n" + "| --- " * 8 + "|")
        for place, workers in (("Separate", cluster.generation), ("Colocated", cluster.training)):
            with closing(build_generator(policy, workers, load_tokenizer(policy))) as generator:
                for own in switches:
                    own.call("set", {})
                generator.load_weights(weights)  # the first refit makes the communicators and the engine's model
                for kind, cost in (("real", None), ("simulated", SIMULATED_S / nbytes)):
                    cells = measure(lambda: generator.load_weights(weights), switches, cost, args.rounds)
                    print(f"| {place} | {kind}", *cells, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
