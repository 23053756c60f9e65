"""The evaluation loop: samples and scores every prompt with each model, in batches, and reports the results."""

import gc
import itertools
import logging
import math
from collections.abc import Generator, Iterator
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
from nemo_rl.evaluation.preflight import EvalPreflight, eval_preflight, plan, shared_rows
from nemo_rl.evaluation.results import ResultsFolder, Scores, as_json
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

    `on_step` is called after each batch of prompts, with the metrics of all of that model's samples so far.
    """
    recipe, names, steps = loaded.recipe, loaded.recipe.model_names, itertools.count(1)
    comparing, models = isinstance(recipe.generation.model_name, list), recipe.each_model()
    checked = [eval_preflight(own) for own in models]
    if problems := [problem for found in checked for problem in found.problems + found.unreachable]:
        raise ConfigError(list(dict.fromkeys(problems)))
    rows = shared_rows(checked, names) if comparing else None
    folder = ResultsFolder(recipe.eval.save_path) if recipe.eval.save_path else None

    scored, summaries = [], []
    for name, own, found in zip(names, models, checked, strict=True):
        assert found.prompts
        prompts = found.prompts.usable() if rows is None else [found.prompts[row] for row in rows]
        scores = Scores(recipe.eval, recipe.samples_per_prompt, dropped=len(found.prompts) - len(prompts))
        if scored:
            gc.collect()  # the model before may still hold its device memory
        with closing(_score(own, found, cast(list[Prompt], prompts), scores)) as batches:
            for records in batches:
                if folder:
                    folder.add([{"model": name} | record for record in records] if comparing else records)
                if on_step:
                    on_step(next(steps), values(scores.metrics))
        scored.append(scores)
        summaries.append({"model": name, "data": found.prompts.description, **scores.summary()})
        _report(scores, summaries[-1])

    results = {"models": summaries, "differences": _compare(names, scored)} if comparing else summaries[0]
    if folder:
        folder.finish(results | {"recipe": loaded.secrets.hidden(recipe.model_dump(mode="json"))})
        console.print(f"Saved the results and samples to {printable(str(folder.path))}", style="bold green")
    for summary in summaries:
        if summary["failed_scores"] == summary["samples"]:
            whose = f" of {summary['model']}" * comparing
            raise RunError(f"none of the {summary['samples']:,} samples{whose} could be scored, so there is no result")
    return results


def _score(
    recipe: EvalRecipe, found: EvalPreflight, prompts: list[Prompt], scores: Scores
) -> Generator[list[dict[str, Any]]]:
    """Add one model's samples to `scores`, and yield the records of each batch of prompts."""
    assert found.model and found.prompts and found.workers and found.tokenizer is not None
    size = recipe.prompts_per_step(workers := found.workers.generation_workers)
    logger.info("Scoring %s on %s: %s", recipe.generation.model_name, found.prompts.description, plan(recipe, workers))
    with (
        _episode_runner(recipe, found.model, found.tokenizer, {prompt.env_name for prompt in prompts}) as runner,
        Display(0, math.ceil(len(prompts) / size)) as display,
    ):
        for step, rollout in enumerate(_rollouts(recipe, runner, prompts, size), 1):
            runner.generator.sleep()  # or the prefixes of all steps would pile up in a CPU's memory
            records = scores.add(rollout)
            display.step(step, {f"train/{name}": value for name, value in values(scores.metrics).items()})
            yield records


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


def _compare(names: list[str], scored: list[Scores]) -> list[dict[str, Any]]:
    """Print and return each later model's paired differences from the first."""
    compared = []
    for model, scores in zip(names[1:], scored[1:], strict=True):
        differences = scores.differences(scored[0])
        compared.append({"model": model, "baseline": names[0], "metrics": as_json(differences)})
        console.print(printable(f"{model} minus {names[0]}"), style="bold cyan")
        for name, own in differences.items():
            if own is None:
                console.print(f"{name:<9} has no difference, as no prompt has enough scores from both models")
            elif name != "pass@1":
                interval = f"{CONFIDENCE:.0%} interval {own.low:+.4f} to {own.high:+.4f}"
                over = f"over {own.prompts:,} of {len(scores.tallies) + scores.dropped:,} prompts"
                verdict = "higher" if own.low > 0 else "lower" if own.high < 0 else "no clear difference"
                console.print(
                    Text.assemble((f"{name:<9} {own.value:+.4f}", "bold"), f"  {interval}, {over}: {verdict}")
                )
    return compared
