"""The same as `nemo-rl eval`: run_eval.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
