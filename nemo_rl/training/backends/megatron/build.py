# pyright: reportMissingImports=false
"""Builds a rank's part of a Megatron model from a Hugging Face config. Its weights are filled in afterwards."""

import copy
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_rl.errors import UserError
from nemo_rl.models import files, lora, quirks
from nemo_rl.models.loading import compute_dtype, skeleton
from nemo_rl.models.mtp import with_mtp_layers
from nemo_rl.parallel.experts import replay_routes
from nemo_rl.training.backends.megatron import fusions, layers
from nemo_rl.training.backends.megatron.adapters import add_adapters
from nemo_rl.training.backends.megatron.families.deepseek import DeepSeekV3, GLM4MoE
from nemo_rl.training.backends.megatron.families.family import Family
from nemo_rl.training.backends.megatron.families.gpt_oss import GptOss
from nemo_rl.training.backends.megatron.families.mtp import add_mtp_layers
from nemo_rl.training.backends.megatron.families.nemotron_h import NemotronH
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.backends.megatron.pieces import Piece, find_pieces
from nemo_rl.training.spec import ModelSpec

logger = logging.getLogger(__name__)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FAMILIES: dict[str, type[Family]] = {"deepseek_v3": DeepSeekV3, "glm4_moe": GLM4MoE, "glm4_moe_lite": DeepSeekV3}
_FAMILIES |= {"gpt_oss": GptOss, "nemotron_h": NemotronH}
_ROUTERS = (".gate.weight", ".router.weight", ".router.bias")


@dataclass(frozen=True)
class ModelChunk:
    """The part of the model that one rank holds, and its mapping to Hugging Face's tensors.

    Attributes:
        model: Megatron's `GPTModel`, for this stage.
        family: what is particular to the model's family.
        twin: the equivalent Hugging Face model, with its parameters on the meta device.
        pieces: where each Hugging Face tensor lies in `model`. A tied head on its own stage has the embedding's name.
        shapes: the meta tensor of `twin` for each name in `pieces`.
        mirror: the embedding's name, if a later stage has a copy of it as that head or for MTP layers. The copy is
            neither saved nor counted in the gradient's norm.
        fusions: the recipe's keys for the fusions and overlaps that are on.
    """

    model: Any
    family: Family
    twin: Any
    pieces: dict[str, list[Piece]]
    shapes: dict[str, Tensor]
    mirror: str | None
    fusions: set[str]


def build(spec: ModelSpec, mesh: MegatronMesh, device: torch.device) -> ModelChunk:
    policy, adapters = spec.policy, spec.policy.parallelism.lora_cfg
    twin = with_mtp_layers(skeleton(spec.config, scalar_head=spec.scalar_head), spec.mtp_layers)
    bridge, family = _bridge(spec), _FAMILIES.get(spec.config.model_type, Family)(twin, policy.megatron_cfg)
    provider = _provider(bridge, family, spec, mesh, device)
    chosen = fusions.choose(provider, spec, mesh, device)
    provider.finalize()
    model = provider.provide(pre_process=mesh.stage == 0, post_process=mesh.last_stage)
    if spec.scalar_head and mesh.last_stage:
        model.output_layer = nn.Linear(provider.hidden_size, 1, bias=False, dtype=provider.params_dtype)
    for layer in model.decoder.layers:
        if family.has_post_norms:
            layers.add_post_norms(layer, provider)
        if policy.megatron_cfg.balancing_weight(spec.config) and layer.is_moe_layer:
            layers.add_balancing_loss(layer)
        if policy.router_replay.enabled:
            replay_routes(layer, layer.layer_number - 1, quirks.experts(spec.config), layers.CARRIER)
    if spec.mtp_layers:
        add_mtp_layers(model, family, spec.mtp_layers, mesh)
    model.to(device)
    if "gradient_accumulation_fusion" in chosen:
        fusions.fuse_gradient_accumulation(model)

    shapes = twin.state_dict(keep_vars=True)
    registry = MegatronMappingRegistry(*family.mappings(bridge._model_bridge.mapping_registry().mappings))
    pieces = find_pieces(model, registry, shapes, mesh)
    if _HEAD in pieces and shapes[_HEAD] is shapes.get(_EMBEDDING):
        pieces[_EMBEDDING] = pieces.pop(_HEAD)
    mirror = _EMBEDDING if mesh.stage and _EMBEDDING in pieces else None
    if mirror:
        pieces[mirror] = [replace(piece, counted=False) for piece in pieces[mirror]]
    if adapters.enabled and not spec.frozen:
        add_adapters(model, pieces, lora.targets(twin, adapters, policy.key("lora_cfg")), adapters, mesh)
        lora.add_adapters(twin, adapters)

    shapes = {name: tensor for name, tensor in files.stored_tensors(twin).items() if name in pieces}
    for name, tensor in shapes.items():
        frozen = spec.frozen or (policy.megatron_cfg.freeze_moe_router and name.endswith(_ROUTERS))
        tensor.requires_grad_(not frozen and (tensor.requires_grad or name == "score.weight"))
        for piece in pieces[name]:
            piece.parameter.requires_grad_(tensor.requires_grad).data.zero_()  # rows that pad the vocabulary stay so
    return ModelChunk(model, family, twin, pieces, shapes, mirror, chosen)


