"""The same as `nemo-rl vlm_sft`: run_vlm_sft.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["vlm_sft", *sys.argv[1:]]))
