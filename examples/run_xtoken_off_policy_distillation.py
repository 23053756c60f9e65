"""The same as `nemo-rl xtoken_off_policy_distillation`, with --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["xtoken_off_policy_distillation", *sys.argv[1:]]))
