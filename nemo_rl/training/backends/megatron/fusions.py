# pyright: reportMissingImports=false
"""Decides which of the recipe's fusions and overlaps the workers can run, and turns the fusions on."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.activations import fast_gelu, squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl.kernels.compiling import of_any_length, run_compiled
from nemo_rl.kernels.proof import TOLERANCE, proves_itself
from nemo_rl.training import fast_paths
from nemo_rl.training.backends.megatron.limits import optimizer_of
from nemo_rl.training.backends.megatron.mesh import MegatronMesh
from nemo_rl.training.compiled.trial import AttentionTrial, against_flex, run_trial
from nemo_rl.training.forward import Forward
from nemo_rl.training.spec import ModelSpec

logger = logging.getLogger(__name__)

type Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# These are on unless the recipe switches them off, and the others are off unless it asks for them.
_BY_DEFAULT = {
    "apply_rope_fusion",
    "bias_activation_fusion",
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "use_fused_weighted_squared_relu",
}
# These are settings of Megatron's layers.
_OF_LAYERS = _BY_DEFAULT - {"apply_rope_fusion"} | {"moe_shared_expert_overlap"}


def choose(provider: Any, spec: ModelSpec, mesh: MegatronMesh, device: torch.device) -> set[str]:
    """Return the keys that are on, and set the layers' own in `provider`. What is asked for in vain is announced."""
    cfg, chosen = spec.policy.megatron_cfg, set()
    asked = dict(cfg) | dict(cfg.distributed_data_parallel_config)
    unmet: dict[str, list[str]] = {}
    for key, obstacle in _obstacles(provider, spec, mesh, device).items():
        if obstacle and asked[key]:
            unmet.setdefault(obstacle, []).append(key)
        elif not obstacle and (key in _BY_DEFAULT if asked[key] is None else asked[key]):
            chosen.add(key)
    for obstacle, keys in unmet.items() if mesh.rank == 0 and not spec.frozen else ():
        logger.info("%s runs without %s: %s.", spec.policy.key("megatron_cfg"), ", ".join(keys), obstacle)
    for key in _OF_LAYERS:
        getattr(provider, key)  # raises if Megatron has dropped the setting
        setattr(provider, key, key in chosen)
    if "bias_activation_fusion" in chosen and provider.activation_func is fast_gelu:
        provider.activation_func = nn.functional.gelu  # which selects the fused kernel, and that has the tanh form
    return chosen


def _obstacles(provider: Any, spec: ModelSpec, mesh: MegatronMesh, device: torch.device) -> dict[str, str | None]:
    """Map each key that concerns this model to the reason why it cannot be on, or to None."""

    def unless(condition: object, reason: str) -> str | None:
        return None if condition else reason

    groups, experts = mesh.groups, provider.num_moe_experts
    cuda = unless(fast_paths.apply_on(device), "the workers have no CUDA device")
    te = cuda or unless(provider.transformer_impl != "local", "the layers are not Transformer Engine's")
    gated = provider.gated_linear_unit and provider.activation_func in (nn.functional.silu, fast_gelu)
    replicas = max(groups.dp_cp.size(), groups.expt_dp.size() if experts else 1)
    replicated = unless(replicas > 1, "no two workers hold the same weights")
    sharded = unless(optimizer_of(spec.policy).use_distributed_optimizer, "the optimizer is not distributed")
    obstacles = {
        "apply_rope_fusion": cuda,
        "bias_activation_fusion": cuda or unless(gated, "Megatron does not fuse the model's activation"),
        "gradient_accumulation_fusion": te,
        "overlap_grad_reduce": replicated,
        "overlap_param_gather": replicated or sharded,
    }
    if experts:
        obstacles |= {"moe_grouped_gemm": te, "moe_permute_fusion": te}
    grouped = te or unless(spec.policy.megatron_cfg.moe_grouped_gemm is not False, "moe_grouped_gemm is off")
    if experts and provider.activation_func is squared_relu:
        obstacles["use_fused_weighted_squared_relu"] = grouped
    if provider.activation_func is quick_gelu:  # gpt-oss's. Other experts would be clamped before their bias is added.
        obstacles["bias_activation_fusion"] = grouped
    if experts and provider.moe_shared_expert_intermediate_size:
        obstacles["moe_shared_expert_overlap"] = (
            cuda
            or unless(groups.ep.size() > 1, "no tokens are sent to other workers' experts")
            or unless(not provider.moe_latent_size, "Megatron cannot do that for experts with a latent size")
            or unless(not spec.policy.megatron_cfg.peft.enabled, "the adapters need their layers' own collectives")
        )
    return obstacles


def fuse_gradient_accumulation(model: nn.Module) -> None:
    """Have Transformer Engine's layers add their weights' gradients to the fp32 buffers as they compute them.

    Megatron's own setting would also reach its local head, which then refuses to be built without Apex.
    """
    for layer in model.modules():
        if hasattr(layer, "fuse_wgrad_accumulation"):
            # A first micro-batch would overwrite what earlier passes of the step have accumulated.
            vars(layer).update(fuse_wgrad_accumulation=True, is_first_microbatch=False)


def takes_flex_attention(forward: Forward, spec: ModelSpec) -> bool:
    """Whether the recipe and the device allow flex attention, and it passes its trial. It is a collective."""
    if not fast_paths.apply_on(forward.device) or spec.policy.megatron_cfg.attention_backend in ("unfused", "local"):
        return False
    if reason := against_flex(spec):
        logger.info("%s runs without flex attention: %s.", spec.policy.model_name, reason)
        return False
    return run_trial(AttentionTrial, forward, spec) is not None


def fused_rotation(rotate: Rotate, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Run a model's own rotary function as compiled code. Megatron's fused one takes positions from offsets."""
    by_token = (of_any_length(x, 1) for x in (query.transpose(1, 2), key.transpose(1, 2), cos, sin))
    query, key = run_compiled(_rotate_by_token, rotate, *by_token)
    return query.transpose(1, 2), key.transpose(1, 2)


def _rotate_by_token(rotate: Rotate, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in rotate(query.transpose(1, 2), key.transpose(1, 2), cos, sin)]


def rotation_passes_trial(forward: Forward, spec: ModelSpec) -> bool:
    """Compare the fused rotation and its gradients with the plain ones, on random values."""

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        draw, both = torch.Generator().manual_seed(0), []
        shapes = [(1, 4, 99, 64), (1, 2, 99, 64)] * 2 + [(1, 99, 64)] * 2
        *tensors, cos, sin = (torch.randn(own, generator=draw).to(forward.device, forward.dtype) for own in shapes)
        inputs, slopes = [x.requires_grad_() for x in tensors[:2]], tensors[2:]
        for fused in (True, False):
            with torch.enable_grad():
                arguments = inputs[0], inputs[1], cos, sin
                outputs = (
                    fused_rotation(apply_rotary_pos_emb, *arguments) if fused else apply_rotary_pos_emb(*arguments)
                )
            both.append([*outputs, *torch.autograd.grad(outputs, inputs, slopes)])
        return zip(*both, strict=True)

    off = f"{spec.policy.key('megatron_cfg')}.apply_rope_fusion=false"
    passed = proves_itself("the trainer's fused rotation", off, results, TOLERANCE[forward.dtype])
    return fast_paths.all_agree(passed, forward.device)
