"""Kills tiny runs at random moments, restarts each with the same command, and compares it with an unbroken run.

    uv run tools/kill_and_resume.py [--kills 50] [--seed 0] [override ...]

It exits with status 1 unless weights, optimizer state, metrics and samples are all the same, bit for bit.
"""

import argparse
import itertools
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import tiny
from tests.checkpoints.runs import Process, TinyRun, differences

ALGORITHMS = ("grpo", "sft", "dpo")
STEPS_PER_KILL, SPARE_STEPS = 5, 12


@dataclass
class Result:
    """One trial's number of steps, how many of its kills came during a save, and what went wrong."""

    steps: int
    during_saves: int = 0
    problems: list[str] = field(default_factory=list)


def steps_shown(process: Process) -> list[int]:
    return [int(number) for number in re.findall(r"^step +(\d+)/", process.output, re.MULTILINE)]


def kill(run: TinyRun, process: Process, step: int, aim_at_save: bool, draw: random.Random) -> None:
    """Send SIGKILL about one step's time after `step` or, with `aim_at_save`, soon after the next save begins."""
    process.until(lambda: "validation" in process.output or steps_shown(process))
    process.family()
    process.until(lambda: max(steps_shown(process), default=0) >= step)
    if aim_at_save:
        process.until(lambda: any(run.checkpoints.glob("tmp_step_*")))
    time.sleep(draw.uniform(0, 0.05 if aim_at_save else 0.15))
    process.signal(signal.SIGKILL)


def trial(
    folder: Path, model: str, algorithm: str, workers: int, kills: int, seed: int, overrides: Sequence[str] = ()
) -> Result:
    """Kill and restart one run `kills` times, and compare its end with that of an unbroken run."""
    draw = random.Random(f"{seed} {algorithm} {workers}")
    result = Result(kills * STEPS_PER_KILL + SPARE_STEPS)
    unbroken, broken = (TinyRun(folder / name, algorithm, model, result.steps, workers) for name in ("whole", "killed"))
    with unbroken.start(*overrides) as control:
        for attempt in range(kills + 1):
            committed = max(broken.saved(), default=0)
            with broken.start(*overrides) as process:
                if attempt < kills:
                    kill(broken, process, attempt * STEPS_PER_KILL + draw.randint(3, 7), attempt % 2 == 0, draw)
                if (status := process.finish()) != (-signal.SIGKILL if attempt < kills else 0):
                    result.problems.append(f"start {attempt + 1} ended with status {status}:\n{process.output}")
                    return result
            result.during_saves += any(broken.checkpoints.glob("tmp_step_*"))
            if steps_shown(process)[:1] != [committed + 1] or max(broken.saved(), default=0) < committed:
                result.problems.append(f"start {attempt + 1} did not go on from step {committed}:\n{process.output}")
        if control.finish():
            result.problems.append(f"the unbroken run failed:\n{control.output}")
            return result

    metrics = broken.metrics()
    if (logged := [line["step"] for line in metrics]) != list(range(result.steps + 1)):
        result.problems.append(f"the log has the steps {logged}")
    if not all(line["train/grad_norm"] > 0 for line in metrics[1:]):
        result.problems.append("a step had no gradient, so it proves nothing")
    if names := differences(broken.outcome(), unbroken.outcome()):
        result.problems.append(f"{len(names)} things differ from the unbroken run, such as {', '.join(names[:3])}")
    if broken.saved() != unbroken.saved() or any(broken.checkpoints.glob("tmp_*")):
        result.problems.append(f"it leaves {sorted(path.name for path in broken.checkpoints.iterdir())}")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="in all; about a fifth go to the runs on two workers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", help="for every run, such as policy.megatron_cfg.enabled=true")
    options = parser.parse_args()
    if options.kills < 2 * len(ALGORITHMS):
        parser.error(f"--kills must be at least {2 * len(ALGORITHMS)}, one for each run")
    on_two = max(1, options.kills // 5 // len(ALGORITHMS))
    on_one = options.kills - on_two * len(ALGORITHMS)
    failed = False
    print("| Algorithm | Workers | Steps | Kills | During a save | Result |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save(Path(scratch, "model"), "qwen3")
        for workers, (index, algorithm) in itertools.product((1, 2), enumerate(ALGORITHMS)):
            kills = on_two if workers == 2 else len(range(index, on_one, len(ALGORITHMS)))
            folder = Path(scratch, f"{algorithm}_{workers}")
            result = trial(folder, model, algorithm, workers, kills, options.seed, options.overrides)
            verdict = "FAILED" if result.problems else "bit-identical"
            print(f"| {algorithm.upper()} | {workers} | {result.steps} | {kills} | {result.during_saves} | {verdict} |")
            print(*result.problems, sep="\n", end="\n" * bool(result.problems), flush=True)
            failed |= bool(result.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
