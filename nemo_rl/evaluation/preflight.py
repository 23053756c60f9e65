"""Checks an eval recipe and loads its prompts before any weights are loaded. `eval` and `check` both start here."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from nemo_rl.cluster import placement
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.grpo import LoopConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.data.dataset import Dataset, DatasetPart
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.examples import Dropped
from nemo_rl.data.loading import load_data
from nemo_rl.data.origins import Origin
from nemo_rl.data.sources import Source
from nemo_rl.environments import references, registry
from nemo_rl.environments.agents.external.launch import with_own_rows
from nemo_rl.errors import UserError
from nemo_rl.evaluation.model import StoredModel, open_model
from nemo_rl.evaluation.results import save_path_problems
from nemo_rl.generation import registry as engines
from nemo_rl.generation.engines.builtin.memory import cache_bytes, least_cache_bytes
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.models.loading import skeleton
from nemo_rl.preflight.memory_estimate import RUNTIME_BYTES, expected_dtype
from nemo_rl.preflight.problems import Preflight, position_problems
from nemo_rl.preflight.recipe import expected_device

logger = logging.getLogger(__name__)


@dataclass
class EvalPreflight(Preflight):
    """The results of the checks, with the model and the prompts if they could be opened."""

    model: StoredModel | None = None
    prompts: Dataset | None = None

    def check_model(self, recipe: EvalRecipe) -> None:
        """Open the model and its tokenizer, and record why the recipe's engine could not run it."""
        self.workers, device = placement.plan(recipe.cluster), expected_device(recipe.cluster)
        with self.attempt():
            self.model = model = open_model(recipe.as_policy())
            self.check_weights(model.policy, model.config)
            self.problems += position_problems(model.policy, model.config, skeleton(model.config))
            self.tokenizer = load_tokenizer(model.policy)
            self.problems += engines.problems(
                EngineContext(model.policy, model.config, device, self.workers.generation)
            )


def eval_preflight(recipe: EvalRecipe) -> EvalPreflight:
    """Run every check of the first model, continuing past each problem so that all are reported together."""
    found = EvalPreflight(problems=[*_sampling_problems(recipe), *save_path_problems(recipe.eval.save_path)])
    found.check_model(recipe)
    device = expected_device(recipe.cluster)
    with found.attempt():
        data = with_own_rows(recipe.data.as_training_data(), recipe.env)
        for key, config in (data.datasets("train") | data.datasets("validation")).items():
            Origin(config, key, validating=not data.train)  # needs no tokenizer
        if found.model and found.tokenizer is not None:
            found.prompts = _load_prompts(recipe, found.model.policy, found.tokenizer)
    named = found.prompts.parts[0].source.env_name if found.prompts else recipe.data.env_name
    sources = [part.source for part in found.prompts.parts] if found.prompts else []
    unanswered = [(source.key, source.env_name, source.unanswered) for source in sources if source.unanswered]
    found.check_environments(recipe.env, {named} if named else set(), unanswered, device, on_megatron=False)
    with found.attempt():
        references.check(recipe.env, sources)
    return found


def shared_rows(found: Sequence[EvalPreflight], names: Sequence[str]) -> list[int]:
    """Return the rows that every model can take as prompts, and warn of the others. Tokenizers differ in lengths."""
    datasets = [own.prompts for own in found if own.prompts]
    rows = dict.fromkeys(datasets[0].interleaved())
    for name, dataset in zip(names, datasets, strict=True):
        if dropped := {row: own for row in range(len(dataset)) if isinstance(own := dataset.peek(row), Dropped)}:
            logger.warning(
                f"{len(dropped):,} of {len(dataset):,} rows cannot be used with {name}, so no model is scored on them. "
                f"The first is {dropped[min(dropped)]}"
            )
        rows = {row: None for row in rows if row not in dropped}
    if not rows:
        raise UserError("no row can be used with all of the models; raise the limits on length, or compare fewer")
    return list(rows)


def _load_prompts(recipe: EvalRecipe, policy: PolicyConfig, tokenizer: PreTrainedTokenizerBase) -> Dataset:
    data, own = with_own_rows(recipe.data.as_training_data(), recipe.env), registry.own_rewards(recipe.env)
    if data.train:
        splits = load_data(data, policy, tokenizer, "prompt", seed=LoopConfig().seed, own_rewards=own)
        return splits.validation["default"]
    [(key, config)] = data.datasets("validation").items()
    (source := Source(config, key, "prompt", validating=True, own_rewards=own, images=policy.is_vlm)).check()
    encoder = Encoder(data, policy, tokenizer, "prompt", only_last_turn=False)
    (dataset := Dataset([DatasetPart(source, range(len(source)))], encoder.encode)).require_usable()
    return dataset


def _sampling_problems(recipe: EvalRecipe) -> Iterator[str]:
    samples, generation, data = recipe.samples_per_prompt, recipe.generation, recipe.data
    if (k := recipe.eval.k_value) > samples:
        yield (
            f"eval.k_value={k} needs {k} samples for each prompt, and there are {samples}; "
            "raise eval.num_tests_per_prompt"
        )
    if samples > 1 and (generation.temperature == 0 or generation.top_k == 1):
        key, fix = ("top_k=1", "top_k=null") if generation.top_k == 1 else ("temperature=0", "temperature above 0")
        yield (
            f"generation.{key} is greedy, so a prompt's {samples} samples (eval.num_tests_per_prompt × data.repeat) "
            f"would all be the same; take one, or set generation.{fix}"
        )
    if count := recipe.cluster.rollout_workers:
        yield f"cluster.rollout_workers={count} is for training, and an evaluation scores on the driver; remove it"
    for names in (("input_key", "problem_key"), ("output_key", "solution_key")):
        if len(values := {getattr(data, name) for name in names} - {None}) > 1:
            yield f"data.{names[0]} and data.{names[1]} name two columns, {' and '.join(sorted(values))}; keep one"


def plan(recipe: EvalRecipe, workers: int) -> str:
    """Describe in one line how the evaluation will sample."""
    policy, temperature = recipe.as_policy(), recipe.generation.temperature
    new = f", {policy.generation.max_new_tokens} of them new" if policy.generation.max_new_tokens else ""
    return (
        f"{recipe.samples_per_prompt} sample(s) for each prompt, of at most {policy.max_total_sequence_length} tokens"
        f"{new}, {f'at temperature {temperature:g}' if temperature else 'greedy'}, on {workers} worker(s)"
    )


def engine_memory(recipe: EvalRecipe, model: StoredModel, *, on_gpus: bool) -> dict[str, int]:
    """Estimate the memory of one generation worker, in bytes for each purpose."""
    dtype, workers = expected_dtype(model.policy, on_gpus), placement.plan(recipe.cluster).generation_workers
    prompts = -(-recipe.prompts_per_step(workers) // workers)
    cache = cache_bytes(model.policy, model.config, dtype, prompts * recipe.samples_per_prompt, prompts)
    return {
        "runtime": RUNTIME_BYTES,
        "weights": skeleton(model.config).num_parameters() * dtype.itemsize,
        "KV cache": least_cache_bytes(model.policy, model.config, dtype) if on_gpus else cache,
    }
