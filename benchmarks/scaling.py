"""How time and memory grow with the size of a step.

    uv run benchmarks/scaling.py [worker] [head]

worker: SFT steps of 16 and 160 samples on a small random Llama, under one token budget.
head:   log-probs and their gradient for 8,192 tokens, with a vocabulary of 150,000 and a hidden size of 576.

Each measurement has a process of its own. Memory is the rise of its peak resident set. Times are CPU seconds.
Sizes that are compared take turns for three rounds, and the median counts.
"""

import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median_low

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.memory import fresh, save_model
from nemo_rl.cluster.quiet import silence_libraries

ROUNDS = 3


def resident(field: str) -> float:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e9


class Watch:
    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        self._memory, self._start = resident("VmRSS"), time.process_time()

    def read(self) -> tuple[float, float]:
        return time.process_time() - self._start, resident("VmHWM") - self._memory


def worker(samples: int) -> tuple[float, float]:
    silence_libraries()
    import torch

    from nemo_rl.batch import Batch
    from nemo_rl.cluster.local import LocalGroup
    from nemo_rl.config.schema.policy import PolicyConfig
    from nemo_rl.objectives.supervised import NLLLoss
    from nemo_rl.training.trainer import build_trainer

    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 4096})
        trainer = build_trainer(PolicyConfig(model_name=folder, max_total_sequence_length=2048), LocalGroup("cpu"))
        batch = Batch.from_lists(torch.randint(4096, (samples, 256)).tolist(), [[False] + [True] * 255] * samples)
        first = Watch()
        trainer.train(batch.select(range(16)), NLLLoss())
        start = time.process_time()
        trainer.train(batch, NLLLoss())
        return time.process_time() - start, first.read()[1]


def head(tokens: int) -> tuple[float, float]:
    silence_libraries()
    import torch

    from nemo_rl.objectives.interface import TokenLogprobs
    from nemo_rl.training.heads.logprobs import Vocabulary, token_logprobs

    hidden, weight = torch.randn(tokens, 576, requires_grad=True), torch.nn.Parameter(torch.randn(150_000, 576) / 24)
    targets, watch = torch.randint(len(weight), (tokens,)), Watch()
    token_logprobs(hidden, weight, None, targets, Vocabulary(len(weight)), TokenLogprobs())["logprobs"].sum().backward()
    seconds, memory = watch.read()
    return seconds, memory - weight.nbytes / 1e9  # less its gradient


def main() -> None:
    plans = {"worker": (worker, [16, 160]), "head": (head, [8192])}
    for name in sys.argv[1:] or plans:
        function, sizes = plans[name]
        rounds = [[fresh(function, size) for size in sizes] for _ in range(ROUNDS if len(sizes) > 1 else 1)]
        found = [median_low(own) for own in zip(*rounds, strict=True)]
        for size, (seconds, memory) in zip(sizes, found, strict=True):
            print(f"{name} at {size}: {seconds:.2f} s ({seconds / found[0][0]:.1f}×), {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
