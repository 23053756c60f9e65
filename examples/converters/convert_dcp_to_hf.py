"""The same as `nemo-rl export`, with NeMo-RL's options."""

import argparse
import sys
from pathlib import Path

from nemo_rl.cli.main import main


def export_arguments(argv: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dcp-ckpt-path", type=Path, required=True, help="a step_N folder, or its policy/weights")
    parser.add_argument("--hf-ckpt-path", type=Path, required=True, help="a new folder")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base model")
    parser.add_argument("--config", help="not needed, since a checkpoint holds its recipe")
    parser.add_argument("overrides", nargs="*", help="not needed either")
    options = parser.parse_intermixed_args(argv)
    if options.config or options.overrides:
        print("The checkpoint's own recipe is used, not --config or overrides.", file=sys.stderr)
    checkpoint = options.dcp_ckpt_path.absolute()
    if checkpoint.parts[-2:] == ("policy", "weights"):
        checkpoint = checkpoint.parents[1]
    return ["export", str(checkpoint), str(options.hf_ckpt_path.absolute()), *["--merge"] * options.merge]


if __name__ == "__main__":
    sys.exit(main(export_arguments(sys.argv[1:])))
