"""Rewrites the settings that NeMo-RL's recipes express differently from the schema."""

import copy
from typing import Any

from nemo_rl.config.files import merge
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.tree import lookup

# Master weights and optimizer state are always fp32, which is at least as exact as any of these asks for.
_ADAM_HINTS = ("master_weights", "master_weight_dtype", "store_param_remainders", "exp_avg_dtype", "exp_avg_sq_dtype")
_GYM_SERVERS = {"resources_servers", "responses_api_agents", "responses_api_models"}
# Our names for the forms that vLLM's tool parsers read.
_TOOL_PARSERS = {name: name for name in ("hermes", "qwen3_coder", "gemma4")}
_TOOL_PARSERS |= {
    "qwen3_xml": "qwen3_coder",
    "llama3_json": "llama3",
    "openai": "gpt_oss",
    "glm45": "glm",
    "glm47": "glm",
}
_THINK_PARSERS = ("deepseek_r1", "qwen3", "nano_v3", "nemotron_v3", "glm45")


def translate(tree: dict[str, Any], hints: list[str]) -> dict[str, Any]:
    """Return a copy of `tree` in the schema's terms, and add the keys that this leaves out to `hints`."""
    tree = copy.deepcopy(tree)
    for model in ("policy", "value"):
        _fused_adam(lookup(tree, f"{model}.optimizer"), f"{model}.optimizer", hints)
    _async_rl(tree, hints)
    _leave_one_out(tree, hints)
    _chat_server(tree.get("policy"), hints)
    _nemo_gym(lookup(tree, "env.nemo_gym"))
    if not tree.get("on_policy_distillation") or lookup(tree, "on_policy_distillation.enabled") is False:
        tree.pop("on_policy_distillation", None)  # any command may inherit it, with any keys
    _own_tokenizers(tree)
    _consolidated(tree)
    return tree


def _own_tokenizers(tree: dict[str, Any]) -> None:
    """An eval recipe's `tokenizer.name: ${generation.model_name}` gives each of several models its own tokenizer."""
    if isinstance(names := lookup(tree, "tokenizer.name"), list) and names == lookup(tree, "generation.model_name"):
        del tree["tokenizer"]["name"]


def _consolidated(tree: dict[str, Any]) -> None:
    """Turn Automodel's `checkpoint.save_consolidated: every` into `checkpointing.save_consolidated`."""
    own, name = lookup(tree, "policy.dtensor_cfg.checkpoint"), "save_consolidated"
    if lookup(own, name) == "every" and lookup(tree, f"checkpointing.{name}", True):
        del own[name]
        tree["checkpointing"] = merge({name: True}, tree.get("checkpointing") or {})


def _fused_adam(optimizer: Any, key: str, hints: list[str]) -> None:
    """Replace Transformer Engine's `FusedAdam` by torch's fused AdamW or Adam."""
    name, kwargs = str(lookup(optimizer, "name")), lookup(optimizer, "kwargs") or {}
    if name.startswith("transformer_engine.") and name.endswith(".FusedAdam") and isinstance(kwargs, dict):
        hints += [f"{key}.kwargs.{hint}" for hint in _ADAM_HINTS if hint in kwargs]
        dropped = (*_ADAM_HINTS, "foreach", "fused")  # torch's own two are inherited from a base, as null or false
        kwargs = {name: value for name, value in kwargs.items() if name not in dropped}
        optimizer["name"] = "torch.optim.AdamW" if kwargs.pop("adam_w_mode", True) else "torch.optim.Adam"
        optimizer["kwargs"] = {"weight_decay": 0.0, **kwargs, "fused": True}  # AdamW's own default would decay


def _nemo_gym(section: Any) -> None:
    """Move NeMo Gym's own keys, which NeMo-RL keeps in `env.nemo_gym` itself, down to `env.nemo_gym.nemo_gym`."""
    if isinstance(section, dict):
        servers = [name for name, value in section.items() if isinstance(value, dict) and value.keys() & _GYM_SERVERS]
        if names := [name for name in section if name in servers or name not in EnvConfig.model_fields]:
            section["nemo_gym"] = merge(section.get("nemo_gym"), {name: section.pop(name) for name in names})


def _chat_server(policy: Any, hints: list[str]) -> None:
    """Move the settings of vLLM's chat server to `policy.tokenizer`, from which the endpoint takes them."""
    server = lookup(policy, "generation.vllm_cfg.http_server_serving_chat_kwargs")
    if not isinstance(server, dict) or not isinstance(tokenizer := policy.get("tokenizer") or {}, dict):
        return
    if lookup(policy, "generation.vllm_cfg.expose_http_server") is False:
        return server.clear()
    own = {}
    if str(server.get("tool_parser")) in _TOOL_PARSERS:
        own["response_template"] = _TOOL_PARSERS[server.pop("tool_parser")]
    if server.get("reasoning_parser") in _THINK_PARSERS:
        own["think_tags"] = bool(server.pop("reasoning_parser"))
    if template := server.pop("chat_template", None):
        own["chat_template"] = template
    hints += [f"policy.tokenizer.{name}" for name, value in own.items() if tokenizer.get(name) not in (None, value)]
    if kwargs := server.pop("default_chat_template_kwargs", None):
        own["chat_template_kwargs"] = merge(tokenizer.get("chat_template_kwargs"), kwargs)
    policy["tokenizer"] = tokenizer | own


def _leave_one_out(tree: dict[str, Any], hints: list[str]) -> None:
    """Move the estimator's `use_leave_one_out_baseline` to `grpo`. Some NeMo-RL recipes set only the former."""
    name, estimator = "use_leave_one_out_baseline", lookup(tree, "grpo.adv_estimator")
    if isinstance(estimator, dict) and (own := estimator.pop(name, None)) is not None:
        hints += [f"grpo.{name}"] * (tree["grpo"].get(name, own) != own)
        tree["grpo"][name] = own


def _async_rl(tree: dict[str, Any], hints: list[str]) -> None:
    """Turn `async_rl`, the section of NeMo-RL's single controller, into `async_grpo` or `async_ppo` if that is null."""
    algorithm = "ppo" if tree.get("ppo") else "grpo"
    section, loop, key = tree.get("async_rl"), tree.get(algorithm), f"async_{algorithm}"
    if isinstance(section, dict) and isinstance(loop, dict) and loop.get(key) is None:
        in_order = lookup(section, "sampler.name", "in_order") == "in_order"
        age = lookup(section, f"sampler.max_{'lookahead' if in_order else 'staleness'}_versions", 1)
        recompute = "recompute_kv_cache_after_weight_updates"
        loop[key] = {"enabled": True, "max_trajectory_age_steps": age, "in_flight_weight_updates": True}
        loop[key][recompute] = section.pop(recompute, False)
        if algorithm == "ppo":
            loop[key]["warmup_generation_lead_steps"] = lookup(section, "sampler.warmup_lookahead_versions")
        hints += [f"async_rl.{name}" for name in tree.pop("async_rl") if name != "sampler"]
