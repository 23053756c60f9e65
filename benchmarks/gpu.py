"""Runs the `gpu` tests, times five workloads on one GPU here and in TRL, and prints each figure beside its aim.

    uv run --group bench benchmarks/gpu.py --tokenizer Qwen/Qwen3-1.7B --gsm8k gsm8k/train.jsonl
    python benchmarks/gpu.py math sft --tokenizer tokenizer/ --gsm8k train.jsonl --no-tests --minutes 9

The models have published shapes and random weights, so with a tokenizer on disk it needs no network. The sides run one
after the other, each with the whole device. `caps` runs the recipes for 12 and 24 GB with only that much memory left
free. `fp8` compares vLLM in bf16 and in FP8, and `megatron` runs `sft` on both back ends. These two run only if
named, since they need other environments. The exit status is 1 if a test fails, or a side or one of those recipes does
not finish.
"""

import argparse
import hashlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from typing import Any

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from benchmarks import gpu_caps, sides
from benchmarks.floors import Rates, decode_floors, measure_rates
from benchmarks.gpu_workloads import FP8, FP8_SIDES, MEGATRON_SIDES, WORKLOADS, Workload, save_random_model
from nemo_rl import env_vars

TESTS = "gpu and not (engines or mcore)"
DECODE_AIM, FIRST_STEP_AIM_S, PROB_ERROR_AIM = 2, 30, 1.02
type Row = tuple[str, str, str, bool | None]
"""A figure's name, its value, its aim, and whether it meets that. None says that it was not judged."""


@dataclass
class Outcome:
    """What one process of a side measured, as far as it came."""

    steps: list[dict[str, float]] = field(default_factory=list)
    first_step_s: float | None = None
    """From the launch to the end of the first step."""
    decoding: sides.Decoding | None = None
    failure: str | None = None

    def warm(self, key: str) -> float | None:
        """The median over the steps after the first."""
        return median(step[key] for step in self.steps[1:]) if self.steps[1:] else None


