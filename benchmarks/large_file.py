"""How long a large JSONL file takes to start training, and how much memory it adds.

    python benchmarks/large_file.py                  # to the first batch
    python benchmarks/large_file.py --until step     # the real SFT command on a tiny model, to its first step

Each size runs in a new process. Added time and memory are those beyond the same run on a 1 MB file.
The exit status is 1 if a size of up to 1 GB takes over a minute or adds over 1 GB, or if cost grows faster than size.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
MB = 2**20
TIMEOUT = 900
WORDS = "the of a to in is that sum each number twice half apples left first then so total café 12 340 7".split()  # noqa: SIM905


def write_rows(path: Path, size: int, row_bytes: int) -> int:
    """Conversations of about `row_bytes` each, no two alike. Returns how many."""
    generator, written, rows = random.Random(0), 0, 0
    texts = [json.dumps(" ".join(generator.choices(WORDS, k=max(1, (row_bytes - 110) // 10)))) for _ in range(1000)]
    with path.open("w") as file:
        while written < size:
            question, reply = generator.choices(texts, k=2)
            turns = f'{{"role": "user", "content": {question}}}, {{"role": "assistant", "content": {reply}}}'
            written += file.write(f'{{"id": {rows}, "messages": [{turns}]}}\n')
            rows += 1
    return rows


def first_batch(recipe: dict) -> None:
    from nemo_rl.config.schema.data import DataConfig
    from nemo_rl.config.schema.policy import PolicyConfig
    from nemo_rl.data.chat.tokenizer import load_tokenizer
    from nemo_rl.data.loading import load_data
    from nemo_rl.data.sampler import BatchSampler

    policy = PolicyConfig(**recipe["policy"])
    splits = load_data(DataConfig(**recipe["data"]), policy, load_tokenizer(policy), "conversation", seed=0)
    batch = BatchSampler(splits.train, 8, shuffle=True, seed=0, max_epochs=1).next_batch()
    assert batch and len(batch) == 8
    Path(recipe["logger"]["log_dir"], "batch").touch()


def has_stepped(logs: Path) -> bool:
    return any('"train/loss"' in path.read_text() for path in logs.glob("*/metrics.jsonl"))


def watch(command: list[str], reached: Callable[[], bool], output: Path) -> tuple[float, float]:
    """Seconds until `reached`, and the most megabytes that the command and its children held until then."""
    start, peak = time.monotonic(), 0
    with output.open("w") as log:
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
    try:
        while not reached():
            if (process.poll() is not None and not reached()) or time.monotonic() - start > TIMEOUT:
                sys.exit(f"{' '.join(command)} did not get there:\n{output.read_text()[-3000:]}")
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
        seconds = time.monotonic() - start
        process.wait(TIMEOUT)
    finally:
        if process.poll() is None:
            process.kill()
    return seconds, peak / MB


def measure(folder: Path, megabytes: int, row_bytes: int, until: str) -> tuple[int, float, float]:
    data, logs = folder / "rows.jsonl", folder / f"logs-{megabytes}"
    rows = write_rows(data, megabytes * MB, row_bytes)
    logs.mkdir()
    recipe = {
        "sft": {"max_num_steps": 1},
        "policy": {"model_name": str(folder / "model"), "max_total_sequence_length": 512, "train_global_batch_size": 8},
        "data": {"train": {"data_path": str(data)}},
        "logger": {"log_dir": str(logs)},
        "checkpointing": {"checkpoint_dir": str(logs / "checkpoints")},
    }
    config = folder / "recipe.yaml"
    config.write_text(json.dumps(recipe))
    if until == "step":
        command = [sys.executable, "-m", "nemo_rl.cli.main", "sft", "--config", str(config)]
        return rows, *watch(command, lambda: has_stepped(logs), folder / "output.txt")
    command = [sys.executable, __file__, "--recipe", str(config)]
    return rows, *watch(command, (logs / "batch").exists, folder / "output.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[256, 512, 1024])
    parser.add_argument("--row-bytes", type=int, default=700)
    parser.add_argument("--until", choices=["batch", "step"], default="batch")
    parser.add_argument("--recipe", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.recipe:
        return first_batch(json.loads(arguments.recipe.read_text()))

    sys.path.insert(0, str(ROOT))
    from transformers.utils import logging

    from tests import tiny

    logging.disable_progress_bar()
    results, failures = [], []
    with tempfile.TemporaryDirectory() as name:
        tiny.save(Path(name, "model"), "llama")
        print(f"| File (MB) | Rows | Seconds to the first {arguments.until} | Added seconds | Added memory (MB) |")
        print("|---|---|---|---|---|")
        for megabytes in sorted({1, *arguments.megabytes}):
            rows, seconds, memory = measure(Path(name), megabytes, arguments.row_bytes, arguments.until)
            results.append((megabytes, seconds, memory))
            added_seconds, added_memory = seconds - results[0][1], memory - results[0][2]
            print(
                f"| {megabytes:,} | {rows:,} | {seconds:.1f} | {added_seconds:.1f} | {added_memory:.0f} |", flush=True
            )
            if megabytes <= 1024 and (seconds > 60 or added_memory > 1024):
                failures.append(f"{megabytes} MB is over a minute or adds over 1 GB")
    if len(results) > 2:
        base, small, large = results[0], results[1], results[-1]
        for column, cost, noise in ((1, "time", 1.0), (2, "memory", 16)):
            if large[column] - base[column] > (max(small[column] - base[column], 0) + noise) * large[0] / small[0]:
                failures.append(f"{cost} grows faster than size")
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
