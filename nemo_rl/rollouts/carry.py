"""Partial rollouts (Kimi Team, 2025, "Kimi k1.5"): a step's unfinished samples are carried into the next.

Generation goes in rounds, in each of which a sample draws at most a budget of tokens. A step takes the oldest groups
that have finished, as many as it has prompts. If there are too few, it starts later steps' prompts and goes on for
another round. Since tokens decide this, and not time, a run can be repeated.
"""

import hashlib
import json
import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from nemo_rl.checkpoints.changes import differences
from nemo_rl.config.schema.recipe import RolloutRecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion, Sampling, endings
from nemo_rl.metrics import Count, Mean, Step
from nemo_rl.models.tensor_files import save_tensors
from nemo_rl.rollouts.episodes import TRAINING, EpisodeRunner, sample_seeds

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_GROUPS, _TOKENS = "groups.json", "tokens.safetensors"


@dataclass(frozen=True)
class PartialGroup:
    """A prompt's samples as far as they have been drawn.

    Attributes:
        digest: of the prompt's ids and images.
        step: the one in which the group was started.
        unfinished: how many of the samples have tokens left to draw.
        limit: the most tokens that each has been allowed so far.
        drawn: the generator's latest result, which is handed back to it as it is.
    """

    digest: str
    seeds: list[int]
    step: int
    unfinished: int
    limit: int = 0
    drawn: Sequence[Completion] = ()


type _Pool = list[tuple[Prompt, PartialGroup]]


