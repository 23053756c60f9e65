"""Times steps here and in TRL, in turn, on the same model, data, precision and threads.

    uv run --group bench benchmarks/against_trl.py --gsm8k gsm8k/train.jsonl --pairs politeness.json
    uv run --group bench benchmarks/against_trl.py grpo --gsm8k gsm8k/train.jsonl --quick

Each side is one process that takes a step when told to and sleeps meanwhile. Where TRL runs at several micro-batch
sizes, its fastest counts. With a GPU, both sides use it, in bf16 over fp32 master weights.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import sides
from benchmarks.sides import turn

# name: (steps; and on a CPU, TRL's micro-batch sizes in samples and ours in tokens)
WORKLOADS = {
    "grpo": (3, [4], 1024),
    "grpo-long": (2, [2], 1152),
    "sft": (5, [1, 2, 4], 1152),
    "dpo": (5, [1, 2, 4], 1152),
}


def read_rows(workload: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    if workload == "dpo":
        return [
            {"prompt": turn("user", f"{row['instruction']}\n\n{row['input']}".strip())}
            | {side: turn("assistant", row[side]) for side in ("chosen", "rejected")}
            for row in json.loads(args.pairs.read_text(encoding="utf-8"))
        ]
    rows = sides.read_jsonl(args.gsm8k)
    asked = [turn("user", row["question"]) for row in rows]
    if workload == "sft":
        return [
            {"prompt": own, "completion": turn("assistant", row["answer"])}
            for own, row in zip(asked, rows, strict=True)
        ]
    if workload == "grpo":
        return [{"prompt": own} for own in asked]
    # Each question has two worked examples of its own, from the file's end, so that groups cannot share them.
    worked = [own + turn("assistant", row["answer"]) for own, row in zip(asked, rows, strict=True)][::-1]
    return [{"prompt": worked[2 * at] + worked[2 * at + 1] + own} for at, own in enumerate(asked[: len(asked) // 3])]


def measure(workload: str, args: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """Each side's steps."""
    steps, sizes, tokens = WORKLOADS[workload]
    steps, algorithm = args.steps or (2 if args.quick else steps), workload.partition("-")[0]
    per_step = (sides.PROMPTS if algorithm == "grpo" else sides.BATCH) // (4 if args.quick else 1)
    rows = read_rows(workload, args)[: per_step * (steps + 1)]
    sizes = args.trl_micro_batch or (
        ([8, 16, 32] if algorithm == "grpo" else [4, 8]) if args.gpu else sizes[:1] if args.quick else sizes
    )
    runners = {"ours": None} | {f"TRL at {size}": size for size in sizes if not args.alone}
    tokens = 16384 if args.gpu else tokens  # The sides share the device, so ours may not size itself to fill it.
    started, results = {}, {name: [] for name in runners}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        for name, size in runners.items():
            job = sides.Job(algorithm, args.model, rows, per_step, steps, Path(folder, name), args.gpu, size or tokens)
            side = running.enter_context(sides.Side(sides.trl if size else sides.ours, job))
            started[name] = side, side.wait_until_ready()
        for step in range(1, steps + 1):
            for name, (side, start) in started.items():
                results[name].append(side.step(f"{workload} {step} {name}") | {"start": start})
    return results


def report(workload: str, results: dict[str, list[dict[str, float]]]) -> None:
    def middle(name: str, key: str) -> float:
        return median(step[key] for step in results[name])

    def phase(name: str, key: str) -> str:
        if key not in results[name][0]:
            return ""
        shares = [step[f"{key} share"] for step in results[name] if f"{key} share" in step]
        return f"{middle(name, key):.1f}" + (f" ({median(shares):.0%})" if shares else "")

    print(f"\n| {workload} | Step, s | Generation | Reference | Training | Peak, GB | To the first step, s |")
    print("| --- " * 7 + "|")
    for name, steps in results.items():
        seconds = [step["seconds"] for step in steps]
        cells = [
            f"{median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f})",
            *(phase(name, p) for p in sides.PHASES),
        ]
        print(f"| {name}", *cells, f"{steps[-1]['peak'] / 1e9:.2f}", f"{steps[0]['start']:.0f} |", sep=" | ")
    print(f"\nIn brackets: necessary work as a share of {middle('ours', 'rate') / 1e9:.0f} GFLOP/s.")
    if best := min(results.keys() - {"ours"}, key=lambda name: middle(name, "seconds"), default=None):
        pairs = list(zip(results["ours"], results[best], strict=True))
        ratios = sorted(theirs["seconds"] / ours["seconds"] for ours, theirs in pairs)
        print(f"Ours is {median(ratios):.2f}× as fast as {best} ({ratios[0]:.2f}–{ratios[-1]:.2f}, step by step).")
        if not workload.startswith("grpo"):
            print(f"The losses differ by at most {max(abs(a['loss'] - b['loss']) for a, b in pairs):.1e}.")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="by default, all")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training set, as JSONL")
    parser.add_argument("--pairs", type=Path, help="for DPO: JSON with Alpaca's columns, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", help="the sizes to try")
    parser.add_argument("--quick", action="store_true", help="two steps of a quarter of the batch, for tuning")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    args = parser.parse_args()
    workloads = args.workloads or list(WORKLOADS)
    for option in {"pairs" if workload == "dpo" else "gsm8k" for workload in workloads}:
        if not (getattr(args, option) and getattr(args, option).is_file()):
            parser.error(f"--{option} must name a file for these workloads")
    import torch

    args.gpu = torch.accelerator.is_available()
    for workload in workloads:
        report(workload, measure(workload, args))


if __name__ == "__main__":
    main()
