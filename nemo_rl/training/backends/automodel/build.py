"""Builds a rank's part of a model, in the same way on a CPU and on CUDA.

The model is created on the meta device, split into pipeline stages and sharded. Only then are its weights read.
"""

import logging
from collections import Counter
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from nemo_automodel.components.distributed.parallelizer import ModelParallelizer
from nemo_automodel.components.distributed.parallelizer_utils import configure_fsdp_unused_param_reduction
from nemo_automodel.components.distributed.pipelining.functional import generate_hf_model_fqn_per_model_part
from nemo_automodel.components.distributed.tp_replicas import (
    exclude_from_tp_replica_sync,
    mark_tp_replica_gradient_reduction,
)
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from nemo_rl import env_vars
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.models import files, lora, quirks, vision
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.hook import hook_recurrent_layers
from nemo_rl.models.loading import compute_dtype, decoder, decoder_layers, skeleton
from nemo_rl.parallel import experts
from nemo_rl.parallel.dtensor import fill
from nemo_rl.parallel.tensor import apply_tensor_parallel
from nemo_rl.training import fast_paths
from nemo_rl.training.backends.automodel import limits
from nemo_rl.training.backends.automodel.mesh import AutomodelMesh
from nemo_rl.training.backends.automodel.part import ModelPart
from nemo_rl.training.compiled.layers import hook_layer
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.initial import InitialWeights

logger = logging.getLogger(__name__)


def build(spec: ModelSpec, mesh: AutomodelMesh, device: torch.device) -> ModelPart:
    """Apply PP, TP, EP and FSDP2 to the model that `spec` describes, and load this rank's shards of its weights."""
    policy, cfg = spec.policy, spec.policy.dtensor_cfg
    dtype = compute_dtype(policy.precision, device)
    model = skeleton(spec.config, scalar_head=spec.scalar_head, attention=cfg.automodel_kwargs.attn_implementation)
    head_name = _name_of(model, model.score if spec.scalar_head else model.get_output_embeddings())
    head, embedding = model.get_submodule(head_name), model.get_input_embeddings()
    tied = (f"{_name_of(model, embedding)}.weight", f"{head_name}.weight") if head.weight is embedding.weight else None
    _choose_trainable(model, head, spec, dtype)
    storage = BaseStorage.of(policy, spec.config, dtype) if cfg.lora_cfg.enabled and not spec.frozen else None
    packed = storage.apply(model) if storage else {}

    layers = _keep_stage(model, head_name, mesh)
    hook_recurrent_layers(model)
    if mesh.tp and cfg.custom_parallel_plan:
        if cfg.sequence_parallel:
            logger.warning("custom_parallel_plan replaces the built-in plan, so sequence_parallel=true has no effect.")
        _apply_custom_plan(model, policy, mesh)
    elif mesh.tp:
        for module in apply_tensor_parallel(model, list(layers.values()), mesh.devices["tp"], mesh.sequence_parallel):
            mark_tp_replica_gradient_reduction(module, "sum")
    if quirks.takes_images(spec.config):
        _place_towers(model, mesh, cfg.activation_checkpointing)
    mirrored = tied is not None and (mesh.stages > 1 or not _retie(embedding, head, policy))
    if mirrored or not tied:  # or Automodel would tie them as the config says, whatever they are
        model.config.tie_word_embeddings = quirks.text_config(model.config).tie_word_embeddings = False
    for index, layer in layers.items():
        if policy.router_replay.enabled:
            experts.replay_routes(layer, index, quirks.experts(spec.config))
        if fast_paths.apply_on(device):
            hook_layer(layer)
        if cfg.activation_checkpointing:
            layer.forward = partial(_checkpointed, layer.forward)

    # Automodel leaves one worker unwrapped, and so in fp32 whatever the policy says.
    if mesh.devices.size() > 1 or cfg.cpu_offload or dtype != torch.float32:
        offload = CPUOffloadPolicy(pin_memory=device.type != "cpu") if cfg.cpu_offload else OffloadPolicy()
        gathered = None if dtype == torch.float32 else dtype  # or FSDP would widen a base that is stored in bf16
        precision = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
        _shard(
            model, mesh, precision, offload, leaves_frozen=bool(storage) and mesh.averaged == 1 and not cfg.cpu_offload
        )
    if mesh.averaged > 1 and not quirks.supports_packing(spec.config):
        # A short sample may leave weights unused, such as DeepSeek-V4's compressor, yet all ranks must reduce the same.
        configure_fsdp_unused_param_reduction(model)
    _materialise(model, torch.device("cpu") if cfg.cpu_offload else device, device)

    tensors = files.stored_tensors(model)
    shaped = {name: torch.empty(packed[name], device="meta") if name in packed else t for name, t in tensors.items()}
    for name, full in InitialWeights(spec).read(shaped):
        frozen = isinstance(tensor := tensors[name], nn.Parameter) and not tensor.requires_grad
        fill(tensor, storage.encode(full, tensor, device) if storage and frozen else full)
    return ModelPart(model, head if mesh.last_stage else None, tensors, tied if mirrored else None, packed)


