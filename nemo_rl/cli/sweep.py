"""The arguments of `nemo-rl sweep`."""

import argparse
import re

from nemo_rl import api
from nemo_rl.errors import UserError


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--config", required=True, metavar="FILE", help="a YAML recipe, or a bundled one's name")
    add("overrides", nargs="*", help="a.b=1,2,3 sweeps a key, and a.b=1 sets one for every run")
    add("--seeds", nargs="+", action="extend", metavar="SEED", help="as 1 2 3 or 1,2,3; by default, the recipe's seed")
    add("--metric", metavar="NAME", help="what ranks the points; by default, the validation's accuracy or loss")
    add("--mode", choices=("min", "max"), help="whether less or more of the metric is better, if its name does not say")
    add("--out", metavar="FOLDER", help="for the runs and the report; by default, sweep-RECIPE in logger.log_dir")


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status, which is 1 if any run has failed."""
    words = arguments.seeds or []
    following = [word for word in words if "=" in word or word.startswith("~")]  # argparse takes these for seeds
    numbers = [number for word in words if word not in following for number in word.split(",") if number]
    if wrong := [number for number in numbers if not re.fullmatch(r"[0-9]{1,20}", number)]:
        raise UserError(f"--seeds takes whole numbers from 0, as 1 2 3 or 1,2,3, and {wrong[0]} is none")
    seeds = list(map(int, numbers)) if words else None
    options = {name: getattr(arguments, name) for name in ("metric", "mode", "out")}
    return int(api.sweep(arguments.config, *arguments.overrides, *following, seeds=seeds, **options)["failed"] > 0)
