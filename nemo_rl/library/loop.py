"""`Loop`: the verbs that the algorithms use, for a training loop of the user's own."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs
from nemo_rl.batch import Batch
from nemo_rl.config.loading import ConfigError, Loaded
from nemo_rl.config.schema.recipe import LoopRecipe
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.examples import Prompt, Unusable
from nemo_rl.data.readers.in_memory import PassedRows
from nemo_rl.data.sources import Source
from nemo_rl.environments.registry import scoring_deferred
from nemo_rl.errors import UserError
from nemo_rl.library.samples import Draw, Samples, TokenValues, batch_of, members_of
from nemo_rl.metrics import Count, Mean, Metrics, OnStep, Step, merge, values
from nemo_rl.objectives.function import FunctionLoss
from nemo_rl.objectives.interface import Loss, TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.plugins import OBJECT_PREFIX, ObjectName, asked_for, name_of
from nemo_rl.reporting.folder import RunFolder
from nemo_rl.rollouts.rollout import Rollout, reward_columns
from nemo_rl.rollouts.shaping import shaped_rewards
from nemo_rl.run.launch import Run
from nemo_rl.run.stopping import EarlyStop
from nemo_rl.training.interface import Trainer


class Loop:
    """A run whose steps are the user's. `for step in loop` yields their numbers, from 1 or from a checkpoint's next.

    Between two steps it refits the engine, steps the LR scheduler, logs, validates and saves, as the recipe asks.
    """

    def __init__(self, run: Run[LoopRecipe]) -> None:
        self._run, self._recipe = run, run.recipe
        self._rollouts, self._policy = run.rollouts, run.policy
        self._reference: Trainer | None = run.reference
        self._step: Step | None = None
        self._number, self._fitted = run.checkpointer.first_step, self._policy.updates
        self._draws: list[Draw] = []
        self._logged: Metrics = {}
        self._steps, self._begun = self._each_step(), False

    def __iter__(self) -> Iterator[int]:
        if self._begun:
            raise UserError("a loop's steps can be taken only once; raise grpo.max_num_epochs, or `start` another")
        self._begun = True
        return self._steps

    @property
    def run(self) -> RunFolder:
        """The run's folder, with the metrics so far."""
        return RunFolder(self._run.log.folder)

    def sample(self, prompts: Sequence[Any] | None = None, *, n: int | None = None, greedy: bool = False) -> Samples:
        """Draw `n` samples for each prompt from the newest weights, with a prompt's samples next to each other.

        By default the prompts are the step's, and `n` is `grpo.num_generations_per_prompt`, or 1 if `greedy`. A prompt
        of your own is a string, a list of messages or a row.
        """
        n = (1 if greedy else self._recipe.grpo.num_generations_per_prompt) if n is None else n
        if not isinstance(n, int) or n < 1:
            raise UserError(f"n={n} is the number of samples for each prompt; use 1 or more")
        examples = self._current("`sample` without prompts").examples if prompts is None else self._encoded(prompts)
        if not examples:
            return Samples([])
        self.refit()
        with self._timed("generation"), scoring_deferred() as deferred:
            rollout = self._rollouts.sample(examples, n, self._number, len(self._draws), greedy=greedy)
        waiting = set(map(id, deferred))
        unscored = {index for index, episode in enumerate(rollout.episodes) if id(episode) in waiting}
        self._draws.append(draw := Draw(rollout, self._policy.updates, unscored))
        return Samples([(draw, index) for index in range(len(rollout.batch))])

    def score(self, samples: Samples) -> Tensor:
        """Return the [samples] rewards in float64, with NaN where scoring failed. A sample is scored only once."""
        members = members_of(samples)
        for draw in dict.fromkeys(draw for draw, _ in members):
            if not (indices := sorted(draw.unscored.intersection(index for own, index in members if own is draw))):
                continue
            state, columns = self._rollouts.state_after(max(self._number - 1, 0)), draw.rollout.batch.samples
            with self._timed("generation"), state.applied():
                scores = self._rollouts.environments.score_parts([draw.rollout.episodes[index] for index in indices])
            for name, column in reward_columns(scores).items():
                columns.setdefault(name, torch.full_like(columns["rewards"], math.nan))[indices] = column
            draw.unscored.difference_update(indices)
        rewards = {draw: shaped_rewards(draw.rollout, self._recipe.grpo) for draw in {draw for draw, _ in members}}
        return torch.tensor([float(rewards[draw][index]) for draw, index in members], dtype=torch.float64)

    def logprobs(self, samples: Samples, *, reference: bool = False) -> TokenValues:
        """Compute the sampled tokens' log-probs under the newest weights, or those from before training.

        The policy's are under the temperature, top-k and top-p of sampling. The reference's have only its temperature.
        """
        batch, head = batch_of(samples), policy_head(self._recipe)
        if not len(batch):
            return TokenValues(samples, batch, torch.zeros(0))
        if reference:
            self._reference = self._reference or self._policy.reference()
        model, head = (self._reference, TokenLogprobs(head.temperature)) if reference else (self._policy, head)
        with self._timed("policy_and_reference_logprobs"):
            return TokenValues(samples, batch, cast(Trainer, model).infer(batch, head)["logprobs"])

    def train(self, samples: Samples, loss: Callable[..., Tensor] | None = None, **fields: Any) -> dict[str, float]:
        """Update the weights on `samples`, and return the update's metrics. With no samples, nothing happens.

        The loss is their negative log-likelihood or, given `advantages`, the recipe's `loss_fn`. A function `loss` is
        called with `logprobs` and `fields` by keyword, and returns the loss of each token.
        """
        step, batch = self._current("`train`"), batch_of(samples, **fields)
        if not len(batch):
            return {}
        if self._recipe.grpo.overlong_filtering:
            batch.mask.logical_and_(batch.per_token(torch.tensor([why == "stop" for why in samples.finish_reasons])))
        if loss is not None:
            if not callable(loss):
                raise UserError(f"loss is a {type(loss).__name__}; pass a function, and give fields by keyword")
            name = ObjectName.of(loss, OBJECT_PREFIX + name_of(loss))
            objective = FunctionLoss(name, "loss", policy_head(self._recipe))
            if asked_for(name) & {"prev_logprobs", "**"} or self._recipe.grpo.seq_logprob_error_threshold:
                self._add_old_logprobs(step, samples, batch)  # which may cost a pass
        elif fields.keys() == {"advantages"} or self._recipe.loss_fn.loss_function:
            objective = self._policy_gradient(step, samples, batch)
        elif fields:
            raise UserError(f"without a function `loss`, the only field is `advantages`, not {', '.join(fields)}")
        else:
            objective = NLLLoss()
        with step.timed("policy_training"):
            step.log(metrics := self._policy.train(batch, objective, step_scheduler=False))
        return values(metrics)

    def refit(self) -> None:
        """Hand the newest weights to the engine. `sample` and the end of a step do so if you have not."""
        if self._fitted != self._policy.updates:
            self._rollouts.refit(self._policy.weights())
            self._fitted = self._policy.updates

    def save(self, folder: str | Path | None = None) -> None:
        """Write the model now, as a new Hugging Face `folder`. With none, save a checkpoint when this step ends."""
        if folder is not None:
            folder = Path(folder).expanduser().absolute()
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise UserError(f"{folder} is already there and not empty; name a new folder")
            self._run.checkpointer.export(self._policy, self._run.steps.model_config, folder)
        elif self._recipe.checkpointing.enabled:
            self._current("`save` without a folder").must_save = True
        else:
            raise UserError("a checkpoint needs checkpointing.enabled=true; set it, or pass a folder for the model")

    def log(self, **metrics: float) -> None:
        """Log numbers as `train/<name>`, in place of any such metric. Several values in one step give their mean."""
        self._current("`log`")
        self._logged = merge([self._logged, {name: Mean(float(value)) for name, value in metrics.items()}])

    def _current(self, verb: str) -> Step:
        if self._step is None:
            raise UserError(f"{verb} belongs to a step; call it inside `for step in loop:`")
        return self._step

    def _timed(self, phase: str) -> Any:
        return self._step.timed(phase) if self._step else nullcontext()

    def _each_step(self) -> Generator[int]:
        with closing(cast(Generator[Step], iter(self._run.steps))) as steps:
            for step in steps:
                self._step, self._number, self._draws, self._logged = step, step.number, [], {}
                step.check = lambda metrics: self._rollouts.check_drift(0, metrics)
                yield step.number
                self._step = None
                self._log_samples(step)
                step.metrics |= self._logged
                self._policy.step_scheduler()
                self.refit()

    def _log_samples(self, step: Step) -> None:
        """Log the metrics and records of all that the step has sampled. A sample that was not scored has not failed."""
        records, groups = [], 0
        for draw in self._draws:
            batch = draw.rollout.batch
            shaped = batch.samples | {"rewards": shaped_rewards(draw.rollout, self._recipe.grpo)}
            rollout = Rollout(replace(batch, samples=shaped), draw.rollout.episodes)
            step.log(rollout.metrics())
            step.log({"reward_failures": Count(-len(draw.unscored))})
            shaped["group"], groups = shaped["group"] + groups, groups + int(shaped["group"].max()) + 1
            records.append(rollout.each_record())
        step.samples = itertools.chain(*records) if records else ()

    def _policy_gradient(self, step: Step, samples: Samples, batch: Batch) -> Loss:
        """Add what the recipe's loss needs to the batch, as GRPO does, and return that loss."""
        recipe = self._recipe
        fields = batch.samples if "advantages" in batch.samples else batch.tokens
        if "advantages" in fields:
            fields["advantages"] = clip_advantages(fields["advantages"], recipe)
        if recipe.uses_reference:
            assert self._reference
            batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, self._reference, recipe)
        self._add_old_logprobs(step, samples, batch)
        return PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))

    def _add_old_logprobs(self, step: Step, samples: Samples, batch: Batch) -> None:
        """Add `prev_logprobs`, those of the weights that drew the samples, unless they are the training pass's own."""
        recipe = self._recipe
        if "prev_logprobs" in batch.tokens:  # the user's own
            return
        if fresh := all(draw.updates == self._policy.updates for draw, _ in members_of(samples)):
            add_prev_logprobs(step, batch, self._policy, recipe)
        elif recipe.grpo.seq_logprob_error_threshold:
            raise UserError(
                "grpo.seq_logprob_error_threshold needs the weights that drew the samples, and those have changed; "
                "train on each draw once, before any other update, or override with ~grpo.seq_logprob_error_threshold"
            )
        if not fresh or len(batch) > (recipe.policy.train_global_batch_size or len(batch)):
            if recipe.loss_fn.force_on_policy_ratio:
                raise UserError(
                    "loss_fn.force_on_policy_ratio=true, but these samples would be trained with other weights than "
                    "drew them; override with loss_fn.force_on_policy_ratio=false"
                )
            batch.tokens.setdefault("prev_logprobs", batch.tokens["generation_logprobs"])  # all that is left of those

    def _encoded(self, prompts: Sequence[Any]) -> list[Prompt]:
        """Tokenise the user's own prompts as rows of the training data, which the same environment scores."""
        if isinstance(prompts, str | Mapping):
            raise UserError("`sample` takes a list of prompts; put this one into a list")
        if isinstance(prompts, list | tuple):
            prompts = [row if isinstance(row, Mapping) else {"prompt": row} for row in prompts]
        if not len(rows := PassedRows("prompts", prompts)):
            return []
        recipe, like = self._recipe, self._run.data.train.parts[0].source
        config = next(iter(recipe.data.datasets("train").values()))
        kept = {name: value for name, value in config if name.endswith("prompt_file") or name == "image_folder"}
        kept |= {name: value for name, value in config if name.endswith("_key") and value in rows.columns}
        config = type(config)(
            dataset_name=ObjectName.of(rows, f"{OBJECT_PREFIX}prompts"), env_name=like.env_name, **kept
        )
        source = Source(config, "prompts", "prompt", own_rewards={like.env_name: []}, images=recipe.policy.is_vlm)
        encoder = Encoder(recipe.data, recipe.policy, self._run.tokenizer, "prompt", only_last_turn=False)
        try:
            return [cast(Prompt, encoder.encode(source, index)) for index in range(len(source))]
        except Unusable as error:
            raise UserError(f"one of the prompts cannot be used: {': '.join(error.args)}") from error

    def _finish(self) -> None:
        """After a `break`, end the run with the step that was under way."""
        if self._step:
            self._step.last = True
            next(self._steps, None)


