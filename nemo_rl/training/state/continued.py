"""Gives a recipe that goes on training an adapter that adapter's settings."""

import copy
import logging
from typing import Any

from pydantic import ValidationError
from transformers import PreTrainedConfig

from nemo_rl.config.schema.policy import LoRAConfig, PolicyConfig
from nemo_rl.config.tree import show
from nemo_rl.errors import UserError
from nemo_rl.models import lora
from nemo_rl.models.loading import skeleton
from nemo_rl.models.source import Checkpoint, ModelSource
from nemo_rl.training.state.source_weights import SourceWeights

logger = logging.getLogger(__name__)

_SELECTION = ("target_modules", "exclude_modules", "target_parameters", "modules_to_save")


def with_its_adapter(
    policy: PolicyConfig, source: ModelSource, config: PreTrainedConfig, scalar_head: bool
) -> PolicyConfig:
    """If LoRA is on and `source` is an adapter, return the config that trains just that. Raise if it asks for another.

    The recipe may set its own dropout and `base_precision`, which do not change what the adapter is.
    """
    asked, key = policy.parallelism.lora_cfg, policy.key("lora_cfg")
    if not (asked.enabled and source.lora):
        return policy
    model = skeleton(config, scalar_head=scalar_head)
    names = {name for name in SourceWeights(source, model, empty=True).adapter if not name.startswith("score.")}
    own = source.lora.arithmetic() | {
        "target_modules": lora.adapted(names),
        "exclude_modules": [],
        "target_parameters": lora.adapted_parameters(names),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in names if not lora.is_adapter(name)}),
    }
    own |= {} if own["target_modules"] else {"match_all_linear": False}
    merge = f"set {key}.enabled=false to merge it, or name a merged export to train a new adapter on that"
    if _trained(model, own) != names:
        raise UserError(
            f"{source.subject} cannot be trained further here: it adapts an embedding, the head or a vision tower, or "
            f"trains only part of a module, such as its bias; {merge}"
        )

    policy = policy.model_copy(deep=True)
    if isinstance(source, Checkpoint):  # its config has them, but its base, on which this run stands, does not
        policy.hf_config_overrides = source.recipe["policy"]["hf_config_overrides"] | policy.hf_config_overrides
    section = policy.megatron_cfg.peft if policy.megatron_cfg.enabled else policy.dtensor_cfg.lora_cfg
    given = {name: getattr(asked, name) for name in section.model_fields_set & own.keys()}
    conflicts = [name for name in LoRAConfig.ARITHMETIC if given.get(name, own[name]) != own[name]]
    if _trained(model, own | (chosen := {name: given[name] for name in _SELECTION if given.get(name)})) != names:
        conflicts += [name for name in chosen if _trained(model, own | {name: chosen[name]}) != names] or chosen
    if conflicts:
        found = " and ".join(f"{key}.{name}={show(given[name])}, but it has {_brief(own[name])}" for name in conflicts)
        raise UserError(f"{source.subject} is an adapter that the recipe contradicts: {found}; remove that, or {merge}")

    if source.lora.dropout and "dropout" not in section.model_fields_set:
        own |= source.lora.model_dump(include={"dropout", "dropout_position"} - section.model_fields_set)
    for name, value in own.items():
        if name in type(section).model_fields:
            setattr(section, name, value)
        elif name == "dropout":
            logger.warning("%s has a dropout of %g, and goes on without, as Megatron has none.", source.subject, value)
        elif value and name != "dropout_position":
            raise UserError(f"{source.subject} has {name}, which Megatron lacks; train on Automodel, or {merge}")
    try:
        LoRAConfig.model_validate((now := policy.parallelism.lora_cfg).model_dump())
    except ValidationError as error:
        raise UserError(f"{key}, with {source.subject}: {error.errors()[0]['msg']}") from None
    if now != asked:
        settings = ", ".join(f"{name}={_brief(value)}" for name, value in own.items() if value)
        logger.info("Training the adapter %s further, with its own %s", source.name, settings)
    return policy


def _trained(model: Any, settings: dict[str, Any]) -> set[str]:
    """Return the names of the tensors that LoRA would train with these settings, or none if it refuses them."""
    model = copy.deepcopy(model)
    try:
        lora.add_adapters(model, LoRAConfig.model_validate(settings))
    except UserError:
        return set()
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def _brief(value: Any) -> str:
    """Show a setting, and of a list of layers only their kinds."""
    return show(sorted({name.rpartition(".")[2] for name in value}) if isinstance(value, list) else value)
