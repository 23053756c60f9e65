"""Runs every layout against plain transformers, and prints the table of docs/layouts.md. Exits 1 if a case fails.

With --megatron, it runs Megatron's layouts against the Automodel back end instead.
Any other argument keeps the cases whose names contain it, such as `gemma4` or `TP 2`.
"""

import sys
import tempfile
from pathlib import Path

from nemo_rl.cluster.quiet import silence_libraries


def main() -> int:
    silence_libraries()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from nemo_rl.cluster.start import start_cluster
    from nemo_rl.config.schema.cluster import ClusterConfig
    from tests import tiny
    from tests.training import layouts, megatron

    words = [word for word in sys.argv[1:] if word != "--megatron"]
    table, extra = (megatron, "mcore") if "--megatron" in sys.argv else (layouts, None)
    cases = [case for case in table.matrix() if all(word in str(case) for word in words)]
    cells, failures = {}, 0
    with tempfile.TemporaryDirectory() as root:
        folders = {family: tiny.save(Path(root, family), family) for family in {case.family for case in cases}}
        for size in sorted({case.workers for case in cases}):
            with start_cluster(ClusterConfig(device="cpu", gpus_per_node=size), None, extra) as cluster:
                for case in (case for case in cases if case.workers == size):
                    gradient, name, steps = table.measure(case, folders[case.family], cluster.training)
                    passed = gradient < table.TOLERANCE and steps < table.TOLERANCE
                    failures += not passed
                    verdict = "ok" if passed else "FAILED"
                    print(f"{verdict} {case}: gradients {gradient:.1e} ({name}), steps {steps:.1e}", file=sys.stderr)
                    cells.setdefault((case.layout, case.column), []).extend([gradient, steps])

    columns = list(dict.fromkeys(case.column for case in cases))
    print(f"| Layout | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for layout in (name for name in table.LAYOUTS if any(case.layout == name for case in cases)):
        row = (f"{max(cells[layout, column]) * 1e6:.1f}" if (layout, column) in cells else "" for column in columns)
        print(f"| {layout} | {' | '.join(row)} |")
    print(f"\nErrors in millionths. {len(cases) - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
