"""The metadata of one `step_N` folder: its training state, and the manifest by which its files are verified."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from nemo_rl.config.fields import defaults_of
from nemo_rl.config.files import merge
from nemo_rl.config.schema.recipe import RECIPES, Recipe
from nemo_rl.config.secrets import Secrets
from nemo_rl.config.tree import lookup
from nemo_rl.durable import Fingerprint, fingerprint
from nemo_rl.errors import UserError
from nemo_rl.models.source import Checkpoint, ModelSource

FORMAT_VERSION = 3
"""Format 3 is format 2 without the optimizers' state. A checkpoint that has that state is still written as format 2."""
MANIFEST, INFO = "manifest.json", "training_info.json"
EARLIER_VALUES: dict[str, Any] = {
    "policy.dtensor_cfg.lora_cfg.base_precision": "float32",
    "value.dtensor_cfg.lora_cfg.base_precision": "float32",
}
"""What runs did before these keys existed. A new key needs an entry unless its default does the same as they did."""
_UNRECORDED = (
    "apply_rope_fusion attention_backend bias_activation_fusion distributed_data_parallel_config "
    "gradient_accumulation_fusion moe_grouped_gemm moe_permute_fusion moe_router_bias_update_rate "
    "moe_router_enable_expert_bias moe_shared_expert_overlap use_deep_gemm use_fused_weighted_squared_relu"
)
"""The names of keys that a release took as tuning hints. Its checkpoints do not say what the recipe gave for them."""


class DamagedCheckpointError(UserError):
    """A checkpoint's file is missing, or differs from what was written."""


@dataclass(frozen=True)
class TrainingInfo:
    """All that a run needs to go on, besides tensors. Randomness is keyed by the step, so it has no state.

    Attributes:
        recipe: every key with its value, defaults included, and with stand-ins for its secrets.
        model_digest: tells the model that training started from, which is the KL reference and an adapter's base.
        base: if that model was an adapter or a checkpoint, the name and the digest of the base that this one needs.
        data: the sampler's position, and the rows of any prompts that were put back.
        metrics: those of this step, by which checkpoints are ranked.
        run_id: marks the run's log folder.
        untrained_steps: how many steps in a row, up to this one, have trained on no token.
        unlogged: whether the run failed before it had validated and logged this step, which a resume then does.
    """

    step: int
    algorithm: str
    recipe: dict[str, Any]
    model_digest: str
    data: dict[str, Any]
    metrics: dict[str, float]
    run_id: str
    untrained_steps: int = 0
    unlogged: bool = False
    base: list[str] | None = None

    def write(self, folder: Path) -> None:
        given = {own.name: value for own in fields(self) if (value := getattr(self, own.name)) != own.default}
        (folder / INFO).write_text(json.dumps(given, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "TrainingInfo":
        return cls(**json.loads((folder / INFO).read_text()))

    def completed(self) -> "TrainingInfo":
        """Return a copy whose recipe also has the keys that were added since, with the values that then held."""
        then = _recorded(defaults_of(RECIPES.get(self.algorithm, Recipe)))
        for key, value in EARLIER_VALUES.items():
            section, _, name = key.rpartition(".")
            if lookup(self.recipe, f"{section}.enabled", True):
                lookup(then, section, {})[name] = value
        return replace(self, recipe=merge(then, self.recipe))


def _recorded(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {name: _recorded(value) for name, value in node.items() if name not in _UNRECORDED.split()}


def write_manifest(folder: Path, known: dict[str, Fingerprint]) -> None:
    """Record every file's size and checksum. `known` has those that the workers computed, by relative path."""
    if unseen := [name for name in known if not (folder / name).exists()]:
        raise OSError(f"a worker wrote {unseen[0]}, which the driver cannot see; all nodes must share the folder")
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    files = {name: known.get(name) or fingerprint(folder / name) for name in names}
    version = 2 if (folder / "policy" / "optimizer").is_dir() else FORMAT_VERSION
    (folder / MANIFEST).write_text(json.dumps({"format_version": version, "files": files}, indent=1))


def verify_source(source: ModelSource) -> None:
    """Verify each checkpoint from which a model's weights will be read."""
    for own in {source, source.whole()}:
        if isinstance(own, Checkpoint):
            open_checkpoint(own.folder, optimizer=False)


def open_checkpoint(folder: Path, *, optimizer: bool = True) -> TrainingInfo:
    """Verify every file against the manifest, or all but the optimizers', and then read the training state."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := int(manifest["format_version"])) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format {version}, and this version reads up to {FORMAT_VERSION}; upgrade nemo-rl"
            )
        files = {name: dict(entry) for name, entry in dict(manifest["files"]).items()}
        if INFO not in files:
            raise KeyError(INFO)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError(f"{folder / MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{folder / MANIFEST} is not a checkpoint's manifest ({error!r})") from None

    def check(name: str) -> None:
        path, written = folder / name, files[name]
        if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing")
        if (size := path.stat().st_size) != written.get("size"):
            raise DamagedCheckpointError(f"{path} has {size:,} bytes, not the {written.get('size')} that were written")
        if fingerprint(path) != written:
            raise DamagedCheckpointError(f"{path} has been altered: its checksum is not the one that was written")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, (name for name in files if optimizer or "/optimizer/" not in name)))
    for part in ("weights", "optimizer"):  # the reader takes every file that it finds there
        for path in (folder / "policy" / part).glob("*"):
            if path.suffix in (".safetensors", ".json") and str(path.relative_to(folder)) not in files:
                raise DamagedCheckpointError(f"{path} is not in the manifest")
    info = TrainingInfo.read(folder)
    Secrets(info.recipe)  # an earlier version stored them, and no message may show them
    return info.completed()
