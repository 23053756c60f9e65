"""Finds what a `model_name` names: a Hugging Face model, a PEFT adapter, or the `step_N` folder of a run.

The last two stand on a base. An adapter's is a model or a whole model's checkpoint, and such a checkpoint's is a model.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedConfig

from nemo_rl.config.schema.policy import LoRAConfig, PolicyConfig
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.errors import UserError, one_line
from nemo_rl.models import quirks
from nemo_rl.models.download import ADAPTER_CONFIG, ADAPTER_FILES, download, download_adapter, lacks_weights
from nemo_rl.models.remote_code import read_config
from nemo_rl.models.tensor_files import StoredTensor, files_digest, list_file, model_digest, weight_files

PASSED_MODEL = "base_model_"
"""Starts the name of the folder, beside the checkpoints, of a model that was passed as an object."""
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|(tok_)?embeddings)\.(?=base_layer|weight|lora_)")
_HEAD = re.compile(r"\.(lm_head|embed_out)\.")
# With any of these options of PEFT, an adapter does more than add B × A to its base's weights.
_VARIANTS = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base as it is, which PiSSA, OLoRA and LoftQ do not."""
_MERGE_IT = "merge it with PEFT's `merge_and_unload`, save the result and name that"


class ModelSource:
    """A Hugging Face model, and the interface of the other kinds.

    Attributes:
        subject: the recipe's key with its value, for messages.
        folder: where its files are. Those of a model on the Hub need not include its weights yet.
        lora: the settings of the adapter that it adds to its base, if it is one.
    """

    lora: LoRAConfig | None = None

    def __init__(self, name: str, key: str, folder: Path) -> None:
        self.name, self.key, self.subject, self.folder = name, key, f"{key}={name}", folder

    @property
    def is_local(self) -> bool:
        return _is_local(self.name)

    @cached_property
    def weights_folder(self) -> Path:
        """The folder of its own weights, which are downloaded if need be."""
        folder = self.folder if self.is_local else download(self.name, self.key, weights=True)
        if not weight_files(folder):
            raise no_weights(self.subject)
        return folder

    @cached_property
    def base(self) -> "ModelSource":
        """What it stands on. A model stands on itself."""
        return self

    def checked_base(self) -> "ModelSource":
        """Return `base`, after checking that it is what this was trained on, as far as that is recorded."""
        return self.base

    def whole(self) -> "ModelSource":
        """Return the nearest that holds all weights: this one, or an adapter's base."""
        return self.base if self.lora else self

    def original(self) -> "ModelSource":
        """Return the Hugging Face model under all else, which has what training did not build."""
        return self if self.base is self else self.checked_base().original()

    @property
    def config_folder(self) -> Path:
        return self.folder

    @property
    def companions(self) -> Path:
        """The folder with its generation config, or else with the config that stands in for that."""
        return self.folder

    @property
    def tokenizer(self) -> str:
        return self.name

    @cached_property
    def ties_embeddings(self) -> bool:
        """Whether its files may hold one tensor for both the embedding and the head."""
        values = json.loads((self.config_folder / "config.json").read_bytes())
        return bool(((values.get("text_config") or {}) | values).get("tie_word_embeddings", True))

    def read_config(self, *, trusted: bool) -> PreTrainedConfig:
        return read_config(self.folder, trusted=trusted, name=self.name)

    def digest(self) -> str:
        """Hash all the weights that it stands for, to identify them wherever they are stored."""
        return model_digest(self.weights_folder)

    def lasting_base(self, *, for_adapter: bool) -> tuple[str, str]:
        """Return the name and the digest of what the checkpoints of a run that starts here will stand on.

        Those replace any adapter. Unless they are `for_adapter`, they also replace a whole model's checkpoint.
        """
        return self.checked_base().lasting_base(for_adapter=for_adapter) if self.lora else (self.name, self.digest())


