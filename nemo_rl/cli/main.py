"""Parses the command line, and turns failures into short messages. Heavy imports wait until the recipe is read."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nemo_rl import api
from nemo_rl.cli import serve, suite, sweep
from nemo_rl.cluster.quiet import debugging, silence_libraries
from nemo_rl.config.secrets import remember_arguments
from nemo_rl.errors import RunError, Terminated, UserError, printable
from nemo_rl.run.terminal import notices

logger = logging.getLogger("nemo_rl.cli")  # not `__name__`, which is `__main__` under `python -m`

TRAINING = {
    "grpo": "train with GRPO or one of its relatives",
    "ppo": "train with PPO and a value model",
    "sft": "fine-tune on conversations",
    "dpo": "train on preference pairs with DPO",
    "rm": "train a reward model on preference pairs",
    "distillation": "distil a teacher into a student on the student's own samples",
    "xtoken_off_policy_distillation": "distil a teacher that has another tokenizer",
    "vlm_sft": "fine-tune a vision-language model",
    "vlm_grpo": "train a vision-language model with GRPO",
}
COMMANDS = TRAINING | {
    "eval": "score a model or a checkpoint on a dataset",
    "check": "test a recipe without loading weights",
    "verify": "compare one step in the recipe's layout with one worker",
}


class _Parser(argparse.ArgumentParser):
    """Keeps secrets out of the messages that quote a misplaced argument."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="nemo-rl", description="Post-training for language models.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument("--config", required=True, metavar="FILE", help="a YAML recipe, or a bundled one's name")
        command.add_argument("overrides", nargs="*", help="a.b=1 sets a key, +a.b=1 adds one and ~a.b removes one")
        if name in TRAINING:
            command.add_argument("--rehearse", action="store_true", help="take a few steps with a tiny random model")
        if name == "check":
            command.add_argument("--gpu", help="say whether the recipe fits this GPU, such as H100 or 24GB")
        if name == "verify":
            command.add_argument("--layers", type=int, metavar="N", help="cut the model to its first N layers")
    sweep.add_arguments(commands.add_parser("sweep", help="train a grid of overrides and seeds, and rank its points"))
    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="a step_N folder")
    export.add_argument("folder", type=Path, help="a new folder")
    export.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base model")
    export.add_argument("--precision", metavar="DTYPE", help="float32, which is the default, bfloat16 or float16")
    report = commands.add_parser("report", help="write one HTML page about some runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help="an exp_NNN folder, or a log folder for its newest run")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="by default, report.html")
    serve.add_arguments(
        commands.add_parser("serve", help="serve a model or a checkpoint to OpenAI's and Anthropic's clients")
    )
    commands.add_parser("recipes", help="list the bundled recipes")
    suite.add_arguments(commands.add_parser("suite", help="run a suite of recipes and check their metrics"))
    return root


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 1 for a failed run, and 130 or 143 after a signal."""
    remember_arguments(sys.argv[1:] if argv is None else argv)
    root = parser()
    arguments, rest = root.parse_known_args(argv)  # argparse takes overrides from one side of an option only
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        root.error(f"unrecognised arguments: {' '.join(unknown)}; an override is written a.b=1")
    if rest:
        arguments.overrides += rest
    traceback = False
    try:
        traceback = debugging()
        silence_libraries()
        with notices():
            return _dispatch(arguments)
    except (UserError, RunError, OSError) as error:
        if traceback:
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        return 143 if isinstance(interrupt, Terminated) else 130


def _dispatch(arguments: argparse.Namespace) -> int:
    match arguments.command:
        case "suite":
            return suite.run(arguments)
        case "sweep":
            return sweep.run(arguments)
        case "serve":
            serve.run(arguments)
        case "recipes":
            print(*sorted(api.recipes()), sep="\n")
        case "report":
            api.report(*arguments.runs, output=arguments.output)
        case "export":
            api.export(arguments.checkpoint, arguments.folder, merge=arguments.merge, precision=arguments.precision)
        case "check":
            api.check(arguments.config, *arguments.overrides, gpu=arguments.gpu)
        case "eval":
            api.evaluate(arguments.config, *arguments.overrides)
        case "verify":
            logger.info("Verifying the recipe %s", arguments.config)
            from nemo_rl.checks.verify import verify

            verify(arguments.config, arguments.overrides, arguments.layers)
        case command:
            algorithm = command.removeprefix("vlm_")
            overrides = ["++policy.is_vlm=true"] * (algorithm != command) + arguments.overrides
            if arguments.rehearse:
                logger.info("Preparing a rehearsal of the recipe %s", arguments.config)
                from nemo_rl.checks.rehearse import rehearse

                rehearse(algorithm, arguments.config, overrides)
            else:
                api.train(arguments.config, *overrides, algorithm=algorithm)
    return 0


if __name__ == "__main__":
    sys.exit(main())
