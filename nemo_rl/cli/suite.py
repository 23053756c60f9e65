"""`nemo-rl suite`: runs recipes, and checks their metrics against bounds, a baseline and equivalent recipes."""

import argparse
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from nemo_rl.checks.suite import expectations, jobs, summary
from nemo_rl.checks.suite.expectations import Check, Series, SuiteCase, compare, judge, read_metrics
from nemo_rl.config import bundled
from nemo_rl.errors import UserError, printable
from nemo_rl.run.terminal import console

type Baseline = dict[str, dict[str, Series]]

_RECIPES = bundled.EXAMPLES / "configs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=("cpu", "nightly", "release"))
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="the runs to take, named RECIPE.RUN")
    add("--list", action="store_true", help="print the runs' names, and run nothing")
    add("--out", type=Path, metavar="FOLDER", help="for the results; an earlier suite's folder continues that suite")
    add("--root", type=Path, default=_RECIPES, metavar="FOLDER", help="recipes of your own, with expectations")
    add("--baseline", type=Path, metavar="FILE", help="by default, expectations/baseline.json under --root")
    add("--record", action="store_true", help="store the runs that pass as the baseline, instead of comparing with it")
    add("--slurm", type=Path, metavar="SCRIPT", help="submit each run but a rehearsal with this script, as ray.sub")
    add("--time-limit", type=float, default=230, metavar="MINUTES", help="of one job; a run goes on in another")
    add("--jobs", type=int, default=1, metavar="N", help="runs under way at once")


def run(arguments: argparse.Namespace) -> int:
    """Run the chosen cases and write the summaries. Return the exit status, which is 1 if any check fails."""
    cases = _chosen(arguments)
    if arguments.list:
        console.print("\n".join(case.name for case in cases))
        return 0
    if arguments.jobs < 1 or not 0 < arguments.time_limit < 1e6:
        raise UserError("--jobs and --time-limit must be above 0")
    if arguments.slurm and not (shutil.which("sbatch") and arguments.slurm.is_file()):
        raise UserError(f"--slurm {arguments.slurm} needs that file and `sbatch`; leave it out to run on this machine")
    stored = arguments.baseline or arguments.root / "expectations" / "baseline.json"
    baseline = _read_baseline(stored, needed=bool(arguments.baseline) and not arguments.record)
    out = (arguments.out or Path("results", time.strftime(f"suite-{arguments.suite}-%Y%m%d-%H%M%S"))).absolute()
    console.print(f"{len(cases)} run(s), in {out}. If it is cut short, add --out with that folder to go on.")

    def execute(case: SuiteCase) -> jobs.JobResult:
        outcome = jobs.execute(case, out / case.name, arguments.time_limit, arguments.slurm)
        console.print(f"  {case.name} took {outcome.seconds:.0f} s in {outcome.jobs} job(s)", style="dim")
        return outcome

    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(pool.map(execute, cases))
    compared = None if arguments.record else baseline
    results = [_result(case, outcome, out, compared) for case, outcome in zip(cases, outcomes, strict=True)]
    summary.write_junit(out / "junit.xml", arguments.suite, results)
    summary.write_html(out / "summary.html", arguments.suite, results)
    for case, result in zip(cases, results, strict=True):
        for failure in result.failures:
            console.print(printable(f"{result.name}: {failure}"), style="red")
        if arguments.record and case.compared and not result.failures:
            metrics = read_metrics(out / case.name)
            baseline[case.name] = {metric: metrics.get(metric, {}) for metric in case.compared}
    if arguments.record:
        _write_baseline(stored, baseline)
    elif absent := sum(bool(case.compared) and case.name not in baseline for case in cases):
        console.print(f"{absent} run(s) have no baseline in {stored}; --record stores one.", style="yellow")
    console.print(f"{summary.headline(arguments.suite, results)}. See {out / 'summary.html'}", style="bold")
    return int(any(result.failures for result in results))


def _chosen(arguments: argparse.Namespace) -> list[SuiteCase]:
    cases, names = expectations.cases(arguments.root, arguments.suite), set()
    for pattern in arguments.only:
        found = [case for case in cases if fnmatchcase(case.name, pattern) or case.recipe.stem == pattern]
        if not found:
            raise UserError(f"no run of `{arguments.suite}` under {arguments.root} matches {pattern}; try --list")
        names |= {case.name for case in found} | {case.twin for case in found}
    return [case for case in cases if case.name in names]


def _result(case: SuiteCase, outcome: jobs.JobResult, out: Path, baseline: Baseline | None) -> summary.Result:
    metrics = read_metrics(out / case.name)
    checks = [Check("exit status 0", not outcome.status, str(outcome.status)), *judge(case.expectation, metrics)]
    if case.twin:
        checks += compare(case, metrics, read_metrics(out / case.twin), case.twin)
    if baseline is not None and case.name in baseline:
        checks += compare(case, metrics, baseline[case.name], "the baseline")
    elif baseline is not None and case.compared:
        checks.append(Check("the baseline", None, "none is stored"))
    output = (out / case.name / jobs.OUTPUT).read_text(encoding="utf-8", errors="replace")
    return summary.Result(case.name, outcome.seconds, checks, output[-4000:])


def _read_baseline(file: Path, needed: bool) -> Baseline:
    try:
        return TypeAdapter(Baseline).validate_json(file.read_bytes()) if needed or file.exists() else {}
    except (OSError, ValidationError):
        raise UserError(f"{file} is not a baseline; name one that --record wrote") from None


def _write_baseline(file: Path, baseline: Baseline) -> None:
    """Write the baseline with one line for each run, so that a diff shows which runs have changed."""
    rounded = json.loads(json.dumps(baseline), parse_float=lambda text: float(f"{float(text):.6g}"))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("{\n" + ",\n".join(f"{json.dumps(n)}: {json.dumps(rounded[n])}" for n in sorted(rounded)) + "\n}\n")
