"""What the Megatron back end refuses, and how a recipe chooses a back end. Megatron is not imported."""

import sys

import pytest
import torch
from transformers import AutoConfig

from nemo_rl.cluster.actors import serialization
from nemo_rl.config.schema.recipe import PPORecipe
from nemo_rl.errors import UserError
from nemo_rl.models.loading import load_config
from nemo_rl.training import layout, memory_estimate
from nemo_rl.training.spec import ModelSpec
from nemo_rl.training.state.initial import check_weights
from nemo_rl.training.trainer import training_extra
from tests.training import deepseek, hybrid, oracle
from tests.training.megatron import PP, SP, TP

KEY = "policy.megatron_cfg"
OFFLOAD = {"optimizer_cpu_offload": True}


def policy_of(folder, cfg, **changes):
    return oracle.policy_config(folder, megatron_cfg={"enabled": True} | cfg, **changes)


@pytest.mark.parametrize(
    ("family", "workers", "cfg", "changes", "message"),
    [
        ("llama", 1, {"fp8_cfg": {"enabled": True}}, {}, f"{KEY}.fp8_cfg.enabled=true needs CUDA"),
        ("llama", 1, {"transformer_impl": "transformer_engine"}, {}, "transformer_impl=transformer_engine needs CUDA"),
        ("gemma2", 1, {}, {}, "the model is a `gemma2`; train it on Automodel"),
        ("llama", 1, {}, {"hf_config_overrides": {"attention_bias": True}}, "with attention_bias=True"),
        ("qwen3_moe", 1, {}, {"hf_config_overrides": {"mlp_only_layers": [0]}}, "with mlp_only_layers=[0]"),
        ("llama", 3, TP, {}, f"{KEY}: tensor_model_parallel_size=2 × context_parallel_size=1 × pipeline_model_"),
        ("llama", 2, TP, {"hf_config_overrides": {"intermediate_size": 49}}, "the model's 49 MLP columns"),
        ("llama", 2, {"expert_model_parallel_size": 2}, {}, f"{KEY}.expert_model_parallel_size=2 does not divide"),
        ("llama", 2, PP, {"hf_config_overrides": {"num_hidden_layers": 3}}, "leaves 3 of the model's 3 layers for 2"),
        ("llama", 2, PP | {"num_layers_in_first_pipeline_stage": 2}, {}, "leaves 0 of the model's 2 layers for 1"),
        ("qwen3", 1, {"mtp_num_layers": 1}, {}, "and the model is a `qwen3`; set it to 0"),
        ("qwen3_moe", 2, TP, {}, f"needs {KEY}.sequence_parallel=true"),
        ("llama", 2, {}, {"dtensor_cfg": {"tensor_parallel_size": 2}}, f"set {KEY}.tensor_model_parallel_size instead"),
        ("llama", 1, {}, {"dtensor_cfg": {"lora_cfg": {"enabled": True}}}, f"set {KEY}.peft instead"),
        ("llama", 1, {}, {"optimizer": {"name": "torch.optim.Adafactor"}}, "is not one of Megatron's"),
        ("llama", 1, {"optimizer": OFFLOAD | {"optimizer_offload_fraction": 50}}, {}, "set it between 0 and 1"),
        ("llama", 1, {}, {"optimizer": {"kwargs": {"amsgrad": True}}}, "kwargs.amsgrad cannot be passed"),
        ("llama", 1, {"optimizer": {"optimizer": "sgd"}}, {}, "use_distributed_optimizer=false"),
        ("llama", 1, {"scheduler": {"lr_decay_style": "cosine"}}, {}, "needs lr_decay_iters"),
        ("llama", 1, {"scheduler": {"lr_warmup_iters": 2, "lr_warmup_init": 1}}, {}, "is above the learning rate"),
    ],
)
def test_what_megatron_cannot_do_is_refused_by_name(tiny_model, family, workers, cfg, changes, message):
    policy = policy_of(tiny_model(family), cfg, **changes)
    (problem,) = layout.problems(policy, workers, load_config(policy), "cpu")
    assert message in problem


