"""A worker's peak memory in several layouts, beside the estimate that `nemo-rl check` prints.

    uv run benchmarks/memory.py

Each layout takes two SFT steps on a random Llama in fresh processes. The peak is the fullest worker's resident set.
"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from nemo_rl.cluster.quiet import silence_libraries

# name: (the model's shape, tokens in a sample, samples in a step, [(workers, dtensor_cfg)])
WORKLOADS: dict[str, tuple[dict[str, int], int, int, list[tuple[int, dict[str, Any]]]]] = {
    "weights": (
        {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "vocab_size": 8192},
        16,
        4,
        [(1, {}), (2, {}), (4, {}), (2, {"tensor_parallel_size": 2}), (4, {"tensor_parallel_size": 4})],
    ),
    "activations": (
        {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12, "vocab_size": 1024},
        8192,
        1,
        [(1, {}), (2, {"context_parallel_size": 2}), (4, {"context_parallel_size": 4})],
    ),
}


def save_model(folder: str, shape: dict[str, int]) -> int:
    silence_libraries()
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**shape, num_attention_heads=4, num_key_value_heads=4))
    model.save_pretrained(folder)
    return model.num_parameters()


def measure(folder: str, tokens: int, samples: int, workers: int, cfg: dict[str, Any]) -> tuple[str, int, int]:
    silence_libraries()
    from nemo_rl.batch import Batch
    from nemo_rl.cluster.placement import plan
    from nemo_rl.cluster.start import start_cluster
    from nemo_rl.config.schema.recipe import SFTRecipe
    from nemo_rl.models.loading import load_config
    from nemo_rl.objectives.supervised import NLLLoss
    from nemo_rl.parallel.dims import ParallelDims
    from nemo_rl.preflight.memory_estimate import worker_memory
    from nemo_rl.training.trainer import build_trainer

    class Probe:  # defined here, so that it travels to the workers by value
        def __init__(self, rank: object) -> None:
            pass

        def peak(self) -> int:
            return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    policy = {"model_name": folder, "max_total_sequence_length": tokens, "train_global_batch_size": samples}
    recipe = SFTRecipe.model_validate(
        {
            "policy": policy | {"train_micro_batch_size": samples, "dtensor_cfg": cfg},
            "cluster": {"device": "cpu", "gpus_per_node": workers},
        }
    )
    batch = Batch.from_lists(
        [[at % 1000 for at in range(tokens)]] * samples, [[False] + [True] * (tokens - 1)] * samples
    )
    with start_cluster(recipe.cluster) as cluster:
        trainer = build_trainer(recipe.policy, cluster.training)
        for _ in range(2):  # the second runs with the optimizer's state in place
            trainer.train(batch, NLLLoss())
        peak = max(cluster.training.create(Probe).call("peak"))
    estimate = worker_memory(recipe, load_config(recipe.policy), plan(recipe.cluster), on_gpus=False)
    return str(ParallelDims.of(recipe.policy, workers)), peak, sum(estimate.values())


def fresh(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    print("| Workload | Layout | Peak, GiB | Share of one worker's | Estimate, GiB | Estimate's error |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or WORKLOADS:
        shape, tokens, samples, layouts = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            title, first = f"{fresh(save_model, folder, shape) / 1e6:.0f}M weights, {tokens * samples:,} tokens", None
            for workers, cfg in layouts:
                layout, peak, estimate = fresh(measure, folder, tokens, samples, workers, cfg)
                first = first or peak
                figures = (
                    f"{peak / 2**30:.2f} | {peak / first:.2f} | {estimate / 2**30:.2f} | {estimate / peak - 1:+.0%}"
                )
                print(f"| {title} | {layout} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