def _name_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def _choose_trainable(model: Any, head: nn.Module, spec: ModelSpec, dtype: torch.dtype) -> None:
    fixed = [parameter for parameter in model.parameters() if not parameter.requires_grad]  # as in transformers
    model.requires_grad_(False)  # a tower that no input reaches stays frozen
    if spec.frozen:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)  # a frozen model needs no fp32 master weights
    elif spec.policy.dtensor_cfg.lora_cfg.enabled:
        lora.add_adapters(model, spec.policy.dtensor_cfg.lora_cfg)
        if spec.scalar_head:
            head.requires_grad_(True)
    else:
        for module in (decoder(model), head):
            module.requires_grad_(not spec.policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_language_model)
        for module in limits.trained_towers(model, spec.policy) if quirks.takes_images(spec.config) else ():
            module.requires_grad_(True)
        for parameter in fixed:
            parameter.requires_grad_(False)


def _place_towers(model: Any, mesh: AutomodelMesh, recompute: bool) -> None:
    """Keep the vision towers, unsplit by TP, on the first stage. Each rank encodes the images of its own tokens."""
    for name, tower in vision.towers(model).items():
        if mesh.stage > 0:
            setattr(model.model, name, None)
        for module in tower.modules():
            if mesh.sequence_parallel:
                mark_tp_replica_gradient_reduction(module, "sum")
            for layer in module if recompute and isinstance(module, nn.ModuleList) else ():
                layer.forward = partial(_checkpointed, layer.forward)


class _OtherStage(nn.Module):
    """A placeholder for a module of another pipeline stage, so that the model's own `forward` still runs."""

    def __init__(self, first: bool) -> None:
        super().__init__()
        self.first = first

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A model may scale its embeddings before the first layer, which the earlier stage has already done.
        return kwargs["attender"].received if self.first else hidden_states


def _keep_stage(model: Any, head_name: str, mesh: AutomodelMesh) -> dict[int, nn.Module]:
    """Drop the modules of the other pipeline stages, and return this stage's layers by their index."""
    body, layers = decoder(model), decoder_layers(model)
    if mesh.stages > 1:
        stages = generate_hf_model_fqn_per_model_part(mesh.stages, len(layers), fqn_prefix="")
        for name in ("norm", *(f"layers.{index}" for index in range(len(layers)))):
            if name not in stages[mesh.stage]:
                body.set_submodule(name, _OtherStage(first=name == "layers.0"))
        if mesh.stage > 0:
            body.embed_tokens = None
        if not mesh.last_stage:
            setattr(model, head_name, None)
    return {index: layer for index, layer in enumerate(layers) if not isinstance(layer, _OtherStage)}


def _apply_custom_plan(model: nn.Module, policy: PolicyConfig, mesh: AutomodelMesh) -> None:
    plan = limits.custom_plan(policy)
    parallelize_module(model, mesh.devices["tp"], plan, src_data_rank=None)
    # A q/k norm after a sharded projection sees only its rank's heads, which no style of torch's accounts for.
    for pattern, style in plan.items():
        if pattern.endswith(("q_proj", "k_proj")) and Shard(-1) in getattr(style, "output_layouts", ()):
            for module_name, module in model.named_modules():
                if fnmatchcase(module_name, f"{pattern.removesuffix('proj')}norm"):
                    mark_tp_replica_gradient_reduction(module, "sum")