def in_own_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call a function elsewhere, so that this process holds none of the GPU's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_tests(deadline: float | None) -> str | None:
    """Return what went wrong, if anything did."""
    command, limit = [sys.executable, "-m", "pytest", "-q", "-m", TESTS], deadline and deadline - time.perf_counter()
    try:
        status = subprocess.run(command, cwd=ROOT, stdout=sys.stderr, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        return "ran out of time"
    return f"failed with status {status}" if status else None


def model_folder(workload: Workload, args: argparse.Namespace) -> Path:
    """The workload's model, which is made once and kept."""
    key = hashlib.sha256(repr((workload.shape, args.tokenizer)).encode()).hexdigest()[:8]
    if not (folder := args.models / f"{workload.model}-{key}").is_dir():
        unfinished = folder.with_name(f"{folder.name}.partial")
        in_own_process(save_random_model, workload.shape, args.tokenizer, unfinished, not args.shrunk)
        unfinished.rename(folder)
    return folder


def run_side(
    label: str, target: Callable[..., None], job: sides.Job, deadline: float | None, *, decode: bool = False
) -> Outcome:
    outcome = Outcome()
    try:
        with sides.Side(target, job, deadline) as side:
            side.wait_until_ready()
            for step in range(1, job.steps + 1):
                outcome.steps.append(side.step(f"{label} {step}"))
                outcome.first_step_s = outcome.first_step_s or time.perf_counter() - side.launched
            outcome.decoding = side.decoding() if decode else None
    except TimeoutError:
        outcome.failure = "ran out of time"
    except (EOFError, ConnectionError):
        outcome.failure = "failed; its error is above"
    return outcome


def measure(name: str, workload: Workload, args: argparse.Namespace) -> dict[str, Outcome]:
    """Run ours, then TRL, then one step of ours again, which finds its compiled code in the cache."""
    if args.deadline and time.perf_counter() > args.deadline:
        return {side: Outcome(failure="ran out of time") for side in ("ours", "TRL", "ours again")}
    model, rows = str(model_folder(workload, args)), workload.rows(sides.read_jsonl(args.gsm8k))
    with tempfile.TemporaryDirectory() as folder:
        ours = sides.Job(
            *(workload.algorithm, model, rows, workload.per_step, workload.steps, Path(folder, "ours")),
            gpu=not args.shrunk,
            micro_batch=None,
            samples=workload.samples,
            new_tokens=workload.new_tokens,
            stop_ids=workload.stop_ids,
            max_length=8192,
            lora_rank=workload.lora_rank,
        )
        micro_batch, liger = args.trl_micro_batch or workload.trl_micro_batch, workload.liger and args.has_liger
        trl = replace(ours, folder=Path(folder, "trl"), micro_batch=micro_batch, liger=liger)
        again = replace(ours, folder=Path(folder, "again"), steps=1)
        return {
            "ours": run_side(f"{name} ours", sides.ours, ours, args.deadline, decode=workload.algorithm == "grpo"),
            "TRL": Outcome() if args.alone else run_side(f"{name} TRL", sides.trl, trl, args.deadline),
            "ours again": run_side(f"{name} ours again", sides.ours, again, args.deadline),
        }


def figures(workload: Workload, outcomes: dict[str, Outcome], rates: Rates, has_liger: bool) -> Iterator[Row]:
    """The table's rows for a workload. A figure that was not measured keeps its row if it has an aim."""
    ours, trl, again, missing = outcomes["ours"], outcomes["TRL"], outcomes["ours again"], "not measured"
    for name, outcome in outcomes.items():
        if outcome.failure:
            yield name, outcome.failure, "", None
        if seconds := outcome.warm("seconds"):
            phases = [(phase, outcome.warm(phase)) for phase in sides.PHASES if phase in outcome.steps[0]]
            parts = [f"{phase} {own:.2f}" for phase, own in phases]
            parts += [f"{outcome.warm('new_tokens'):.0f} new tokens a sample"] * bool(workload.samples)
            parts.append(f"peak {outcome.steps[-1]['peak'] / 1e9:.1f} GB")
            yield f"A step, {name}", f"{seconds:.2f} s ({', '.join(parts)})", "", None

    our_step, their_step = ours.warm("seconds"), trl.warm("seconds")
    ratio = their_step / our_step if our_step and their_step else None
    shown, aim = f"{ratio:.2f}×" if ratio else missing, f"at least {workload.aim}×"
    met = ratio >= workload.aim if ratio else None
    if workload.liger and not has_liger:
        yield "Speed against TRL", shown, "", None
        shown, met = f"{missing}: Liger is not installed", None
    yield "Speed against TRL" + " with Liger" * workload.liger, shown, aim, met

    shown, mfu = missing, None
    if seconds := ours.warm("training"):
        floor = ours.warm("flops") / rates.matrix
        mfu = median(step["flops"] / step["training"] for step in ours.steps[1:]) / rates.matrix
        shown = f"{mfu:.0%} ({seconds:.2f} s, floor {floor:.2f} s)"
    aim = f"at least {workload.mfu_aim:.0%}" if workload.mfu_aim else ""
    yield "Training's MFU", shown, aim, mfu >= workload.mfu_aim if mfu and workload.mfu_aim else None

    if workload.algorithm == "grpo":
        shown, met = missing, None
        if (run := ours.decoding) and (floors := decode_floors(workload.shape, rates, run.prompts, run.lengths)):
            step, floor = run.seconds / len(floors), mean(floors)
            shown = f"{step / floor:.2f}× ({1e3 * step:.2f} ms, floor {1e3 * floor:.2f} ms)"
            met = step <= DECODE_AIM * floor if step >= floor else None  # Under its floor, the timing is at fault.
        yield "A decode step against its floor", shown, f"at most {DECODE_AIM}×", met
        error = max((step["prob_error"] for step in ours.steps), default=None)
        shown, met = (f"{error:.4f}", error < PROB_ERROR_AIM) if error else (missing, None)
        yield "`token_mult_prob_error`, worst step", shown, f"under {PROB_ERROR_AIM}", met
    elif ours.steps and trl.steps:
        yield "First loss, ours and TRL's", f"{ours.steps[0]['loss']:.4f}, {trl.steps[0]['loss']:.4f}", "", None

    shown, met = missing, None
    if again.first_step_s and ours.first_step_s:
        shown = f"{again.first_step_s:.0f} s ({ours.first_step_s:.0f} s in the first run)"
        met = again.first_step_s <= FIRST_STEP_AIM_S
    yield "Launch to the first step's end, warm cache", shown, f"at most {FIRST_STEP_AIM_S} s", met


def measure_megatron(args: argparse.Namespace) -> dict[str, Outcome]:
    workload, outcomes = WORKLOADS["sft"].shrunk() if args.shrunk else WORKLOADS["sft"], {}
    model, rows = str(model_folder(workload, args)), workload.rows(sides.read_jsonl(args.gsm8k))
    for name, cfg in MEGATRON_SIDES.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments = "sft", model, rows, workload.per_step, workload.steps, Path(folder, "run")
            job = sides.Job(*arguments, gpu=not args.shrunk, micro_batch=None, max_length=8192, megatron_cfg=cfg)
            outcomes[name] = run_side(name, sides.ours, job, args.deadline)
    return outcomes


def megatron_figures(outcomes: dict[str, Outcome], rates: Rates) -> Iterator[Row]:
    """Each side's step, with its last loss to show that all have trained alike, and what the fusions gain."""
    for name, outcome in outcomes.items():
        shown = outcome.failure or "not measured"
        if not outcome.failure and (seconds := outcome.warm("training")):
            mfu = median(step["flops"] / step["training"] for step in outcome.steps[1:]) / rates.matrix
            shown = f"{seconds:.2f} s (MFU {mfu:.0%}, last loss {outcome.steps[-1]['loss']:.4f})"
        yield f"Training, {name}", shown, "", None
    fused, plain = (outcomes[name].warm("training") for name in ("Megatron", "Megatron, unfused"))
    shown, met = (f"{plain / fused:.2f}×", plain > fused) if fused and plain else ("not measured", None)
    yield "Speed against unfused Megatron", shown, "above 1×", met


def under_caps(args: argparse.Namespace) -> Iterator[Row]:
    """Run each recipe for a small GPU, and yield whether it finished within that card's memory."""
    workload = WORKLOADS["lora"].shrunk() if args.shrunk else WORKLOADS["lora"]
    for name, card in gpu_caps.RECIPES.items():
        shown, met = "not measured: ran out of time", None
        if not args.deadline or time.perf_counter() < args.deadline:
            try:
                model = str(model_folder(workload, args))
                peak, cap = in_own_process(gpu_caps.run, name, model, args.gsm8k, not args.shrunk)
                shown, met = f"peak {peak / 2**30:.1f} of {cap / 2**30:.1f} GiB", peak <= cap
            except Exception as error:  # running out of memory is the result that this looks for
                traceback.print_exception(error)
                shown, met = "failed; its error is above", False
        yield f"`{name}`", shown, f"runs in the memory of the {card}", met


def in_fp8(args: argparse.Namespace) -> Iterator[Row]:
    """Run GRPO on vLLM in each precision, and yield its generation time and how far its samples are from the policy."""
    workload, plain = FP8.shrunk() if args.shrunk else FP8, None
    model, rows = str(model_folder(workload, args)), workload.rows(sides.read_jsonl(args.gsm8k))
    sizes = {"samples": workload.samples, "new_tokens": workload.new_tokens, "gpu": not args.shrunk}
    for name, cfg in FP8_SIDES.items():
        with tempfile.TemporaryDirectory() as folder:
            what = ("grpo", model, rows, workload.per_step, workload.steps, Path(folder, "ours"))
            job = sides.Job(*what, **sizes, micro_batch=None, vllm_cfg=cfg)
            outcome = run_side(f"fp8 {name}", sides.ours, job, args.deadline)
        if not (shown := outcome.failure) and (seconds := outcome.warm("generation")):
            plain = seconds if name == "bf16" else plain
            shown = f"{seconds:.2f} s" + (f", {plain / seconds:.2f}× as fast as bf16" if plain else "")
            shown += f"; a step takes {outcome.warm('seconds'):.2f} s"
            shown += f"; `token_mult_prob_error` {max(step['prob_error'] for step in outcome.steps):.4f}"
        yield f"Generation, {name}", str(shown), "stays within `max_logprob_drift`", not outcome.failure


def print_table(rows: list[tuple[str, Row]], rates: Rates, shrunk: bool) -> None:
    if shrunk:
        print("\nTHIS IS NO MEASUREMENT. Toy models ran on a CPU, to show that the script works.")
    print(
        f"\nOn {rates.device}, which copies {rates.copy / 1e9:.0f} GB/s and reaches {rates.matrix / 1e12:.1f} TFLOP/s."
    )
    print("\n| Workload | Figure | Measured | Aim | Met |\n" + "| --- " * 5 + "|")
    for workload, (*cells, met) in rows:
        print(f"| {workload}", *cells, f"{'' if shrunk or met is None else 'yes' if met else 'NO'} |", sep=" | ")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        choices=[*WORKLOADS, "caps", "fp8", "megatron"],
        help="by default, all but fp8 and megatron",
    )
    add("--tokenizer", required=True, help="a folder or a Hub name; it needs a chat template")
    add("--gsm8k", type=Path, required=True, help="GSM8K's training set, as JSONL")
    add("--models", type=Path, default=env_vars.cache_dir() / "benchmarks", help="where the random models are kept")
    add("--minutes", type=float, help="after this time, stop and print what has been measured")
    add("--no-tests", action="store_true", help="leave the tests out")
    add("--alone", action="store_true", help="leave TRL out")
    add("--trl-micro-batch", type=int, help="in samples, in place of each workload's own")
    add("--shrunk", action="store_true", help="run toy sizes on a CPU, which proves the script and measures nothing")
    args = parser.parse_args()
    args.deadline = args.minutes and time.perf_counter() + 60 * args.minutes
    args.has_liger = find_spec("liger_kernel") is not None and not args.shrunk  # Its kernels need a GPU.
    if not args.gsm8k.is_file():
        parser.error(f"--gsm8k={args.gsm8k} is not a file")
    import torch

    if torch.cuda.is_available() == args.shrunk:
        hidden = "--shrunk is for a CPU; hide the GPU with CUDA_VISIBLE_DEVICES="
        parser.error(hidden if args.shrunk else "there is no CUDA device; --shrunk tries the script on a CPU")

    rates, rows, failed = in_own_process(measure_rates, not args.shrunk), [], False
    if not args.no_tests:
        failed = bool(failure := run_tests(args.deadline))
        shown = failure or ("skipped, with no GPU" if args.shrunk else "passed")
        rows.append(("", (f"`pytest -m '{TESTS}'`", shown, "passes", not failed)))
    for name in args.workloads or [*WORKLOADS, "caps"]:
        if name in ("caps", "fp8"):
            rows += (runs := [(f"`{name}`", row) for row in (under_caps if name == "caps" else in_fp8)(args)])
            failed |= not all(row[-1] for _, row in runs)
            continue
        if name == "megatron":
            outcomes = measure_megatron(args)
            failed |= any(outcome.failure for outcome in outcomes.values())
            rows += [("`megatron`", row) for row in megatron_figures(outcomes, rates)]
            continue
        workload = WORKLOADS[name].shrunk() if args.shrunk else WORKLOADS[name]
        outcomes = measure(name, workload, args)
        failed |= any(outcome.failure for outcome in outcomes.values())
        rows += [(f"`{name}`", row) for row in figures(workload, outcomes, rates, args.has_liger)]
    print_table(rows, rates, args.shrunk)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
