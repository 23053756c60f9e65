"""Builds worker environments ahead of a run, for an image or for nodes that cannot reach a package index."""

import argparse
import logging
import sys

from nemo_rl.cluster.placement import resolve_device
from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.cluster.venvs.catalogue import EXTERNAL, NAMES, external_venv, venv
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError, UserError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES + EXTERNAL, metavar="NAME", help=", ".join(NAMES + EXTERNAL))
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="what the workers will have; by default, this machine's"
    )
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        for name in arguments.names:
            device = arguments.device or resolve_device(ClusterConfig())
            print(ensure(external_venv(name) if name in EXTERNAL else venv(name, device)).python)
    except (UserError, RunError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
