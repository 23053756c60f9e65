"""Finds what the Automodel back end cannot do with a model, by building it on the meta device.

`nemo-rl check` and a run both call `problems`, so a worker is only ever given a model that has passed.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

from nemo_rl import plugins
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.models import quirks, vision
from nemo_rl.models.loading import decoder, decoder_layers, skeleton
from nemo_rl.parallel import experts, tensor


def problems(policy: PolicyConfig, config: PreTrainedConfig | None, device_type: str | None) -> Iterator[str]:
    """Yield a message for each reason why this model cannot be trained, or not in this layout."""
    cfg, key = policy.dtensor_cfg, policy.key
    if cfg.custom_parallel_plan and cfg.tensor_parallel_size > 1:
        custom_plan(policy)
    if config is None:
        return
    model, name = skeleton(config), f"`{config.model_type}`"
    if cause := quirks.untrainable(config) or _against_training(model):
        yield f"{name} cannot be trained here: {cause}; choose another {key('model_name')}"
        return
    if quirks.supports_packing(config):  # or these layouts are refused on every back end
        if cfg.tensor_parallel_size > 1 and not cfg.custom_parallel_plan and (cause := tensor.obstacle(model)):
            yield (
                f"there is no tensor-parallel plan for {name}: {cause}; set {key('tensor_parallel_size')}=1, or name a "
                f"plan in {key('custom_parallel_plan')}"
            )
        if cfg.pipeline_parallel_size > 1 and (cause := _against_stages(model)):
            yield f"{name} cannot be cut into stages: {cause}; set {key('pipeline_parallel_size')}=1"
        if policy.router_replay.enabled and quirks.experts(config) and not experts.router_of(decoder_layers(model)):
            yield f"{key('router_replay')}.enabled=true, but {name} has no router that can be replayed; set it to false"
    elif attention := cfg.automodel_kwargs.attn_implementation:
        usable = ["eager", "sdpa"] if decoder(model)._supports_sdpa else ["eager"]
        if attention not in usable:
            yield (
                f"{key('automodel_kwargs')}.attn_implementation={attention}, but {name} runs on transformers' own "
                f"attention, which cannot take that here; use {' or '.join(usable)}, or null"
            )
    if cfg.expert_parallel_size > 1 and quirks.experts(config) and (cause := _against_dispatch(model, config)):
        yield f"the experts of {name} cannot be divided among workers: {cause}; set {key('expert_parallel_size')}=1"
    if cfg.activation_checkpointing and (cause := quirks.obstacle(config, "activation_checkpointing")):
        yield f"the activations of {name} cannot be recomputed: {cause}; set {key('activation_checkpointing')}=false"
    frozen = cfg.automodel_kwargs.freeze_config.freeze_language_model
    if frozen and quirks.takes_images(config) and not any(map(_has_weights, trained_towers(model, policy))):
        yield f"{key('automodel_kwargs')}.freeze_config leaves nothing to train; unfreeze a part"


def custom_plan(policy: PolicyConfig) -> dict[str, ParallelStyle]:
    """Load the tensor-parallel plan that `custom_parallel_plan` names."""
    key, name = policy.key("custom_parallel_plan"), str(policy.dtensor_cfg.custom_parallel_plan)
    plan = plugins.load(name, key)
    plan = plan() if callable(plan) else plan
    if not isinstance(plan, dict) or not all(isinstance(style, ParallelStyle) for style in plan.values()):
        raise UserError(f"{key}={name} must be a dict from module patterns to torch ParallelStyles, or return one")
    return plan


def trained_towers(model: Any, policy: PolicyConfig) -> list[nn.Module]:
    """Return the vision modules that are not frozen.

    As in Automodel, the tower is known by its name, so Qwen's and Gemma 4's projections count as part of it.
    """
    frozen = policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower
    towers = vision.towers(model).items()
    return [module for name, module in towers if not (frozen and ("vision" in name or "visual" in name))]


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _against_training(model: Any) -> str | None:
    """The trainer computes all positions of a sample at once, and applies one linear layer to the decoder's output."""
    body, head = decoder(model), model.get_output_embeddings()
    causal = {module.is_causal for module in body.modules() if hasattr(module, "is_causal")}
    masked = body.config._attn_implementation == "eager"  # which goes by the mask alone
    if (causal == {False} and not masked) or not getattr(body.config, "is_causal", True):
        return "its config lets tokens attend to later ones"
    if not isinstance(head, nn.Linear) or head in body.modules():
        return "it has no linear output head beside its decoder"
    has_towers = type(model.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not has_towers and {*model.parameters()} - {*body.parameters(), *head.parameters()}:
        return "its output head is more than one linear layer"
    return None


def _against_stages(model: Any) -> str | None:
    if not all(hasattr(decoder(model), name) for name in ("embed_tokens", "layers", "norm")):
        return "its decoder does not consist of `embed_tokens`, `layers` and `norm`"
    return quirks.obstacle(model.config, "pipeline_parallel_size")


def _against_dispatch(model: Any, config: PreTrainedConfig) -> str | None:
    """`experts.dispatch_tokens` needs the form that transformers gives most families' experts."""
    modules = experts.expert_modules(model)
    stacked = all(len(weight) == quirks.experts(config) for module in modules for weight in module.parameters())
    if not (modules and stacked and all(len(inspect.signature(own.forward).parameters) == 3 for own in modules)):
        return "they are not one stack of weights that is called with each token's choices"
    return None