class Carry:
    """Holds the groups that have been started and not yet trained on.

    Their prompts go back to the data sampler, which gives them out first in the next step. So a checkpoint stores no
    prompts here, and loses none if the run is resumed in some other way.
    """

    def __init__(self, recipe: RolloutRecipe, runner: EpisodeRunner, sampling: Sampling) -> None:
        self._recipe, self._runner, self._sampling = recipe, runner, sampling
        self._groups: list[PartialGroup] = []
        self._batches = 0  # the number of calls of `take`, which keys the seeds
        self.reached()

    def take(self, step: Step, prompts: Sequence[Prompt]) -> _Pool:
        """Generate until as many groups have finished as there are `prompts`, and return those with their prompts.

        `prompts` is the batch that the sampler gave last. The generator must have the newest weights.
        """
        size, coming = len(prompts), chain(prompts, step.peek())
        self._batches = max(self._batches + 1, step.number)
        pool: _Pool = []
        for group, prompt in zip(self._groups, coming, strict=False):
            if group.digest != _digest(prompt):
                logger.warning("The prompt of %s has changed, so its carried samples are drawn again.", prompt.source)
                group = self._start(prompt, step, len(pool), size)
            pool.append((prompt, group))

        # Finished groups that wait make up for those that will not finish in this round. More would only grow stale.
        waiting = len(_finished(pool))
        wanted = max(0, size - max(0, waiting - (len(pool) - waiting)))
        while True:
            new = list(enumerate(islice(coming, wanted), len(pool)))
            pool += [(prompt, self._start(prompt, step, place, size)) for place, prompt in new]
            is_last = len(new) < wanted and len(pool) == size
            self._draw(pool, self._recipe.policy.max_total_sequence_length if is_last else self._recipe.token_budget)
            step.log({"generation_rounds": Count(1)})
            if (wanted := size - len(_finished(pool))) <= 0:
                break

        taken = _finished(pool)[:size]
        left = [pool[place] for place in sorted(set(range(len(pool))).difference(taken))]
        self._groups = [group for _, group in left]
        step.put_back([prompt for prompt, _ in left])
        step.log({"carried_share": Mean(sum(pool[place][1].step < step.number for place in taken), size)})
        step.metrics["carried_groups"] = Count(len(left))  # not added up over the calls of dynamic sampling
        step.metrics["unfinished_samples"] = Count(sum(group.unfinished for group in self._groups))
        return [pool[place] for place in taken]

    def _start(self, prompt: Prompt, step: Step, place: int, size: int) -> PartialGroup:
        """Start a group with the seeds that it has without partial rollouts. `place` counts from the newest batch."""
        cfg, (ahead, index) = self._recipe.loop, divmod(place, size)
        seeds = sample_seeds(cfg.seed, (TRAINING, self._batches + ahead, index), cfg.num_generations_per_prompt)
        return PartialGroup(_digest(prompt), seeds, step.number, len(seeds))

    def _draw(self, pool: _Pool, budget: int) -> None:
        """Continue each unfinished sample by at most `budget` tokens."""
        whole = {at: self._runner.request(prompt, own.seeds) for at, (prompt, own) in enumerate(pool) if own.unfinished}
        requests = [
            replace(own, max_new_tokens=min(own.max_new_tokens, pool[at][1].limit + budget), drawn=pool[at][1].drawn)
            for at, own in whole.items()
        ]
        results = self._runner.generator.generate(requests, self._sampling)
        for at, request, drawn in zip(whole, requests, results, strict=True):
            (prompt, group), limit = pool[at], request.max_new_tokens
            # A sample that is shorter and did not stop has met the engine's own limit on length.
            unfinished = endings(drawn).count((limit, "length")) if limit < whole[at].max_new_tokens else 0
            pool[at] = prompt, replace(group, unfinished=unfinished, limit=limit, drawn=drawn)

    def reached(self) -> None:
        """Note that a step has ended. If the next one fails, the checkpoint must have the groups as they are now."""
        self._settled = self._groups, self._batches

    def save(self, folder: Path, settings: dict[str, Any]) -> None:
        """Write each group's tokens end to end, and all else as JSON. `settings` are the keys that decide a sample."""
        (groups, batches), described, tensors = self._settled, [], {}
        for number, group in enumerate(groups):
            drawn = list(group.drawn)
            described.append(vars(group) | {"drawn": endings(drawn)})
            for name, dtype in (("token_ids", torch.int32), ("logprobs", torch.float32)):
                tensors[f"{number}.{name}"] = torch.cat(
                    [torch.tensor(getattr(own, name), dtype=dtype) for own in drawn]
                )
        folder.mkdir(parents=True)
        save_tensors(tensors, folder / _TOKENS)
        stored = {"format_version": FORMAT_VERSION, "settings": settings, "batches": batches, "groups": described}
        (folder / _GROUPS).write_text(json.dumps(stored))

    def load(self, folder: Path, settings: dict[str, Any]) -> None:
        if not folder.exists():  # the checkpoint is from a run without partial rollouts
            return
        stored = json.loads((folder / _GROUPS).read_bytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format {version}, and this version reads up to {FORMAT_VERSION}; upgrade nemo-rl"
            )
        self._batches, tensors = stored["batches"], load_file(folder / _TOKENS)
        if stored["groups"] and (change := next(differences(stored["settings"], settings), None)):
            logger.warning("The checkpoint's carried samples are drawn again, because %s has changed.", change[0])
            stored["groups"] = []
        for number, group in enumerate(stored["groups"]):
            lengths, reasons = zip(*group["drawn"], strict=True)
            ids, logprobs = (tensors[f"{number}.{name}"].split(lengths) for name in ("token_ids", "logprobs"))
            drawn = [Completion(a.tolist(), b.tolist(), why) for a, b, why in zip(ids, logprobs, reasons, strict=True)]
            self._groups.append(PartialGroup(**group | {"drawn": drawn}))
        self.reached()


def _finished(pool: _Pool) -> list[int]:
    return [place for place, (_, group) in enumerate(pool) if not group.unfinished]


def _digest(prompt: Prompt) -> str:
    files = (image.file for image in prompt.images)
    return hashlib.sha256(b"".join([array("q", prompt.token_ids).tobytes(), *files])).hexdigest()
