"""Runs every causal family of transformers against plain transformers, and writes the tables of docs/models.md.

It exits with 1, and leaves the page alone, if a case neither agrees nor is refused by `nemo-rl check`.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from nemo_rl.cluster.quiet import silence_libraries


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="run only these, whatever --results holds")
    parser.add_argument("--columns", nargs="+", help="run only these, such as SFT or TP")
    parser.add_argument("--results", type=Path, help="append results to this file, and skip the cases it has settled")
    arguments = parser.parse_args()
    silence_libraries()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.families import models, page, pair, sweep

    results = {family: {} for family in models.FAMILIES}
    with tempfile.TemporaryDirectory() as root, closing(pair.Pair()) as workers:
        (file := arguments.results or Path(root, "results.jsonl")).touch()
        for family, cells in map(json.loads, file.read_text().splitlines()):
            results[family] |= cells
        for family in arguments.families or models.FAMILIES:
            settled = [name for name, (outcome, _) in results[family].items() if outcome != sweep.FAILED]
            columns = [name for name in arguments.columns or sweep.COLUMNS if arguments.families or name not in settled]
            if not columns:
                continue
            start = time.monotonic()
            results[family] |= (cells := sweep.sweep(family, Path(root, family), workers, columns))
            with file.open("a") as opened:
                print(json.dumps([family, cells]), file=opened)
            outcomes = ", ".join(f"{name} {outcome}" for name, (outcome, _) in cells.items())
            print(f"{family} ({time.monotonic() - start:.1f} s): {outcomes}", flush=True)
            for cause in dict.fromkeys(cause for outcome, cause in cells.values() if outcome == sweep.FAILED):
                print(cause, file=sys.stderr)

    unsettled = [
        family
        for family, cells in results.items()
        if len(cells) < len(sweep.COLUMNS) or any(outcome == sweep.FAILED for outcome, _ in cells.values())
    ]
    if unsettled:
        print(f"{len(unsettled)} families have failed or not run, so {page.FILE.name} is unchanged.")
    else:
        page.write(results)
    return bool(unsettled)


if __name__ == "__main__":
    sys.exit(main())