def _retie(embedding: Any, head: Any, policy: PolicyConfig) -> bool:
    """Tie the head to the embedding again after TP has replaced both weights. Returns false if they cannot be tied."""
    placements = [getattr(module.weight, "placements", "not sharded") for module in (embedding, head)]
    if placements[0] == placements[1]:
        head.weight = embedding.weight
        return True
    problem = (
        f"{policy.key('custom_parallel_plan')}={policy.dtensor_cfg.custom_parallel_plan} unties the model's "
        f"embeddings: the input's are {placements[0]} and the output's {placements[1]}"
    )
    if not env_vars.skip_tied_weight_check():
        raise UserError(f"{problem}; shard both alike, or set NRL_SKIP_TIED_WEIGHT_CHECK=1 to train two copies")
    logger.warning("%s. Two copies are trained, and their whole gradients are summed at each step.", problem)
    return False


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


class _Parallelizer(ModelParallelizer):
    """Automodel's FSDP2 wrapping alone: its head-count check refuses fewer KV heads than ranks, which we handle."""

    def __init__(self, in_root: set[nn.Module], leaves_frozen: bool) -> None:
        super().__init__()
        self._in_root, self._leaves_frozen = in_root, leaves_frozen

    def _validate_tp_mesh(self, model: nn.Module, tp_mesh: object) -> None:
        pass

    def _apply_fsdp_sharding(self, module: Any, *args: Any, **kwargs: Any) -> None:
        """Leave a vision tower in the root's FSDP unit: ranks run it unequally often, so it can have no collective."""
        super()._apply_fsdp_sharding(decoder(module) if quirks.takes_images(module.config) else module, *args, **kwargs)

    def _fully_shard_module(self, module: nn.Module, **kwargs: Any) -> nn.Module:
        stays = isinstance(module, _OtherStage) or module in self._in_root
        if self._leaves_frozen:
            kwargs["ignored_params"] = {weight for weight in module.parameters() if not weight.requires_grad}
        return module if stays else super()._fully_shard_module(module, **kwargs)


def _shard(
    model: nn.Module, mesh: AutomodelMesh, precision: MixedPrecisionPolicy, offload: OffloadPolicy, leaves_frozen: bool
) -> None:
    """Apply EP and FSDP2. With `leaves_frozen`, frozen weights stay where they are, and FSDP makes no copy of them."""
    if mesh.experts is not None:
        from nemo_automodel.components.moe.parallelizer import ExpertParallel  # slow to import

        for module in experts.expert_modules(model):
            parallelize_module(module, mesh.experts["ep"], ExpertParallel())
            experts.dispatch_tokens(module, mesh.experts["ep"].get_group())
            exclude_from_tp_replica_sync(module)
            # FSDP needs an even division here, which an adapter's few rows may not allow.
            wide = {id(weight) for name, weight in module.named_parameters() if name.endswith("lora_A")}
            by_rows = {"mesh": mesh.experts["ep_shard"], "shard_placement_fn": partial(_expert_placement, wide)}
            fully_shard(module, mp_policy=precision, offload_policy=offload, **by_rows)
    offloaded = isinstance(offload, CPUOffloadPolicy)
    # A weight belongs to one FSDP unit, so layers that share some, as Zamba's do, stay in the root's.
    uses = Counter(weight for layer in decoder_layers(model) for weight in layer.parameters())
    sharing = {layer for layer in decoder_layers(model) if any(uses[weight] > 1 for weight in layer.parameters())}
    _Parallelizer(sharing, leaves_frozen)._apply(
        model,
        mesh.devices,
        mp_policy=precision,
        offload_policy=offload,
        tp_shard_plan={},
        enable_fsdp2_prefetch=mesh.stages == 1 and not sharing,
        # With nobody to share with, freeing a layer would only mean casting it again for each token decoded.
        reshard_after_forward=False if mesh.averaged == 1 and not offloaded else None,
    )


def _expert_placement(by_columns: set[int], weight: Tensor) -> Shard:
    return Shard(2 if id(weight) in by_columns else 1)


def _materialise(model: Any, storage: torch.device, device: torch.device) -> None:
    """Allocate the meta parameters on `storage`, keeping their identity, and move the buffers to `device`."""
    buffers = [(module, dict(module.named_buffers(recurse=False))) for module in model.modules()]
    swap = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=storage)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swap)
    for module, values in buffers:
        module._buffers.update({name: value.to(device) for name, value in values.items()})