@pytest.mark.parametrize(
    ("name", "workers", "cfg", "overrides", "message"),
    [
        ("gpt-oss", 4, SP | PP, {}, None),
        ("gpt-oss", 1, {}, {"attention_bias": False}, "cannot convert a model with attention_bias=False"),
        ("nano", 6, {"pipeline_model_parallel_size": 6}, {}, None),
        ("nano", 4, {"pipeline_model_parallel_size": 4}, {}, "leaves 6 of the model's 6 layers for 4"),
        ("nano", 4, SP | {"tensor_model_parallel_size": 4}, {}, "does not divide the model's 2 Mamba groups"),
        ("nano", 2, SP, {"moe_shared_expert_intermediate_size": 25}, "the model's 25 columns of shared experts"),
        ("nano", 2, SP, {"intermediate_size": 49}, "the model's 49 MLP columns"),
        ("nano", 3, {"context_parallel_size": 3}, {}, "8 Mamba heads, in 2 group(s), that a tensor-parallel rank"),
        ("nano", 1, {}, {"use_conv_bias": False}, "cannot convert a model with use_conv_bias=False"),
        ("nano", 1, {"mtp_num_layers": 1}, {}, "has num_nextn_predict_layers=0; set it to 0"),
        ("nano", 1, {"mtp_num_layers": 1}, {"num_nextn_predict_layers": 1}, None),
        ("nemotron-h", 1, {"mtp_num_layers": 1}, {"num_nextn_predict_layers": 1}, "needs a decoder with experts"),
        # Its config counts experts, though no layer has any.
        ("nemotron-h", 2, TP | {"moe_router_bias_update_rate": 1e-3, "peft": {"enabled": True}}, {}, None),
        ("nemotron-h", 2, {"expert_model_parallel_size": 2}, {}, "does not divide the model's 0 experts"),
    ],
)
def test_the_limits_of_gpt_oss_and_nemotron_h(tmp_path, name, workers, cfg, overrides, message):
    AutoConfig.for_model(**oracle.tiny.COMMON | hybrid.MODELS[name]).save_pretrained(tmp_path)
    policy = policy_of(str(tmp_path), cfg, hf_config_overrides=overrides)
    problems = layout.problems(policy, workers, load_config(policy), "cpu")
    assert [message in problem for problem in problems] == [True] * bool(message), problems


@pytest.mark.parametrize(
    ("family", "cfg", "changes"),
    [
        ("llama", {"moe_router_load_balancing_type": "aux_loss", "fp8_cfg": {"enabled": True}}, {"precision": "auto"}),
        ("qwen3_moe", SP | {"moe_router_load_balancing_type": "aux_loss"}, {}),
        ("gemma3", {}, {"dtensor_cfg": {"enabled": False, "cpu_offload": True}}),
    ],
)
def test_what_does_nothing_or_has_its_device_is_accepted_without_importing_megatron(tiny_model, family, cfg, changes):
    policy = policy_of(tiny_model(family), cfg, **changes)
    assert layout.problems(policy, 2, load_config(policy), "cuda") == []
    assert training_extra(policy) == "mcore" and "megatron.core" not in sys.modules


@pytest.mark.parametrize(
    ("family", "cfg", "weight"),
    [
        ("qwen3_moe", {}, 0.001),
        ("qwen3_moe", {"moe_aux_loss_coeff": 0}, 0),
        ("qwen3_moe", {"moe_aux_loss_coeff": 0.5, "moe_router_load_balancing_type": "none"}, 0),
        ("qwen3_moe", {"enabled": False}, 0),
        ("llama", {"moe_aux_loss_coeff": 0.5}, 0),
    ],
)
def test_the_balancing_loss_has_the_models_own_weight_unless_the_recipe_gives_one(tiny_model, family, cfg, weight):
    policy = policy_of(tiny_model(family), {"moe_router_load_balancing_type": "aux_loss"} | cfg)
    assert policy.megatron_cfg.balancing_weight(load_config(policy)) == weight


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere.py:BACKEND", "there is no file"), ("torch.optim.SGD", "must name a nemo_rl.")]
)
def test_a_trainer_that_is_no_back_end_is_refused(name, message):
    (problem,) = layout.problems(oracle.policy_config("any", trainer=name), 1, None)
    assert message in problem


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return deepseek.save(tmp_path_factory.mktemp("deepseek"), "deepseek", mtp_layers=1)


