"""The arguments of `nemo-rl serve`, which are checked before PyTorch is imported."""

import argparse
import ipaddress
import logging
import os
import socket

from nemo_rl.config import interpolation
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.errors import UserError
from nemo_rl.redaction import HIDDEN, remember

logger = logging.getLogger(__name__)

_SECTIONS = ("generation", "tokenizer", "cluster")


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a Hub name, a model's folder or a checkpoint's step_N folder")
    command.add_argument("overrides", nargs="*", help=f"keys of an eval recipe's {', '.join(_SECTIONS)}, as a.b=1")
    command.add_argument("--host", default="127.0.0.1", help="by default 127.0.0.1; other addresses need a key")
    command.add_argument("--port", type=int, default=8000, help="by default 8000; 0 takes a free one")
    command.add_argument("--api-key-env", metavar="NAME", help="the environment variable that holds the clients' key")


def run(arguments: argparse.Namespace) -> None:
    """Serve until SIGINT or SIGTERM."""
    key = None if arguments.api_key_env is None else _key(arguments.api_key_env)
    generation = {"model_name": arguments.model, "endpoint": {"host": arguments.host, "port": arguments.port}}
    recipe = load_recipe({"generation": interpolation.escape(generation)}, arguments.overrides, EvalRecipe).recipe
    unread = recipe.model_fields_set - {*_SECTIONS, "data"}
    unread |= {f"data.{name}" for name in recipe.data.model_fields_set - {"add_bos"}}
    unread |= {"generation.num_prompts_per_step"} if recipe.generation.num_prompts_per_step else set()
    if unread:
        raise UserError(f"`nemo-rl serve` does not read {', '.join(sorted(unread))}; leave that out")
    if isinstance(recipe.generation.model_name, list):
        raise UserError("`nemo-rl serve` serves one model, and generation.model_name is a list; leave that key out")
    if key is None and not _is_loopback(host := recipe.generation.endpoint.host):
        raise UserError(
            f"other machines can reach {host}, so clients need a key; put one in an environment variable, and name "
            "that with --api-key-env"
        )
    logger.info("Starting a server for %s; importing PyTorch and transformers", recipe.generation.model_name)
    from nemo_rl.evaluation.serving import serve

    serve(recipe, key)


def _key(variable: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):  # the argument is not quoted, since it may be the key itself
        raise UserError("the variable that --api-key-env names is empty or not set; give its name, and export the key")
    remember({key: HIDDEN})
    return key


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {host} is not an address ({error}); use one of this machine's") from None
