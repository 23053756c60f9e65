"""The same as `nemo-rl dpo`: run_dpo.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["dpo", *sys.argv[1:]]))