@pytest.mark.parametrize(
    ("cfg", "overrides", "message"),
    [
        ({"mtp_num_layers": 2}, {}, f"num_nextn_predict_layers=1; set it to 1, or set {KEY}.mtp_use_repeated_layer"),
        ({"mtp_num_layers": 1, "peft": {"enabled": True}}, {}, "an adapter cannot hold MTP layers; set it to 0"),
        ({"moe_router_bias_update_rate": 0.1, "peft": {"enabled": True}}, {}, "would change the base under"),
        ({"moe_router_enable_expert_bias": False}, {}, "would drop the bias of the model's routers"),
        ({}, {"attention_bias": True}, "with attention_bias=True"),
        ({}, {"n_shared_experts": 0}, "with n_shared_experts=0"),
        (SP, {"moe_intermediate_size": 15}, "the model's 15 columns of shared experts"),
        (TP, {}, f"needs {KEY}.sequence_parallel=true"),
    ],
)
def test_what_deepseek_cannot_do_is_refused_by_name(with_mtp, cfg, overrides, message):
    policy = policy_of(with_mtp, cfg, hf_config_overrides=overrides)
    (problem,) = layout.problems(policy, 2, load_config(policy), "cpu")
    assert message in problem


def test_mtp_needs_stored_layers_and_a_model_that_predicts_tokens(with_mtp):
    policy = policy_of(with_mtp, {"mtp_num_layers": 1})
    check_weights(ModelSpec(policy, config := load_config(policy)))
    with pytest.raises(UserError, match="mtp_num_layers: this model predicts no tokens"):
        check_weights(ModelSpec(policy, config, scalar_head=True))
    with pytest.raises(UserError, match=r"lack model\.layers\.3\..* of an MTP layer; set"):
        check_weights(ModelSpec(policy_of(with_mtp, {"mtp_num_layers": 2}), config))
    value = PPORecipe.model_construct(policy=policy).value_model
    assert (value.megatron_cfg.enabled, value.megatron_cfg.mtp_layers, policy.megatron_cfg.mtp_layers) == (True, 0, 1)


def test_the_memory_estimate_shards_only_the_optimizers_share(tiny_model):
    policy = policy_of(tiny_model(), {})
    config, count = load_config(policy), sum(p.numel() for p in oracle.tiny.plain(tiny_model()).parameters())
    parts = memory_estimate.estimate(policy, config, 4, torch.bfloat16, 64, reference=True)
    per_weight = {"weights": 2, "reference model": 2, "gradients": 4, "master weights": 1, "optimizer state": 2}
    assert {name: parts[name] / count for name in per_weight} == pytest.approx(per_weight, rel=1e-3)


@pytest.mark.parametrize(
    ("cfg", "changes", "kept"),
    [
        ({"optimizer": OFFLOAD | {"optimizer_offload_fraction": 0.75}}, {}, 0.25),
        ({"optimizer": OFFLOAD | {"optimizer_offload_fraction": 0}}, {}, 0),
        ({"optimizer": {"optimizer_offload_fraction": 1}}, {}, 1),
        ({}, {"optimizer": {"cpu_offload": True}}, 0),
    ],
)
def test_the_memory_estimate_leaves_out_what_is_on_the_host(tiny_model, cfg, changes, kept):
    policy = policy_of(tiny_model(), cfg, **changes)
    config, count = load_config(policy), sum(p.numel() for p in oracle.tiny.plain(tiny_model()).parameters())
    parts = memory_estimate.estimate(policy, config, 1, torch.bfloat16, 64, reference=False, on_gpus=True)
    found = [parts.get(name, 0) / count for name in ("master weights", "optimizer state")]
    assert found == pytest.approx([4 * kept, 8 * kept], rel=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_moe"])
def test_a_config_crosses_to_another_environment_as_its_values(tiny_model, family):
    config = load_config(oracle.policy_config(tiny_model(family)))
    assert serialization.unpack(serialization.pack(config)).to_dict() == config.to_dict()
