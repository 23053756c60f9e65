"""The same as `nemo-rl distillation`: run_distillation.py --config FILE [overrides]"""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["distillation", *sys.argv[1:]]))
