"""FP8 weights and the FP8 KV cache on vLLM. `test_loaders.py` compares the weights with vLLM's own dequantisation."""

from contextlib import closing

import pytest
import torch

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.placement import ResourcePool
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.errors import RunError
from nemo_rl.generation import registry
from nemo_rl.generation.hosted.fp8 import FP8Weights, quantize
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.generation.interface import Sampling
from nemo_rl.models.loading import load_config
from nemo_rl.preflight.rollouts import rollout_problems
from tests import tiny
from tests.generation import harness

WIDE = dict(hidden_size=256, intermediate_size=384, num_attention_heads=2, head_dim=128, initializer_range=0.05)
KEY = "policy.generation.vllm_cfg"


def policy_of(folder, backend="vllm", vllm_kwargs=None, **vllm_cfg):
    generation = {"backend": backend, "vllm_cfg": {"precision": "fp8"} | vllm_cfg, "vllm_kwargs": vllm_kwargs or {}}
    return PolicyConfig.model_validate(
        {"model_name": folder, "max_total_sequence_length": 64, "generation": generation}
    )


def setting(policy, device="cuda"):
    return EngineContext(policy, load_config(policy), device, ResourcePool(1, 2))


def in_fp8(plan):
    layers = plan.options["hf_overrides"]["quantization_config"]["fp8_layers"]
    assert {f"{name}.weight" for name in layers} == plan.fp8.keys
    return {name.removeprefix("model.layers.").removesuffix("_proj") for name in layers}


@pytest.mark.parametrize(
    ("pow2", "scale", "values"), [(False, 3 / 448, [-448, 144, 15]), (True, 2**-7, [-384, 128, 13])]
)
def test_each_block_has_its_own_scale(pow2, scale, values):
    """Over 3/448, 1 is 149.3, between 144 and 160, and 0.1 is 14.9. Over 2**-7, 0.1 is 12.8."""
    weight = torch.zeros(256, 384)
    weight[128, 256], weight[255, 383], weight[200, 300], weight[127, 128] = -3, 1, 0.1, 896
    rounded, scales = quantize(weight, pow2)
    assert rounded.dtype == torch.float8_e4m3fn and scales.shape == (2, 3)
    assert (scales[1, 2], scales[0, 1]) == (pytest.approx(scale), 2)
    assert rounded.float()[[128, 255, 200, 127], [256, 383, 300, 128]].tolist() == [*values, 448]
    assert rounded.float().count_nonzero() == 4 and scales.min() > 0  # a block of zeros stays one


def test_a_bucket_keeps_its_order_and_its_other_tensors():
    bucket = {name: torch.full((128, 128), size) for name, size in {"a": 448.0, "head": 3.0, "b": 896.0}.items()}
    sent = FP8Weights(frozenset("ab"), 0, pow2=False).convert(bucket)
    assert list(sent) == ["a", "a_scale_inv", "head", "b", "b_scale_inv"]
    assert (sent["a_scale_inv"], sent["b_scale_inv"]) == (1, 2) and sent["head"] is bucket["head"]


def test_the_recipe_keeps_layers_in_bf16_with_those_that_are_fused_to_them(tiny_model, caplog):
    folder, words = tiny_model(**WIDE, num_hidden_layers=4), ["v_proj", "2.mlp.down", "mixer"]
    kept = dict(num_first_layers_in_bf16=1, num_last_layers_in_bf16=1, quantization_ignored_layer_kws=words)
    plan = registry.plan(setting(policy_of(folder, **kept)))
    expected = "1.self_attn.o 1.mlp.gate 1.mlp.up 1.mlp.down 2.self_attn.o 2.mlp.gate 2.mlp.up"
    assert in_fp8(plan) == set(expected.split()) and plan.fp8.elements == 2 * 256 * 256 + 5 * 256 * 384
    assert "no layer's name has mixer." in caplog.text


def test_layers_whose_shards_are_not_whole_blocks_stay_in_bf16_with_a_warning(tiny_model, caplog):
    plan = registry.plan(setting(policy_of(tiny_model(**WIDE), tensor_parallel_size=2)))  # half of 384 is 192
    assert in_fp8(plan) == {f"{layer}.self_attn.{name}" for layer in "01" for name in "qkvo"}
    assert "do not divide mlp.down_proj, mlp.gate_proj, mlp.up_proj at" in caplog.text


