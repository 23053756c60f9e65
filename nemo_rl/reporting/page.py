"""Renders the report from `page.html`. Every value is escaped, and the page has no script and loads nothing."""

import json
import logging
import math
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from nemo_rl.config.files import leaves
from nemo_rl.config.secrets import Secrets
from nemo_rl.config.tree import show
from nemo_rl.errors import UserError, printable
from nemo_rl.redaction import HIDDEN, STAND_IN, redact
from nemo_rl.reporting import chart
from nemo_rl.reporting.findings import findings
from nemo_rl.reporting.folder import RunFolder

logger = logging.getLogger(__name__)

MAX_RUNS, MAX_CHARACTERS, MAX_TURNS, BINS = 10, 4000, 200, 8
_VALIDATION = re.compile(r"validation(-.+)?/(accuracy|loss|val_loss)")
_HEALTH = ("accuracy", "approx_entropy", "mean_gen_tokens_per_sample", "mean_turns", "grad_norm")
_TIMING, _TOTAL = "timing/train/", "timing/train/total_step_time"


def write_page(runs: Sequence[RunFolder], output: Path) -> None:
    """Write the report about `runs` to `output`, and log its warnings."""
    if not 1 <= len(runs) <= MAX_RUNS:
        raise UserError(f"a report tells apart 1 to {MAX_RUNS} runs, but {len(runs)} were named")
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report would be written to {output}; name a file that ends in .html")
    differences = _differences(runs)
    views = [_view(run, name) for run, name in zip(runs, _names(runs), strict=True)]
    names = sorted({name for run in runs for name in run.metrics})
    results, main = main_metrics(names)
    last = max(run.last_step for run in runs)
    charts = {name: chart.chart(name, [run.metrics.get(name, {}) for run in runs], last) for name in names}

    page = template("page.html").render(
        runs=views,
        results=results,
        main=[charts.pop(name) for name in main],
        others=list(charts.values()),
        phases=list(dict.fromkeys(phase for view in views for phase in view["phases"])),
        slowest=max(sum(view["phases"].values()) for view in views),
        differences=differences,
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"the report cannot be written to {output} ({error.strerror}); name another file") from error
    for view in views:
        for title, text in view["warnings"]:
            logger.warning("%s: %s. %s", view["name"], title, text)


def figure(charts: Sequence[chart.Chart], names: Sequence[str]) -> str:
    """Draw charts as one standalone SVG image, two to a row. `names` labels the curves, which all charts share."""
    return str(vars(template("chart.svg").module)["figure"](charts, names))


def main_metrics(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return those of `names` that are a run's results, and then the same followed by those that show its health."""
    results = [name for name in ("train/reward", *filter(_VALIDATION.fullmatch, names), "train/loss") if name in names]
    return results, results + [name for own in _HEALTH if (name := f"train/{own}") in names]


def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"text": _text, "show": lambda value: "" if value is ... else printable(show(value))}
    environment.filters["turns"] = _turns
    environment.filters["seconds"] = lambda value: f"{value:.1f}" if value >= 1 else f"{value:.2g}"
    environment.globals["frame"] = chart  # pyright: ignore[reportArgumentType]
    return environment.get_template(name)


def _differences(runs: Sequence[RunFolder]) -> dict[str, list[Any]]:
    """Return each run's value, or `...` for none, of the keys in which the recipes differ.

    An earlier version stored its secrets, so they are hidden here. A key that holds one in any run is hidden in all.
    """
    settings = [leaves(Secrets(run.config).hidden(run.config), lists=True) for run in runs]
    rows = {}
    for key in sorted({key for own in settings for key in own if not key.startswith("logger.")}):
        row = [own.get(key, ...) for own in settings]
        if any(value != row[0] for value in row):
            secret = any(STAND_IN.search(str(value)) for value in row)
            rows[key] = [HIDDEN if secret and v is not ... and not STAND_IN.search(str(v)) else v for v in row]
    return rows


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """Name each run by its path below the runs' common folder. A bare `exp_NNN` gets its parent's name too."""
    paths = [Path(os.path.abspath(run.path)) for run in runs]
    common = os.path.commonpath([path.parent.parent if path.name[:4] == "exp_" else path.parent for path in paths])
    return [os.path.relpath(path, common) for path in paths]


