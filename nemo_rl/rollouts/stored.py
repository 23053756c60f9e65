"""Stores an asynchronous run's scored rollouts in a checkpoint.

`step_N.safetensors` holds the batch that step N will train on, and `step_N.json` its episodes, the version of the
weights that sampled it and the recipe's settings at that time.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from nemo_rl.batch import Batch
from nemo_rl.checkpoints.changes import differences
from nemo_rl.config.secrets import Secrets
from nemo_rl.environments.interface import Episode
from nemo_rl.models.tensor_files import save_tensors
from nemo_rl.rollouts.rollout import Rollout


def write(folder: Path, step: int, version: int, settings: dict[str, Any], rollout: Rollout) -> None:
    folder.mkdir(exist_ok=True)
    batch = rollout.batch.fetched()
    episodes = [vars(replace(episode, columns={})) for episode in rollout.episodes]  # only scoring reads columns
    tensors = {f"{kind}.{name}": t for kind in ("tokens", "samples") for name, t in getattr(batch, kind).items()}
    save_tensors({"lengths": batch.lengths, **tensors}, folder / f"step_{step}.safetensors")
    described = {"step": step, "weight_version": version, "settings": settings, "episodes": episodes}
    (folder / f"step_{step}.json").write_text(json.dumps(described, default=str))


def read(folder: Path, settings: dict[str, Any], secrets: Secrets) -> Iterator[tuple[int, int, Rollout]]:
    """Yield (step, weight version, rollout) for each stored rollout that was sampled and scored under `settings`."""
    for file in sorted(folder.glob("step_*.json")):
        described, tensors = json.loads(file.read_bytes()), load_file(file.with_suffix(".safetensors"))
        if next(differences(secrets.hidden(described["settings"]), settings), None):
            continue
        tokens, samples = (
            {name.removeprefix(kind): t.clone() for name, t in tensors.items() if name.startswith(kind)}
            for kind in ("tokens.", "samples.")
        )
        episodes = [Episode(**episode) for episode in described["episodes"]]
        batch = Batch(tensors["lengths"].clone(), tokens, samples)
        yield described["step"], described["weight_version"], Rollout(batch, episodes)