def test_the_other_keys_reach_vllm(tiny_model):
    plain = registry.plan(setting(policy_of(tiny_model(**WIDE), "auto", {"hf_overrides": {"own": 1}}), "cpu"))
    assert (plain.precision, plain.fp8.pow2, plain.options["hf_overrides"]["own"]) == ("bfloat16", False, 1)
    assert (plain.variables["VLLM_USE_DEEP_GEMM"], plain.variables["VLLM_USE_DEEP_GEMM_E8M0"]) == ("0", "0")
    asked = dict.fromkeys(("use_deep_gemm", "pow2_weight_scaling_factors", "pow2_activation_scaling_factors"), True)
    plan = registry.plan(setting(policy_of(tiny_model(**WIDE), kv_cache_dtype="fp8", **asked)))
    assert (plan.fp8.pow2, plan.options["kv_cache_dtype"], plan.problems) == (True, "fp8", [])
    assert "VLLM_USE_DEEP_GEMM" not in plan.variables and plan.variables["VLLM_USE_DEEP_GEMM_E8M0"] == "1"
    plan = registry.plan(setting(policy_of(tiny_model(), vllm_kwargs={"kv_cache_dtype": "fp8_e5m2"}, precision=None)))
    assert (plan.fp8, plan.options["kv_cache_dtype"], plan.problems) == (None, "fp8_e5m2", [])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"num_first_layers_in_bf16": 1, "num_last_layers_in_bf16": 5}, "leaves no layer in FP8"),
        ("olmo2", {}, "precision=fp8 is not built for a `olmo2` model"),
        ("llama", {"load_format": "auto"}, f"override with {KEY}.load_format=dummy"),
        ("llama", {"pow2_activation_scaling_factors": True}, f"override with {KEY}.use_deep_gemm=true"),
        ("llama", {"vllm_kwargs": {"quantization": "awq"}}, "vllm_kwargs.quantization is set from other keys"),
        ("llama", {"precision": "float32", "kv_cache_dtype": "fp8"}, "has no kernels in float32"),
        ("llama", {"backend": "builtin"}, "precision=fp8, but only vLLM has FP8"),
    ],
)
def test_what_cannot_run_is_refused(tiny_model, family, changes, message):
    (problem,) = registry.problems(setting(policy_of(tiny_model(family, **WIDE), **changes)))
    assert message in problem


@pytest.mark.parametrize("key", ["precision", "kv_cache_dtype"])
def test_training_on_fp8_samples_needs_the_importance_correction(key):
    def problems(*more):
        return list(rollout_problems(load_recipe("quickstart", [f"{KEY}.{key}=fp8", *more], GRPORecipe).recipe))

    (problem,) = problems("policy.generation.backend=vllm")
    assert f"{key}=fp8 samples from a rounded policy" in problem
    assert problems("policy.generation.backend=vllm", problem.split("override with ")[1]) == []


@pytest.mark.parametrize("key", ["precision", "kv_cache_dtype"])
def test_another_engine_warns_that_it_has_no_fp8(key, caplog):
    for backend, warns in [("vllm", False), ("auto", False), ("builtin", True)]:
        overrides = [f"{KEY}.{key}=fp8", f"policy.generation.backend={backend}"]
        load_recipe({"policy": {"model_name": "m"}}, overrides, GRPORecipe)
        assert (f"{KEY}.{key}=fp8 has no effect with backend={backend}" in caplog.text) == warns


def test_an_evaluation_passes_fp8_to_the_engine(tiny_model):
    overrides = [f"generation.model_name={tiny_model(**WIDE)}", "generation.vllm_cfg.precision=fp8"]
    policy = load_recipe("quickstart_eval", overrides, EvalRecipe).recipe.as_policy()
    assert len(registry.plan(setting(policy, "cpu")).fp8.keys) == 14


_HALF_WAY = "model.layers.1.self_attn.q_proj.weight"  # of a fused layer
_POW2 = dict.fromkeys(("use_deep_gemm", "pow2_weight_scaling_factors", "pow2_activation_scaling_factors"), True)


@pytest.mark.engines
@pytest.mark.parametrize(
    ("device", "family", "cfg"),
    [
        pytest.param("cpu", "qwen3", {"kv_cache_dtype": "fp8"}, marks=pytest.mark.nightly),
        *(
            pytest.param("cuda", family, cfg, marks=pytest.mark.gpu)
            for family in ("qwen3", "qwen3_moe")
            for cfg in ({}, {"kv_cache_dtype": "fp8"}, _POW2)
        ),
    ],
)
def test_samples_follow_each_refit_within_fp8s_rounding(tiny_model, device, family, cfg):
    if cfg is _POW2 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("DeepGEMM needs Hopper or Blackwell")
    sizes = WIDE | ({"moe_intermediate_size": 128} if family == "qwen3_moe" else {})
    first, second = (tiny.plain(tiny_model(family, seed=seed, **sizes)) for seed in (0, 1))
    policy, requests = policy_of(tiny_model(family, seed=0, **sizes), **cfg), harness.uneven_requests()

    def drift(model, results):
        samples = [(own.prompt, one) for own, group in zip(requests, results, strict=True) for one in group]
        expected = [value for prompt, one in samples for value in harness.plain_logprobs(model, prompt, one.token_ids)]
        reported = [value for _, one in samples for value in one.logprobs]
        return float((torch.tensor(reported) - torch.tensor(expected)).abs().mean())

    beside = harness.BucketWeights(first)  # so that the engine sleeps, and drops its weights
    with closing(registry.build_generator(policy, LocalGroup(device), tiny.tokenizer(), beside=beside)) as engine:
        for model, other in ((first, second), (second, first)):
            abandoned = harness.BucketWeights(other, torch.bfloat16)  # as when another replica is lost in a refit
            del abandoned.tensors[[name for name, _ in abandoned.tensors].index(_HALF_WAY) + 1 :]
            with pytest.raises(RunError, match="left out"):
                engine.load_weights(abandoned)
            engine.load_weights(harness.BucketWeights(model, torch.bfloat16))
            results = engine.generate(requests, Sampling())
            engine.sleep()
            print(f"drift {drift(model, results):.4f}, and {drift(other, results):.4f} from other weights")
            # Logits of size 0.8 are off by some 3.7% for each product in FP8, and by 0.4% in bf16.
            assert 0.015 < drift(model, results) < 0.12
            assert drift(other, results) > policy.generation.max_logprob_drift
