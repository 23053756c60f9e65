"""A refit must leave vLLM's and SGLang's model classes exactly as their own loaders would, for each family."""

import re
from contextlib import closing

import pytest

from nemo_rl.errors import UserError
from nemo_rl.models.quirks import VISION_FAMILIES
from tests import tiny_vision
from tests.families import models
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
