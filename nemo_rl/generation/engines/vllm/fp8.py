"""vLLM's side of FP8 weights. Importing this module replaces its `fp8` config, and only a run in FP8 imports it."""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped as is_listed
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_supported

from nemo_rl.errors import UserError


@register_quantization_config("fp8")
class ListedFp8Config(Fp8Config):
    """Has only `fp8_layers` in FP8, which are the modules whose weights a refit quantises.

    Attention is never listed, so vLLM keeps the KV cache's scales at 1. With `Fp8Config` they are parameters, which a
    start from dummy weights would fill with noise that no refit replaces.
    """

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        own = super().from_config(config)
        own.fp8_layers = config["fp8_layers"]
        return own

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.fp8_layers = hf_to_vllm_mapper.apply_list(self.fp8_layers)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return None
        if is_listed(prefix, self.fp8_layers, self.packed_modules_mapping):
            return super().get_quant_method(layer, prefix)
        dense = isinstance(layer, LinearBase)
        return UnquantizedLinearMethod() if dense else UnquantizedFusedMoEMethod(layer.moe_config)


def check_gpu() -> None:
    """Refuse a GPU on which vLLM would take other kernels than the recipe asks for, or fail in them."""
    if not current_platform.has_device_capability(89):
        raise UserError(
            f"vllm_cfg.precision=fp8 needs a GPU that multiplies in FP8 (Ada, Hopper or later), and this one is "
            f"{current_platform.get_device_name()}; use bfloat16"
        )
    if envs.VLLM_USE_DEEP_GEMM and not is_deep_gemm_supported():
        raise UserError(
            "vllm_cfg.use_deep_gemm=true needs a Hopper or Blackwell GPU, and nvcc 12.9 or later under CUDA_HOME; "
            "set it to false"
        )
    if envs.VLLM_USE_DEEP_GEMM and not envs.VLLM_USE_DEEP_GEMM_E8M0 and current_platform.has_device_capability(100):
        raise UserError(
            "on Blackwell, DeepGEMM takes only scales that are powers of two; set vllm_cfg.pow2_weight_scaling_factors "
            "and pow2_activation_scaling_factors to true, or use_deep_gemm to false"
        )