def _bridge(spec: ModelSpec) -> Any:
    config: Any = copy.deepcopy(spec.config)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]  # a reward model's files name another
    if "rope_type" in getattr(config, "rope_parameters", ()):  # RoPE is transformers', so the bridge needs no scaling
        config.rope_parameters = {"rope_type": "default", "rope_theta": config.rope_parameters["rope_theta"]}
    return AutoBridge.from_hf_config(config)


def _provider(bridge: Any, family: Family, spec: ModelSpec, mesh: MegatronMesh, device: torch.device) -> Any:
    """Configure the bridge's model provider for the recipe's layout, precision and recomputation."""
    cfg, dtype = spec.policy.megatron_cfg, compute_dtype(spec.policy.precision, device)
    provider = family.provider(bridge)
    te, tp = _uses_transformer_engine(spec, device, dtype), cfg.tensor_model_parallel_size
    if mesh.rank == 0 and not spec.frozen:
        logger.info("Megatron builds the model from %s layers", "Transformer Engine's" if te else "its local")
    settings: dict[str, Any] = {
        "_pg_collection": mesh.groups,
        "tensor_model_parallel_size": tp,
        "sequence_parallel": mesh.sequence_parallel,
        "context_parallel_size": cfg.context_parallel_size,
        "pipeline_model_parallel_size": mesh.stages,
        "expert_model_parallel_size": cfg.expert_model_parallel_size,
        "expert_tensor_parallel_size": 1,
        "vocab_size": provider.vocab_size + -provider.vocab_size % tp,
        "share_embeddings_and_output_weights": quirks.is_tied(spec.config) and not spec.scalar_head,
        "position_embedding_type": "none",
        **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype),
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
        "calculate_per_token_loss": True,  # so data-parallel gradients are summed, not averaged
        "attention_backend": AttnBackend.auto,  # unused, but all models of a process must agree on it
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "transformer_impl": "transformer_engine" if te else "local",
        "transformer_layer_spec": family.block_spec,
        "mtp_num_layers": None,  # `add_mtp_layers` takes its place
        # The first two are done in `fusions`, and the last by the head.
        **dict.fromkeys(("apply_rope_fusion", "gradient_accumulation_fusion", "cross_entropy_loss_fusion"), False),
        "moe_router_load_balancing_type": "none",  # `LoadBalancingLoss` takes its place
        "moe_aux_loss_coeff": 0.0,
        "moe_router_dtype": cfg.moe_router_dtype,
        "moe_router_bias_update_rate": cfg.moe_router_bias_update_rate or 0.0,
        "moe_token_dispatcher_type": "alltoall",  # `allgather` needs as many tokens on each rank as on the others
    }
    if mesh.pp:
        settings |= cfg.model_dump(include={"num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"})
    if cfg.activation_checkpointing and cfg.recompute_granularity == "full":
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    elif cfg.activation_checkpointing:
        settings |= {"recompute_granularity": "selective", "recompute_modules": cfg.recompute_modules or ["core_attn"]}
    if cfg.fp8_cfg.enabled:
        settings |= {"fp8": cfg.fp8_cfg.fp8, "fp8_recipe": cfg.fp8_cfg.fp8_recipe}
    for name, value in (settings | family.settings()).items():
        getattr(provider, name)  # raises if Megatron has dropped the setting
        setattr(provider, name, value)
    return provider


def _uses_transformer_engine(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> bool:
    cfg = spec.policy.megatron_cfg
    usable = HAVE_TE and device.type == "cuda"
    if cfg.fp8_cfg.enabled or cfg.transformer_impl == "transformer_engine":
        if not usable:
            key = "fp8_cfg.enabled=true" if cfg.fp8_cfg.enabled else "transformer_impl=transformer_engine"
            raise UserError(f"megatron_cfg.{key} needs Transformer Engine, which the workers lack; remove it")
        return True
    # Its float32 products are TF32, which would set the back ends 1e-3 apart.
    suits = usable and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)
    return suits and cfg.transformer_impl == "auto"
