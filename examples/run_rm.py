"""The same as `nemo-rl rm`: run_rm.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rm", *sys.argv[1:]]))
