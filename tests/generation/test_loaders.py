"""A refit must leave vLLM's and SGLang's model classes exactly as their own loaders would, for each family."""

import re
from contextlib import closing

import pytest

from nemo_rl.errors import UserError
from nemo_rl.generation.engines.vllm import fp8_plan
from nemo_rl.models.quirks import VISION_FAMILIES
from tests import tiny_vision
from tests.families import models
from tests.generation.loaders import fp8
from tests.generation.loaders.comparison import NOT_SERVED
from tests.generation.loaders.published import publish
from tests.generation.loaders.sweep import Loaders

pytestmark = pytest.mark.engines

IN_CI = ("deepseek_v3", "qwen3_5", "qwen3_vl_moe")
# These must be compared. Any other family may be skipped, if the engine cannot load its tiny model without a GPU.
REQUIRED = {*IN_CI, "gemma3", "gemma3_text", "llama", "mistral", "mixtral", "phi", "qwen2", "qwen3", "qwen3_moe"}
REQUIRED |= {"glm4_moe", "gpt2", "gpt_oss", "qwen2_5_vl", "qwen3_5_moe", "qwen3_vl"}
# Tensors that the engine builds and never reads, in whole or in part: norms, and k and v in layers with shared KV.
UNUSED = {("sglang", "falcon_h1"): r"\.[qk]_norm\."}
UNUSED |= {("sglang", family): r"layers\.[23]\.self_attn\.qkv_proj" for family in ("gemma4", "gemma4_unified")}
FAMILIES = [
    pytest.param(family, marks=[] if family in IN_CI else pytest.mark.nightly)
    for family in sorted({*models.CAUSAL, *VISION_FAMILIES})
]


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def loaders(request):
    with closing(Loaders(request.param)) as loaders:
        yield loaders


@pytest.mark.parametrize("family", FAMILIES)
def test_a_refit_gives_every_tensor_that_loading_the_files_gives(loaders, tmp_path, family):
    skip = pytest.fail if family in REQUIRED else pytest.skip
    try:
        tiny_vision.save(tmp_path, family) if family == "gemma4" else models.save(family, tmp_path, {})
    except Exception as error:
        skip(f"no tiny model can be built: {error}")
    publish(family, tmp_path)
    try:
        with_other_weights, with_the_same = loaders.differences(str(tmp_path))
    except UserError as error:
        if NOT_SERVED in str(error) or "Traceback" not in str(error):  # the latter is a refusal of ours
            skip(str(error).strip().splitlines()[-1][:200])
        raise
    assert with_other_weights
    assert [name for name in with_the_same if not re.search(UNUSED.get((loaders.backend, family), "^$"), name)] == []


_KEPT = {"num_first_layers_in_bf16": 1, "quantization_ignored_layer_kws": ["k_proj"]}
# A family, keys of `vllm_cfg`, and how many of vLLM's matrices are then in FP8, if that is worked out.
FP8_IN_CI = [
    # Its head is tied, and it has fewer KV heads than ranks. The cache's scales are among the other tensors.
    ("qwen2", {"tensor_parallel_size": 4, "pow2_weight_scaling_factors": True, "kv_cache_dtype": "fp8"}, 8),
    ("deepseek_v3", {"tensor_parallel_size": 2}, 10),
]
FP8_NIGHTLY = [
    ("llama", _KEPT, 3),
    ("qwen3_moe", {"tensor_parallel_size": 4}, 8),  # a rank has half a block of each expert
    ("qwen3_moe", {"tensor_parallel_size": 2, "expert_parallel_size": 2}, 8),
    ("qwen3_moe", {"num_last_layers_in_bf16": 1, "quantization_ignored_layer_kws": ["self_attn"]}, 2),
    ("qwen3_vl_moe", {"tensor_parallel_size": 2}, 8),  # its experts are stacked and transposed
    *((family, {}, None) for family in fp8_plan.FAMILIES.split()),
]


@pytest.mark.parametrize("loaders", ["vllm"], indirect=True)
@pytest.mark.parametrize(
    ("family", "cfg", "count"), [*FP8_IN_CI, *(pytest.param(*case, marks=pytest.mark.nightly) for case in FP8_NIGHTLY)]
)
def test_fp8_weights_come_back_through_vllms_dequantisation(loaders, tmp_path, family, cfg, count):
    fp8.save(family, tmp_path)
    (first, _, _), (worst, relative, others) = fp8.differences(loaders, tmp_path, **cfg)
    assert min(first.values()) > 7  # 1.5 times the weights is 8 times the bound away
    assert len(worst) == count if count else len(worst) >= 4
    assert max(worst.values()) <= 1
    # Between 2**n and 2**(n + 1), values are 2**(n - 3) apart. So the relative error's root mean square is 2.7%.
    assert all(0.025 < error < 0.028 for error in relative.values()), relative
    assert others == []
    print(f"{len(worst)} matrices, at worst {max(worst.values()):.3f} of the bound and {max(relative.values()):.4f}")