class PeftAdapter(ModelSource):
    """A LoRA adapter in PEFT's files. `settings` is its `adapter_config.json`."""

    def __init__(self, name: str, key: str, folder: Path) -> None:
        super().__init__(name, key, folder)
        with _reading(self.subject, ADAPTER_CONFIG):
            self.settings = settings = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
            refused = [option for option in _VARIANTS if settings.get(option)]
            refused += ["peft_type"] * (settings["peft_type"] != "LORA")
            refused += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in _KEEP_THE_BASE)
            if refused:
                found = f"{refused[0]}={json.dumps(settings[refused[0]])[:40]}"
                raise UserError(f"{self.subject} is an adapter with {found}, and only plain LoRA is read; {_MERGE_IT}")
            same = {option: settings[option] for option in LoRAConfig.ARITHMETIC if settings.get(option)}
            dropout = {"dropout": settings.get("lora_dropout") or 0, "dropout_position": "pre"}
            self.lora = LoRAConfig.model_validate(
                same | dropout | {"dim": settings["r"], "alpha": settings["lora_alpha"]}
            )
        file = next((folder / own for own in ADAPTER_FILES if (folder / own).exists()), None)
        if file is None:
            raise UserError(f"{self.subject} has neither {' nor '.join(ADAPTER_FILES)}; download or save it again")
        self._file = file

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """Its tensors by key. Some versions of PEFT also stored a trained module's original, which is left out."""
        tensors = list_file(self._file).items()
        return {key.replace(".modules_to_save.", "."): own for key, own in tensors if ".original_module." not in key}

    @cached_property
    def base(self) -> ModelSource:
        if not isinstance(name := self.settings.get("base_model_name_or_path"), str) or not name:
            raise UserError(f"{self.subject} names no base; set base_model_name_or_path in its {ADAPTER_CONFIG}")
        return _as_base(name, f"{self.subject}, whose {ADAPTER_CONFIG} has base_model_name_or_path")

    @property
    def config_folder(self) -> Path:
        return self.base.config_folder

    @property
    def companions(self) -> Path:
        return self.folder if (self.folder / "generation_config.json").exists() else self.base.companions

    @property
    def tokenizer(self) -> str:
        return str(self.folder) if (self.folder / "tokenizer_config.json").exists() else self.base.tokenizer

    @cached_property
    def ties_embeddings(self) -> bool:
        """PEFT trains a tied embedding and head apart, unless it is told to `ensure_weight_tying`."""
        keys = [key for key in self.stored if _EMBEDDING.search(key) or _HEAD.search(key)]
        if not self.base.ties_embeddings or any("lora_" in key for key in keys):
            return False
        if len(keys) == 1 and self.settings.get("task_type") != "SEQ_CLS":
            return bool(self.settings.get("ensure_weight_tying"))
        return all(torch.equal(self.stored[key].read(), self.stored[keys[0]].read()) for key in keys[1:])

    def read_config(self, *, trusted: bool) -> PreTrainedConfig:
        """Return the base's config, with the changes that the adapter's embedding and head make."""
        config = self.base.read_config(trusted=trusted)
        for key, tensor in self.stored.items():
            if "lora_" not in key and key.endswith(".weight") and _EMBEDDING.search(key) and "vis" not in key:
                quirks.text_config(config).vocab_size = tensor.shape[0]  # tokens may have been added
            if key.endswith((".score.weight", ".score.base_layer.weight")):
                _with_scalar_head(config, tensor.shape[0])
        if self.base.ties_embeddings and not self.ties_embeddings:
            config.tie_word_embeddings = quirks.text_config(config).tie_word_embeddings = False
        return config

    def digest(self) -> str:
        assert self.lora
        return _joined(self.base.digest(), files_digest([self._file]), self.lora.arithmetic())


