"""vLLM's model in FP8 under our refit, against the same rank's shard of its model in bf16."""

import copy
from unittest import mock

import torch
from vllm import distributed
from vllm.config import ParallelConfig
from vllm.model_executor.layers.fused_moe import config as experts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.utils import replace_parameter

from nemo_rl.generation.engines.vllm import cpu
from tests.generation.loaders import vllm_models
from tests.generation.loaders.comparison import survivable, tensors


class Repacking(cpu.BlockFp8Kernel):
    """Like a GPU's kernels, it keeps weights and scales in another form than they are loaded in: transposed."""

    def process_weights_after_loading(self, layer):
        for name in ("weight", "weight_scale_inv"):
            replace_parameter(layer, name, getattr(layer, name).mT.contiguous())

    @staticmethod
    def prepare_fp8_weights(layer, *experts):
        return [own.mT.contiguous() for own in experts[:4]]


cpu.linear._POSSIBLE_FP8_BLOCK_KERNELS[cpu.CpuPlatform._enum] = [Repacking]
fp8.select_fp8_moe_backend = lambda **_: (None, Repacking)
fp8.Fp8MoEMethod._init_moe_kernel = lambda *_: None
# Only on a GPU does it build experts that have no gate, as Nemotron-H's.
experts.current_platform = mock.Mock(wraps=experts.current_platform, is_cuda_alike=lambda: True)


def dequantized(layer):
    """An FP8 layer's matrices by name, as vLLM's own functions dequantise them."""
    unpacked = copy.copy(layer)
    unpacked._parameters = {name: own.mT if "weight" in name else own for name, own in layer.named_parameters()}
    if isinstance(layer.quant_method, fp8.Fp8LinearMethod):
        return {"weight": get_and_maybe_dequant_weights(unpacked)}
    unpacked.orig_dtype = torch.float32
    ((_, w13, w2),) = layer.quant_method.dequantize_weight(unpacked)
    return {"w13_weight": w13, "w2_weight": w2}


class Models(vllm_models.Models):
    """It is the last of the tensor-parallel ranks. Loading needs no collective, so the others do not exist."""

    def start_groups(self, config):
        alone = copy.copy(config)
        alone.parallel_config = ParallelConfig()
        super().start_groups(alone)
        size, is_moe = config.parallel_config.tensor_parallel_size, config.model_config.is_moe
        for group in [distributed.get_tp_group(), *([distributed.get_ep_group()] if is_moe else [])]:
            group.world_size, group.rank_in_group = size, size - 1

    def build(self, load_format):
        model = super().build(load_format, **({"hf_overrides": {}} if load_format == "auto" else {}))
        self.addresses = {name: own.data_ptr() for name, own in model.named_parameters()}
        return model

    @survivable
    def differences(self):
        """Each FP8 matrix's worst error over the format's bound, its relative error, and what else differs or moved."""
        found, worst, relative = tensors(self.model), {}, {}
        for prefix, layer in self.model.named_modules():
            if isinstance(getattr(layer, "quant_method", None), fp8.Fp8LinearMethod | fp8.Fp8MoEMethod):
                for name, ours in dequantized(layer).items():
                    exact = self.expected[name := f"{prefix}.{name}"].float()
                    # With 3 bits of mantissa, rounding moves a value by at most 2**-4 of itself. Subnormals are 2**-9
                    # of the scale apart, and a scale is at most twice the largest weight over 448.
                    bound = torch.maximum(exact.abs() / 16, exact.abs().max() * 2 / 448 * 2**-10)
                    worst[name] = float(((ours - exact).abs() / bound).max())
                    relative[name] = float((ours - exact).norm() / exact.norm())
                    del found[f"{name}_scale_inv"]
        rest = (found.keys() | self.expected.keys()) - worst.keys()
        same = {name for name in rest & found.keys() & self.expected.keys() if found[name].equal(self.expected[name])}
        moved = {name for name, own in self.model.named_parameters() if own.data_ptr() != self.addresses.get(name)}
        return worst, relative, sorted(rest - same | moved)
