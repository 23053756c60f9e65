"""Tiny models in the form of their families' published files, which is the one that engines are written for."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_LINEAR = {"full_attention_interval": 2}
# Settings that published configs have and engines read, but that transformers' classes lack.
SETTINGS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"moe_layer_freq": 1},
    "deepseek_v3": _ROUTING,
    "deepseek_v32": _ROUTING,
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "glm4_moe": {"head_dim": 8},
    "glm4_moe_lite": _ROUTING | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _ROUTING,
    "lfm2": {"conv_dim": 32, "block_dim": 32, "block_ff_dim": 48},
    "minimax_m2": {"rotary_dim": 4, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_5": _LINEAR,
    "qwen3_5_moe": _LINEAR,
    "qwen3_5_moe_text": _LINEAR,
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR,
    "qwen3_vl_moe": {"norm_topk_prob": True},
}


def publish(family, folder):
    """Change what transformers has saved in `folder` where the family's published files differ from it."""
    config = json.loads(Path(folder, "config.json").read_text())
    config.get("text_config", config).update(SETTINGS.get(family, {}))
    tensors = {key: own.clone() for key, own in load_file(Path(folder, "model.safetensors")).items()}
    if family == "gemma3":
        config["vision_config"]["vision_use_head"] = False
        tower = {key: key.replace("vision_tower.", "vision_tower.vision_model.") for key in tensors}
        tensors = {tower[key]: own for key, own in tensors.items() if "vision_tower.head." not in key}
    if family == "qwen3_vl_moe":
        config["text_config"]["moe_intermediate_size"] //= 2  # in a square matrix, transformers sees no transposition
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = tensors[key].chunk(2, dim=1 if "gate_up" in key else 2)[0].mT.contiguous()
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
