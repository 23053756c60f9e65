"""Parses the command line, and turns failures into short messages. Heavy imports wait until the recipe is read."""

import argparse
import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from nemo_rl import env_vars
from nemo_rl.cluster.quiet import silence_libraries
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.errors import RunError, UserError
from nemo_rl.run.terminal import NoticeHandler, console, printable

TRAINING = {
    "grpo": "train with GRPO or one of its relatives",
    "ppo": "train with PPO and a value model",
    "sft": "fine-tune on conversations",
    "dpo": "train on preference pairs with DPO",
    "rm": "train a reward model on preference pairs",
    "distillation": "distil a teacher into a student on the student's own samples",
    "xtoken_off_policy_distillation": "distil a teacher that has another tokenizer",
    "vlm_sft": "the same as sft, which takes images too",
    "vlm_grpo": "the same as grpo, which takes images too",
}
COMMANDS = TRAINING | {
    "eval": "score a model or a checkpoint on a dataset",
    "check": "test a recipe without loading weights",
    "verify": "compare one step in the recipe's layout with one worker",
}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="nemo-rl", description="Post-training for language models.")
    commands = root.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument("--config", required=True, metavar="FILE", help="a YAML recipe")
        command.add_argument("overrides", nargs="*", help="a.b=1 sets a key, +a.b=1 adds one and ~a.b removes one")
        if name in TRAINING:
            command.add_argument("--rehearse", action="store_true", help="take a few steps with a tiny random model")
        if name == "verify":
            command.add_argument("--layers", type=int, metavar="N", help="cut the model to its first N layers")
    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="a step_N folder")
    export.add_argument("folder", type=Path, help="a new folder")
    export.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base model")
    if importlib.util.find_spec("nemo_rl.cli.suite"):
        suite = commands.add_parser("suite", help="run a suite of recipes and check their metrics")
        importlib.import_module("nemo_rl.cli.suite").add_arguments(suite)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a run that failed and 130 after Ctrl-C."""
    root = parser()
    arguments, rest = root.parse_known_args(argv)  # argparse takes overrides from one side of an option only
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        root.error(f"unrecognised arguments: {' '.join(unknown)}; an override is written a.b=1")
    if rest:
        arguments.overrides += rest
    notices, handler = logging.getLogger("nemo_rl"), NoticeHandler()
    level = notices.level
    notices.addHandler(handler)
    try:
        notices.setLevel(env_vars.log_level())
        silence_libraries()
        env_vars.warn_unknown()
        if arguments.command == "suite":
            return importlib.import_module("nemo_rl.cli.suite").run(arguments)
        _dispatch(arguments)
    except (UserError, RunError, OSError) as error:
        if notices.level == logging.DEBUG:
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        notices.removeHandler(handler)
        notices.setLevel(level)
    return 0


def _dispatch(arguments: argparse.Namespace) -> None:
    if arguments.command == "check":
        from nemo_rl.cli.check import check

        check(arguments.config, arguments.overrides)
    elif arguments.command == "verify":
        from nemo_rl.cli.verify import verify

        verify(arguments.config, arguments.overrides, arguments.layers)
    elif arguments.command == "eval":
        scored = load_recipe(arguments.config, arguments.overrides, EvalRecipe)
        from nemo_rl.run.evaluation.loop import evaluate

        evaluate(scored)
    elif arguments.command == "export":
        from nemo_rl.run.checkpoints.export import export_checkpoint

        export_checkpoint(arguments.checkpoint, arguments.folder, merge=arguments.merge)
        console.print(f"Saved the model to {arguments.folder}", style="bold green")
    elif arguments.rehearse:
        rehearse = importlib.import_module("nemo_rl.cli.rehearse").rehearse
        rehearse(arguments.command.removeprefix("vlm_"), arguments.config, arguments.overrides)
    else:
        loaded = load_recipe(arguments.config, arguments.overrides, RECIPES[arguments.command.removeprefix("vlm_")])
        from nemo_rl.run.loop import launch

        launch(loaded, importlib.import_module(f"nemo_rl.algorithms.{loaded.recipe.method}").train)


if __name__ == "__main__":
    sys.exit(main())
