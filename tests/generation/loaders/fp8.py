"""Tiny models that are wide enough for FP8's blocks, and their refit into one rank of vLLM's model."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from nemo_rl.cluster.placement import ResourcePool
from nemo_rl.generation import registry
from nemo_rl.generation.engines.vllm.plan import plan
from tests.families import models
from tests.generation.loaders import published

_SIZES = dict.fromkeys(("hidden_size", "out_hidden_size", "intermediate_size"), 512)
_SIZES |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256)
_SIZES |= {"moe_shared_expert_intermediate_size": 256, "q_lora_rank": 128, "qk_nope_head_dim": 124, "v_head_dim": 128}
_ROPES = dict.fromkeys(("Qwen2VLTextConfig", "Qwen2_5_VLTextConfig"), models._rope(32, 16, 16))


def save(family, folder):
    """Write a model whose weights bf16 holds exactly, and whose blocks differ in size, so that a wrong scale shows."""
    with (
        mock.patch.dict(models.SIZES, _SIZES),
        mock.patch.dict(models.ALWAYS, head_dim=128),
        mock.patch.dict(models.CHANGES, _ROPES),
        mock.patch.dict(published.SETTINGS, glm4_moe={"head_dim": 128}),
        mock.patch.object(models, "MOST_PARAMETERS", 30_000_000),
    ):
        models.save(family, folder, {"tie_word_embeddings": True} if family == "qwen2" else {})
        published.publish(family, folder)
    stored, draws = load_file(file := Path(folder, "model.safetensors")), torch.Generator().manual_seed(0)
    for key, own in stored.items():
        if own.ndim > 1 and own.shape[-1] % 128 == own.shape[-2] % 128 == 0:
            sizes = 2.0 ** torch.randint(-2, 3, own[..., ::128, ::128].shape, generator=draws)
            own = own * sizes.repeat_interleave(128, -1).repeat_interleave(128, -2)
        stored[key] = own.bfloat16().to(own.dtype)
    save_file(stored, file, {"format": "pt"})


def differences(loaders, folder, **vllm_cfg):
    """Plan an engine of any size, and run one worker of it."""

    def one_worker(setting):
        return replace(plan(replace(setting, pool=ResourcePool(1, 4))), size=1)

    with mock.patch.dict(registry.HOSTED, vllm=one_worker), mock.patch.object(loaders, "models", "vllm_fp8.Models"):
        return loaders.differences(str(folder), precision="fp8", **vllm_cfg)