class Checkpoint(ModelSource):
    """A run's `step_N` folder, with a whole model or an adapter. Its files are verified elsewhere, and once.

    Attributes:
        recipe: that of its run.
        recorded_base: the name and the digest of its base.
    """

    def __init__(self, name: str, key: str, folder: Path) -> None:
        super().__init__(name, key, folder)
        self.weights_folder = folder / "policy" / "weights"
        with _reading(self.subject, "training_info.json"):
            info = json.loads((folder / "training_info.json").read_bytes())
            self.recipe, self.scalar_head = info["recipe"], RECIPES[info["algorithm"]].scalar_head
            base, digest = info.get("base") or (self.recipe["policy"]["model_name"], info["model_digest"])
            adapters = self.recipe["policy"]["dtensor_cfg"]["lora_cfg"]
            self.lora = LoRAConfig.model_validate(adapters) if adapters["enabled"] else None
        beside = folder.absolute().parent / Path(base).name  # such a folder moves with the checkpoints
        self.recorded_base = str(beside) if beside.name.startswith(PASSED_MODEL) and beside.is_dir() else base, digest

    @cached_property
    def base(self) -> ModelSource:
        return _as_base(self.recorded_base[0], f"{self.subject}, whose run had policy.model_name")

    def checked_base(self) -> ModelSource:
        return require_unchanged(self.base, self.recorded_base[1])

    @property
    def config_folder(self) -> Path:
        return self.weights_folder

    @property
    def companions(self) -> Path:
        return Path(self.tokenizer) if Path(self.tokenizer, "generation_config.json").exists() else self.weights_folder

    @property
    def tokenizer(self) -> str:
        return str(self.folder / "policy" / "tokenizer")

    def read_config(self, *, trusted: bool) -> PreTrainedConfig:
        """Its model's own code is run only if both its recipe and the caller have `trust_remote_code`."""
        trusted = trusted and self.recipe["policy"].get("trust_remote_code", False)
        if not trusted and any(self.weights_folder.glob("*.py")):
            raise UserError(
                f"{self.folder} has a model that needs the code beside its weights; if you trust that, set "
                "trust_remote_code=true in the section that names it"
            )
        config = read_config(self.weights_folder, trusted=trusted)
        return _with_scalar_head(config, 1) if self.scalar_head else config

    def digest(self) -> str:
        own = model_digest(self.weights_folder)
        return _joined(self.base.digest(), own, self.lora.arithmetic()) if self.lora else own

    def lasting_base(self, *, for_adapter: bool) -> tuple[str, str]:
        return super().lasting_base(for_adapter=for_adapter) if self.lora or for_adapter else self.recorded_base


def locate(name: str, key: str = "policy.model_name") -> ModelSource:
    """Find what `name` names. From the Hub, that downloads a model's config or a whole adapter. Errors name `key`."""
    folder = Path(name).expanduser() if _is_local(name) else _from_the_hub(name, key)
    has_config, has_adapter = (folder / "config.json").is_file(), any((folder / f).exists() for f in ADAPTER_FILES)
    if (folder / ADAPTER_CONFIG).exists() and (has_adapter or not has_config) and not weight_files(folder):
        return PeftAdapter(name, key, folder)
    if has_config:
        return ModelSource(name, key, folder)
    if (folder / "training_info.json").exists() or (folder / "manifest.json").exists():
        return Checkpoint(name, key, folder)
    if inside := sorted(path.name for path in folder.glob("step_*")):
        raise UserError(f"{key}={name} is not a checkpoint; name one of {', '.join(inside)} in it")
    raise UserError(f"{key}={name} has no config.json; name a model saved by transformers, an adapter or a step_N")


def source_of(policy: PolicyConfig) -> ModelSource:
    return locate(policy.model_name, policy.key("model_name"))


def with_tokenizer(policy: PolicyConfig) -> PolicyConfig:
    """Return the config with the place of the model's own tokenizer, unless it names another."""
    if policy.tokenizer.name not in (None, policy.model_name):
        return policy
    tokenizer = policy.tokenizer.model_copy(update={"name": source_of(policy).tokenizer})
    return policy.model_copy(update={"tokenizer": tokenizer})


def require_unchanged(base: ModelSource, digest: str) -> ModelSource:
    if base.digest() != digest:
        raise UserError(f"{base.name} no longer has the weights that training started from; restore them")
    return base


def no_weights(subject: str) -> UserError:
    return UserError(
        f"{subject} has neither model.safetensors nor pytorch_model.bin, nor an index of their shards; "
        "load it in transformers and use `save_pretrained`"
    )


def _is_local(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _from_the_hub(name: str, key: str) -> Path:
    try:
        folder = download(name, key, weights=False)
    except UserError:
        if folder := download_adapter(name, key):
            return folder
        raise
    beside_a_config = (folder / ADAPTER_CONFIG).exists() and lacks_weights(name, key)
    return (beside_a_config and download_adapter(name, key)) or folder


def _as_base(name: str, key: str) -> ModelSource:
    if (base := locate(name, key)).lora:
        raise UserError(f"{base.subject} is itself an adapter; name the model under it there")
    return base


def _with_scalar_head(config: PreTrainedConfig, outputs: int) -> PreTrainedConfig:
    """Make the config say what that of the model's export would."""
    kind: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kind:
        config.architectures, config.num_labels = [kind.__name__], outputs
    return config


def _joined(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@contextmanager
def _reading(subject: str, file: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}: {one_line(' '.join(str(error).split()), 160)}"
        raise UserError(f"{subject}: its {file} cannot be read ({cause}); download or save it again") from error
