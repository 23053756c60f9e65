"""Loads distillation's teachers, and warns if a resumed run's teachers differ from its checkpoint's."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.config.schema.recipe import Recipe, RolloutRecipe
from nemo_rl.data.loading import Splits
from nemo_rl.environments import registry
from nemo_rl.environments.agents.environment import plays_chats
from nemo_rl.models.source import source_of
from nemo_rl.training.interface import Trainer

logger = logging.getLogger(__name__)


def first_unanswered_row(recipe: RolloutRecipe, data: Splits) -> str | None:
    """Return the place of the first row that lacks an answer which its environment needs, or None.

    It is None too if an agent or tools play the episodes, since those cannot do without their environments.
    """
    if any(plays_chats(recipe.env[name]) for name in data.env_names & recipe.env.keys()):
        return None
    return next((row[2] for row in data.unanswered if registry.problems(recipe.env, set(), [row])), None)


def start_teachers(recipe: Recipe, policy: Trainer, keep: Callable[[str, Any], object]) -> list[Trainer]:
    """Load each teacher, frozen, on the policy's workers. `keep` is `Checkpointer.keep`, and gets their digests."""
    teachers, digests = [], {}
    for key, config in recipe.teacher_models.items():
        logger.info("Loading %s, %s", key, config.model_name)
        teachers.append(policy.colocate(config, frozen=True))
        digests[key] = source_of(config).digest()
    keep("teachers", _Digests(digests, {key: own.key("model_name") for key, own in recipe.teacher_models.items()}))
    return teachers


@dataclass(frozen=True)
class _Digests:
    """A digest of each teacher's weights, by its recipe key. Teachers never change, so a checkpoint needs no more."""

    by_key: dict[str, str]
    names: dict[str, str]
    """The key that names each one's model."""

    def save(self, folder: Path, hurry: bool) -> None:
        folder.mkdir()
        (folder / "digests.json").write_text(json.dumps(self.by_key))

    def load(self, folder: Path) -> None:
        saved = json.loads((folder / "digests.json").read_text())
        for key, digest in self.by_key.items():
            if saved.get(key) != digest:
                logger.warning("Changed since the checkpoint: %s has other weights", self.names[key])
