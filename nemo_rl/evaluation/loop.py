"""The evaluation loop: samples and scores every prompt, in batches, and reports the results."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

from rich.text import Text
from transformers import PreTrainedTokenizerBase

from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.loading import ConfigError, Loaded
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.errors import RunError, printable
from nemo_rl.evaluation.model import StoredModel
from nemo_rl.evaluation.preflight import eval_preflight, plan
from nemo_rl.evaluation.results import ResultsFolder, Scores
from nemo_rl.evaluation.statistics import CONFIDENCE
from nemo_rl.generation.interface import Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import OnStep, values
from nemo_rl.rollouts.episodes import EVALUATION, EpisodeRunner, sample_seeds
from nemo_rl.rollouts.reward_model import start_environments
from nemo_rl.rollouts.rollout import AGENT_COUNTS, Rollout
from nemo_rl.run.terminal import Display, console

logger = logging.getLogger(__name__)


def evaluate(loaded: Loaded[EvalRecipe], on_step: OnStep | None = None) -> dict[str, Any]:
    """Run an evaluation, print the results, save them if the recipe asks, and return them.

    `on_step` is called after each batch of prompts, with the metrics of all samples so far.
    """
    found = eval_preflight(recipe := loaded.recipe)
    if problems := found.problems + found.unreachable:
        raise ConfigError(problems)
    assert found.model and found.prompts and found.workers and found.tokenizer is not None
    folder = ResultsFolder(recipe.eval.save_path) if recipe.eval.save_path else None
    prompts, workers = cast(list[Prompt], found.prompts.usable()), found.workers.generation_workers
    scores = Scores(recipe.eval, recipe.samples_per_prompt, dropped=len(found.prompts) - len(prompts))
    logger.info("Scoring %s on %s: %s", recipe.generation.model_name, found.prompts.description, plan(recipe, workers))

    size = recipe.prompts_per_step(workers)
    with (
        _episode_runner(recipe, found.model, found.tokenizer, {prompt.env_name for prompt in prompts}) as runner,
        Display(0, math.ceil(len(prompts) / size)) as display,
    ):
        for step, rollout in enumerate(_rollouts(recipe, runner, prompts, size), 1):
            runner.generator.sleep()  # or the prefixes of all steps would pile up in a CPU's memory
            records = scores.add(rollout)
            if folder:
                folder.add(records)
            display.step(step, {f"train/{name}": value for name, value in values(scores.metrics).items()})
            if on_step:
                on_step(step, values(scores.metrics))

    results = {"model": recipe.generation.model_name, "data": found.prompts.description, **scores.summary()}
    _report(scores, results)
    if folder:
        folder.finish(results | {"recipe": loaded.secrets.hidden(recipe.model_dump(mode="json"))})
        console.print(f"Saved the results and samples to {printable(str(folder.path))}", style="bold green")
    if results["failed_scores"] == results["samples"]:
        raise RunError(f"none of the {results['samples']:,} samples could be scored, so there is no result")
    return results


@contextmanager
def _episode_runner(
    recipe: EvalRecipe, model: StoredModel, tokenizer: PreTrainedTokenizerBase, env_names: set[str]
) -> Iterator[EpisodeRunner]:
    turns = recipe.eval.max_rollout_turns
    with (
        start_cluster(recipe.cluster) as cluster,
        start_environments(recipe.env, env_names, cluster.generation) as environments,
        closing(
            build_generator(model.policy, cluster.generation, tokenizer, recipe.cluster, interruptible=turns > 1)
        ) as generator,
        closing(EpisodeRunner(model.policy, generator, environments, tokenizer, turns, recipe.data.add_bos)) as runner,
    ):
        generator.load_weights(model)
        yield runner


def _rollouts(recipe: EvalRecipe, runner: EpisodeRunner, prompts: list[Prompt], size: int) -> Iterator[Rollout]:
    """A prompt's seeds follow its position among all prompts, so neither `size` nor the workers change a sample."""
    sampling = Sampling(recipe.generation.temperature, recipe.generation.top_k, recipe.generation.top_p)
    for indices in itertools.batched(range(len(prompts)), size):
        seeds = [sample_seeds(recipe.eval.seed, (EVALUATION, index), recipe.samples_per_prompt) for index in indices]
        yield runner.sample([prompts[index] for index in indices], seeds, sampling)()


def _report(scores: Scores, results: dict[str, Any]) -> None:
    for name, estimate in scores.estimates().items():
        if estimate is None:
            console.print(f"{name:<9} has no value, as no prompt has enough scores")
        elif name != "pass@1":  # which is the accuracy
            interval = f"{CONFIDENCE:.0%} interval {estimate.low:.4f} to {estimate.high:.4f}"
            over = f"over {estimate.prompts:,} of {results['prompts'] + scores.dropped:,} prompts"
            console.print(Text.assemble((f"{name:<9} {estimate.value:.4f}", "bold"), f"  {interval}, {over}"))
    console.print(
        f"{results['samples']:,} samples of {results['mean_length']:.1f} tokens on average; "
        f"{results['truncation_rate']:.1%} were cut at the limit on length"
    )
    if "mean_turns" in results:
        counts = "".join(f"; {results[n]:,} {n.replace('_', ' ')}" for n in AGENT_COUNTS if results.get(n))
        console.print(f"An episode has {results['mean_turns']:.2f} turns on average{counts}")
    if scores.graded:
        console.print(
            f"The mean reward is {results['mean_reward']:.4f}; a sample counts as correct from "
            f"eval.pass_threshold={scores.config.pass_threshold:g}"
        )
    if failed := results["failed_scores"]:
        logger.warning(
            f"{failed:,} of {results['samples']:,} samples could not be scored and are left out; counted as wrong, "
            f"they would make the accuracy {results['accuracy_if_failures_are_wrong']:.4f}"
        )
