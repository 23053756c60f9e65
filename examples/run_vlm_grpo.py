"""The same as `nemo-rl vlm_grpo`: run_vlm_grpo.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["vlm_grpo", *sys.argv[1:]]))
