"""Watches the memory, open files and threads of a tiny GRPO run that saves and consolidates at every second step.

    uv run benchmarks/soak.py [--steps 500] [--workers 1]

It exits with status 1 if any of them grows from the run's second fifth to its last.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import tiny
from tests.checkpoints.runs import TinyRun
from tools.kill_and_resume import steps_shown

# One leak in each save would be 150 files or threads over 500 steps, and 40 MiB of staged tensors.
ALLOWED_GROWTH = {"Memory, MiB": 10, "Open files": 3, "Threads": 3, "Processes": 0}


def usage(processes: list[psutil.Process]) -> tuple[float, int, int, int]:
    memory = sum(process.memory_info().rss for process in processes) / 2**20
    return memory, sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes), len(processes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    if options.steps < 100:
        parser.error("--steps must be at least 100")
    fifths: list[list[tuple[float, ...]]] = [[] for _ in range(5)]
    with tempfile.TemporaryDirectory() as scratch:
        run = TinyRun(Path(scratch), "grpo", tiny.save(Path(scratch, "model"), "qwen3"), options.steps, options.workers)
        with run.start("checkpointing.save_consolidated=true") as process:
            while process.popen.poll() is None:
                if 0 < (step := max(steps_shown(process), default=0)) < options.steps:
                    with contextlib.suppress(psutil.Error):
                        family = [psutil.Process(process.popen.pid), *process.family()]
                        fifths[step * 5 // options.steps].append(usage(family))
                time.sleep(0.25)
            if process.finish():
                sys.exit(process.output)

    size, grown = options.steps // 5, False
    print("| Median over steps |", *(f"{index * size + 1}–{(index + 1) * size} |" for index in range(5)))
    print("|---" * 6 + "|")
    for column, (name, allowed) in enumerate(ALLOWED_GROWTH.items()):
        medians = [statistics.median(sample[column] for sample in fifth) for fifth in fifths]
        print(f"| {name} |", *(f"{round(value, 1):g} |" for value in medians))
        grown |= medians[-1] - medians[1] > allowed
    return int(grown)


if __name__ == "__main__":
    sys.exit(main())
