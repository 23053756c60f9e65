"""Tiny models with the features of gpt-oss and of Nemotron-H."""

import copy
import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from tests import tiny
from tests.training import deepseek

YARN = {"rope_type": "yarn", "factor": 4.0, "truncate": False, "original_max_position_embeddings": 128}
MAMBA = dict(model_type="nemotron_h", mamba_num_heads=8, mamba_head_dim=6, n_groups=2, ssm_state_size=4, chunk_size=8)
# transformers also clamps each token's time step at the least.
MAMBA |= dict(time_step_min=0.1, time_step_max=0.5, layer_norm_epsilon=1e-3, num_hidden_layers=4)
EXPERTS = dict(n_routed_experts=4, moe_intermediate_size=16, moe_shared_expert_intermediate_size=24)
EXPERTS |= dict(routed_scaling_factor=2.5)
MODELS = {
    # Its experts are square, as the published ones are, so that no shape shows a transposition.
    "gpt-oss": dict(model_type="gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=32)
    | dict(rope_parameters=YARN, **tiny.WINDOWED),
    "nemotron-h": MAMBA | dict(hybrid_override_pattern="M-*M", n_groups=4),
    "nano": MAMBA | EXPERTS | dict(hybrid_override_pattern="ME*-ME", num_hidden_layers=6),
    # Nemotron 3 Super's experts work on a latent state. The first of two stages has neither experts nor attention.
    "super": MAMBA
    | EXPERTS
    | dict(hybrid_override_pattern="MM*E", moe_latent_size=12, n_groups=2, conv_kernel=3)
    | dict(num_nextn_predict_layers=1),
    "one group": MAMBA | dict(hybrid_override_pattern="M-M-", n_groups=1),
    "one KV head": dict(model_type="gpt_oss", num_local_experts=4, num_key_value_heads=1)
    | dict(rope_parameters=YARN, num_experts_per_tok=3),
}


@torch.no_grad()
def save(folder, name, **changes):
    """Write a model in which every bias counts, the sinks take a good share, and many of the gates are clamped."""
    model = tiny.plain(tiny.save(folder, name, **copy.deepcopy(MODELS[name] | changes)))
    draw = torch.Generator().manual_seed(1)
    spreads = {"proj_bias": 0.1, "correction_bias": 0.1, "sinks": 1.0, "gate_up_proj": 0.8}
    for key, tensor in model.state_dict().items():
        for suffix in filter(key.endswith, spreads):
            tensor.normal_(0, spreads[suffix], generator=draw)
        if key.endswith("mlp.experts.down_proj"):
            tensor.mul_(0.1)
    model.save_pretrained(folder)
    return str(folder)


def save_with_mtp(folder, name, count):
    """Write a Nemotron-H with MTP layers as Nemotron 3 Super stores them, and in `deeper` as further decoder layers."""
    pattern = MODELS[name]["hybrid_override_pattern"]
    save(folder, name, num_nextn_predict_layers=count)
    save(f"{folder}/deeper", name, hybrid_override_pattern=pattern + "*E" * count)
    tensors, draw = load_file(file := f"{folder}/model.safetensors"), torch.Generator().manual_seed(2)
    for key, tensor in load_file(f"{folder}/deeper/model.safetensors").items():
        if (found := re.fullmatch(r"backbone\.layers\.(\d+)(.*)", key)) and int(found[1]) >= len(pattern):
            tensors[f"mtp.layers.{int(found[1]) - len(pattern)}{found[2]}"] = tensor
    size = tiny.COMMON["hidden_size"]
    for enorm, hnorm, projection, final in map(_mtp_names, range(count)):
        tensors |= {key: 1 + 0.1 * torch.randn(size, generator=draw) for key in (enorm, hnorm, final)}
        tensors[projection] = 0.1 * torch.randn(size, 2 * size, generator=draw)
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def _mtp_names(at):
    parts = (f"{2 * at}.enorm", f"{2 * at}.hnorm", f"{2 * at}.eh_proj", f"{2 * at + 1}.final_layernorm")
    return [f"mtp.layers.{part}.weight" for part in parts]


class Predictor(deepseek.Predictor):
    """A model from `save_with_mtp`, in plain transformers."""

    def __init__(self, folder, layers):
        self.model, self.count, stored = tiny.plain(folder), layers, load_file(f"{folder}/model.safetensors")
        self.layers = tiny.plain(f"{folder}/deeper").model.layers[len(self.model.model.layers) :][: 2 * layers]
        self.parameters = dict(self.model.named_parameters()) | dict(self.layers.named_parameters("mtp.layers"))
        self.parameters |= {key: stored[key].clone().requires_grad_() for at in range(layers) for key in _mtp_names(at)}

    def parts(self, at):
        return [self.parameters[key] for key in _mtp_names(at)], self.layers[2 * at : 2 * at + 2]

    def norm(self, hidden, weight):
        return rms_norm(hidden, weight.shape, weight, self.model.config.layer_norm_epsilon)

    def positions(self, hidden):
        return {}
