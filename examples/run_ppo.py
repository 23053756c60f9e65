"""The same as `nemo-rl ppo`: run_ppo.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["ppo", *sys.argv[1:]]))
