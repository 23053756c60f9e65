"""Draws a metric of several runs over each other, as a small SVG on standard output.

uv run tools/plot_curves.py train/reward Automodel=logs/quickstart/exp_001 Megatron=logs/quickstart/exp_002
"""

import argparse
import json
from html import escape
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM, TICKS = 560, 280, 48, 16, 28, 36, 4
# Each is thinner than the one before, so that equal curves can all be seen.
STYLES = [("#9ecae1", 7), ("#d94801", 2), ("#000000", 1)]


def curve(folder: Path, metric: str) -> list[tuple[int, float]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[metric]) for line in lines if metric in line]


def draw(metric: str, curves: dict[str, list[tuple[int, float]]]) -> str:
    steps, values = zip(*(point for points in curves.values() for point in points), strict=True)
    last, low, high = max(*steps, 1), min(*values, 0), max(*values, 1)

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / last, 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - low) / (high - low), 1)

    def text(at_x: float, at_y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', text(LEFT, 16, metric)]
    parts.append(text(x(last / 2), HEIGHT - 4, "step", "middle"))
    for tick in range(TICKS + 1):
        value, step = low + (high - low) * tick / TICKS, round(last * tick / TICKS)
        parts.append(f'<path d="M{x(0)} {y(value)}H{x(last)}" stroke="#ddd"/>')
        parts += [text(LEFT - 6, y(value) + 4, f"{value:.3g}", "end"), text(x(step), y(low) + 16, str(step), "middle")]
    for index, ((name, points), (colour, width)) in enumerate(zip(curves.items(), STYLES, strict=False)):
        style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        parts.append(f'<polyline points="{" ".join(f"{x(s)},{y(v)}" for s, v in points)}" {style}/>')
        row = y(low) - 16 * (len(curves) - index)
        parts += [f'<path d="M{WIDTH - 130} {row}h24" {style}/>', text(WIDTH - 98, row + 4, name)]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" style="font: 12px sans-serif">'
    return "\n".join([head, *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("metric")
    parser.add_argument("runs", nargs="+", metavar="NAME=FOLDER", help=f"at most {len(STYLES)}")
    options = parser.parse_args()
    if len(options.runs) > len(STYLES):
        parser.error(f"at most {len(STYLES)} runs can be told apart")
    curves = {}
    for name, _, folder in (run.partition("=") for run in options.runs):
        if not Path(folder, "metrics.jsonl").is_file() or not (points := curve(Path(folder), options.metric)):
            parser.error(f"{name}: `{folder}` has no metrics.jsonl with {options.metric}")
        curves[name] = points
    print(draw(options.metric, curves))


if __name__ == "__main__":
    main()