def _view(run: RunFolder, name: str) -> dict[str, Any]:
    """Collect the values that the template shows for one run."""
    trained, validated = run.sampled_steps("train"), run.sampled_steps("val")
    chosen = [("val", step) for step in validated[:1] + validated[-1:]] + [("train", step) for step in trained[-1:]]
    samples = {(kind, step): run.samples(kind, step) for kind, step in dict.fromkeys(chosen)}
    seconds = {key: [s for s in points.values() if s >= 0] for key, points in run.metrics.items() if _TIMING in key}
    steps, total = max(map(len, seconds.values()), default=0) or 1, sum(seconds.pop(_TOTAL, []))
    phases = {key.removeprefix(_TIMING).replace("_", " "): sum(own) / steps for key, own in seconds.items()}
    phases["other"] = total / steps - sum(phases.values())
    return {
        "name": name,
        "model": leaves(run.config).get("policy.model_name", ""),
        "steps": run.last_step,
        "time": timedelta(seconds=round(total)) if 0 < total < 1e9 else "",
        "ends": {key: [own[step] for step in sorted({min(own), max(own)})] for key, own in run.metrics.items()},
        "warnings": list(findings(run, samples["train", trained[-1]] if trained else [])),
        "phases": {phase: own for phase, own in phases.items() if own > 0.002 * total / steps},
        "samples": {key: _by_reward(own) for key, own in samples.items() if own},
    }


def _by_reward(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Bin the samples by reward, best first. Each bin has its count and up to three examples."""
    ranked = sorted((s for s in samples if math.isfinite(s["rewards"])), key=lambda sample: -sample["rewards"])
    rewards = [sample["rewards"] for sample in ranked]
    few, bins = len(set(rewards)) <= BINS, {}
    for sample, reward in zip(ranked, rewards, strict=True):
        band = reward if few else min(BINS - 1, int(BINS * (reward - rewards[-1]) / (rewards[0] - rewards[-1])))
        bins.setdefault(band, []).append(sample)
    spans = (dict.fromkeys(f"{own[end]['rewards']:.3g}" for end in (-1, 0)) for own in bins.values())
    bands = [(f"Reward {' to '.join(span)}", own) for span, own in zip(spans, bins.values(), strict=True)]
    bands += [("No reward", failed)] if (failed := [s for s in samples if math.isnan(s["rewards"])]) else []
    shown = [(label, len(own), own[:: math.ceil(len(own) / 3)]) for label, own in bands]
    return {"count": len(samples), "mean": fmean(rewards) if rewards else None, "bands": shown}


def _turns(sample: dict[str, Any]) -> list[tuple[Any, list[tuple[str, Any]]]]:
    """Return the role of each of a sample's messages, with the style and text of its reasoning, content and calls."""
    turns, messages = [], sample.get("messages")
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            own, calls = message.get("role") == "assistant", message.get("tool_calls")
            parts = [
                ("reasoning", message.get("reasoning_content")),
                ("reply" if own else "context", message.get("content")),
            ]
            parts += [("call", _call(call)) for call in calls] if isinstance(calls, list) else []
            turns.append((message.get("role", ""), [(style, text) for style, text in parts if text]))
    if (more := len(turns) - MAX_TURNS) > 0:
        turns[MAX_TURNS // 2 : -MAX_TURNS // 2] = [("", [("context", f"[… {more:,} messages left out …]")])]
    return turns


def _call(call: Any) -> Any:
    match call:
        case {"function": {"name": name, "arguments": dict(arguments)}}:
            return f"{name}({', '.join(f'{k}={json.dumps(v, ensure_ascii=False)}' for k, v in arguments.items())})"
    return call


def _text(value: Any) -> str:
    """Shorten a long value for the page, and escape characters that are invisible or change the text's direction."""
    text, half = redact(str(value)), MAX_CHARACTERS // 2
    if len(text) > MAX_CHARACTERS:
        text = f"{text[:half]}\n[… {len(text) - MAX_CHARACTERS:,} characters left out …]\n{text[-half:]}"
    return printable(text)
