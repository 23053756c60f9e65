"""Finds a model on disk or on the Hub, reads its config, and builds its Hugging Face modules."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.hub import needs_remote_code
from nemo_rl.errors import UserError, one_line
from nemo_rl.models import quantization
from nemo_rl.models.download import lacks_weights
from nemo_rl.models.fused_layers import use_fused_layers
from nemo_rl.models.hook import ATTENTION
from nemo_rl.models.meta import without_weights
from nemo_rl.models.quirks import VISION_FAMILIES, supports_packing, takes_images, wraps_language_model
from nemo_rl.models.remote_code import has_own_code
from nemo_rl.models.source import locate, no_weights
from nemo_rl.models.vision import hook_images


def model_folder(name: str, key: str = "policy.model_name", *, weights: bool = True) -> Path:
    """Return the local folder of the Hugging Face model that `name` is, or stands on. Errors name `key`."""
    source = locate(name, key).original()
    return source.weights_folder if weights else source.folder


def require_weights_on_hub(name: str, key: str) -> None:
    """Raise what `model_folder` would for a Hub model with no weights, but without downloading any."""
    if lacks_weights(name, key):
        raise no_weights(f"{key}={name}")


def load_config(policy: PolicyConfig) -> PreTrainedConfig:
    """Load the config of the model as it runs: dequantised, and with the recipe's overrides. No weights are fetched."""
    name, key = policy.model_name, policy.key("model_name")
    folder = (source := locate(name, key)).whole().config_folder
    quantization.require_readable(folder, f"{key}={name}")
    if policy.hf_config_overrides.get("quantization_config"):
        raise UserError(f"{policy.key('hf_config_overrides')}.quantization_config cannot be changed; remove it")
    try:
        # Moonlight's tokenizer needs the trust, and Megatron has its own layers in place of the model's code.
        family = json.loads((folder / "config.json").read_bytes()).get("model_type")
        built_in = policy.megatron_cfg.enabled and family in ("deepseek_v3", "nemotron_h")
        config = source.read_config(trusted=policy.trust_remote_code and not built_in)
        if policy.hf_config_overrides:
            values = _overridden(config.to_dict(), policy.hf_config_overrides, policy.key("hf_config_overrides"))
            config = type(config).from_dict(values)
    except UserError:
        raise
    except Exception as error:
        reason = needs_remote_code(error, policy) or " ".join(str(error).split())[:300]
        raise UserError(f"{key}={name}: transformers refuses its config: {reason}") from error
    quantization.forget(config)
    if not has_own_code(config):  # an export must not name code that it was not trained with
        vars(config).pop("auto_map", None)
    config.name_or_path = str(folder.absolute())
    has_tower = config.model_type in VISION_FAMILIES and getattr(config, "vision_config", None)
    if policy.is_vlm and not has_tower:
        raise UserError(
            f"{policy.key('is_vlm')}=true, but {key}={name} is a `{config.model_type}`; "
            f"images need a model with a vision tower, of the type {', '.join(VISION_FAMILIES)}"
        )
    vars(config).pop("is_vlm", None)
    vars(config).update({"is_vlm": True} if policy.is_vlm else {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not wraps_language_model(config):
        raise UserError(f"{key}={name} is a `{config.model_type}`, not a causal language model")
    return config


def folder_of(config: PreTrainedConfig) -> Path:
    """Return the folder that `load_config` found, an adapter aside. It stays if the Hub has a newer revision by now."""
    return Path(str(config.name_or_path))


def _overridden(values: dict[str, Any], overrides: dict[str, Any], key: str) -> dict:
    values = dict(values)
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict) and "model_type" in values[name]:
            value = _overridden(values[name], value, f"{key}.{name}")
        elif name in ("rope_scaling", "rope_theta") and values.get("rope_parameters"):  # their names before version 5
            rope = {name: value} if name == "rope_theta" else {"rope_type": value.get("type", "default"), **value}
            name, value = "rope_parameters", values["rope_parameters"] | rope
        elif name == "router_aux_loss_coef" and name not in values and value == 0:
            continue  # NeMo-RL's recipes switch this loss off even for families whose config has none
        elif name not in values:
            raise UserError(f"{key}.{name} is not in the model's config; its keys are {', '.join(sorted(values))}")
        values[name] = float(value) if type(value) is int and isinstance(values.get(name), float) else value
    return values


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `policy.precision` means on a device. `auto` is bf16 on an accelerator that has it."""
    checks: Any = torch.get_device_module(device)
    options = {"including_emulation": False} if device.type == "cuda" else {}
    native_bf16 = device.type != "cpu" and checks.is_bf16_supported(**options)
    return torch.bfloat16 if precision == "bfloat16" or (precision == "auto" and native_bf16) else torch.float32


def instantiate(
    config: PreTrainedConfig, attention: str | None, *, scalar_head: bool = False, towers: str | None = None
) -> Any:
    """Build the Hugging Face model in fp32, with the implementation `attention` in its language model.

    `towers` is that of its other parts. With None, transformers chooses.
    """
    config, auto_class, attentions = copy.deepcopy(config), AutoModelForCausalLM, attention
    if scalar_head:
        config.num_labels, auto_class = 1, AutoModelForSequenceClassification
    elif takes_images(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        auto_class = AutoModelForImageTextToText
        if "text_config" in config.sub_configs:
            attentions = dict.fromkeys(config.sub_configs if towers else (), towers) | {"text_config": attention}
    try:
        model = auto_class.from_config(
            config, dtype=torch.float32, attn_implementation=attentions, trust_remote_code=False
        )
    except Exception as error:  # as when a tower needs timm, or a model's own code is for another transformers
        if not (isinstance(error, ImportError | ValueError) or has_own_code(config)):
            raise
        raise UserError(f"transformers cannot build this `{config.model_type}`: {one_line(str(error), 300)}") from error
    use_fused_layers(model)
    if takes_images(config):
        hook_images(model)
    return model


def skeleton(config: PreTrainedConfig, *, scalar_head: bool = False, attention: str | None = None) -> Any:
    """Build the model with fp32 parameters on the meta device and real buffers.

    With `scalar_head` it is a reward or value model, whose head is `score`. `attention` is the recipe's
    `attn_implementation`, for the layers that our hook does not reach. A tower has SDPA unless that is `eager`.
    """
    if scalar_head and takes_images(config):
        raise UserError("reward and value models take no images; set their is_vlm to false")
    if scalar_head and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"transformers has no scalar head for `{config.model_type}`; choose another model_name")
    own, towers = ATTENTION if supports_packing(config) else attention, attention if attention == "eager" else None
    with no_init_weights():
        model = without_weights(lambda: instantiate(config, own, scalar_head=scalar_head, towers=towers))
    model.tie_weights()  # moving to the meta device untied them
    return model.eval()  # never dropout: it would make the result depend on the layout


def decoder(model: Any) -> Any:
    """Return the language model without its head, which maps token ids to hidden states."""
    found = model.get_decoder()
    if found is model or not isinstance(found, PreTrainedModel):  # transformers guesses it from names
        found = next(child for child in model.children() if isinstance(child, PreTrainedModel))
    return found


def decoder_layers(model: Any) -> nn.ModuleList:
    """Return the language model's list of decoder layers, whatever its attribute is called."""
    return max((module for module in decoder(model).modules() if isinstance(module, nn.ModuleList)), key=len)


def decoder_blocks(model: Any) -> dict[str, nn.Module]:
    """Return by name the embedding, each layer's attention, MLP and norms, and the final norm."""
    blocks = {module for layer in decoder_layers(model) for module in layer.children()}
    blocks |= {module for module in decoder(model).children() if any(True for _ in module.parameters())}
    return {name: module for name, module in model.named_modules() if module in blocks}
