"""Tiny models with the features of gpt-oss and of Nemotron-H."""

import copy

import torch

from tests import tiny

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
    "super": MAMBA | EXPERTS | dict(hybrid_override_pattern="MM*E", moe_latent_size=12, n_groups=2, conv_kernel=3),
    "one group": MAMBA | dict(hybrid_override_pattern="M-M-", n_groups=1),
    "one KV head": dict(model_type="gpt_oss", num_local_experts=4, num_key_value_heads=1)
    | dict(rope_parameters=YARN, num_experts_per_tok=3),
}


@torch.no_grad()
def save(folder, name):
    """Write a model in which every bias counts, the sinks take a good share, and many of the gates are clamped."""
    model, draw = tiny.plain(tiny.save(folder, name, **copy.deepcopy(MODELS[name]))), torch.Generator().manual_seed(1)
    spreads = {"proj_bias": 0.1, "correction_bias": 0.1, "sinks": 1.0, "gate_up_proj": 0.8}
    for key, tensor in model.state_dict().items():
        for suffix in filter(key.endswith, spreads):
            tensor.normal_(0, spreads[suffix], generator=draw)
        if key.endswith("mlp.experts.down_proj"):
            tensor.mul_(0.1)
    model.save_pretrained(folder)
    return str(folder)