@contextmanager
def start_loop(loaded: Loaded[LoopRecipe], on_step: OnStep | None) -> Iterator[Loop]:
    """Start a run, and yield its `Loop`. If the block fails, the last finished step is saved, as in any run."""
    recipe = loaded.recipe
    if problems := list(_problems(recipe)):
        raise ConfigError(problems)
    stop = EarlyStop(recipe.checkpointing.time_limit)
    with stop.listening() if recipe.checkpointing.enabled else nullcontext(), Run(loaded, stop, on_step) as run:
        loop = Loop(run)
        with run.saving_on_failure(), closing(loop._steps):
            yield loop
            loop._finish()


def _problems(recipe: LoopRecipe) -> Iterator[str]:
    """Yield the keys that ask for what only the built-in loops do."""
    cfg = recipe.grpo
    asked = {
        "grpo.async_grpo.enabled": recipe.steps_ahead,
        "grpo.partial_rollout": recipe.token_budget,
        "grpo.use_dynamic_sampling": cfg.use_dynamic_sampling,
        "grpo.adv_estimator": cfg.adv_estimator.model_dump(exclude_defaults=True),
        "grpo.ppo_epochs": cfg.ppo_epochs > 1,
        "checkpointing.max_restarts": recipe.checkpointing.max_restarts,
    }
    for key in filter(asked.get, asked):
        yield f"{key} is for `nemo_rl.train`, and a loop of your own cannot follow it; override with ~{key}"
