"""The five classes of key."""

import pytest

from nemo_rl.config import fields, keys
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import RECIPES, GRPORecipe
from nemo_rl.config.tree import show
from nemo_rl.config.validation import RecipeValidator

IN_NEMO_RLS_STYLE = """
grpo:
  num_prompts_per_step: 8
  normalize_rewards: false
  max_rollout_turns: 1
  val_batch_size: 256
  use_dynamic_sampling: false
  dynamic_sampling_max_gen_batches: 10
  advantage_clip_low: null
  reward_shaping: {enabled: false, max_response_length: "${policy.max_total_sequence_length}"}
  async_grpo: {enabled: false, max_trajectory_age_steps: 1}
  adv_estimator: {name: grpo, normalize_rewards: "${grpo.normalize_rewards}", minus_baseline: true}
loss_fn: {truncated_importance_sampling_ratio: null, positive_example_nll_weight: 0.0}
checkpointing: {enabled: false, save_period: 10, model_save_format: safetensors}
policy:
  make_sequence_length_divisible_by: ${policy.dtensor_cfg.tensor_parallel_size}
  dtensor_cfg:
    _v2: true
    tensor_parallel_size: 1
    automodel_kwargs: {}
    lora_cfg: {enabled: false, dim: 8, lora_A_init: xavier, use_triton: true}
  megatron_cfg: {enabled: false, pipeline_model_parallel_size: 4, optimizer: {adam_eps: 1e-8}}
  generation:
    backend: builtin
    val_top_k: ${.top_k}
    top_k: null
    vllm_cfg: {tensor_parallel_size: 2, precision: "${policy.precision}"}
    refit_transport: null
    refit_cfg: {nixl: {backend_name: UCX}}
data:
  train: {dataset_name: gsm8k, seed: "${grpo.seed}"}
  validation: null
  default: {processor: math_hf_data_processor, env_name: math}
env:
  math: {num_workers: 8, math_verify_impl: hf_math_verify}
  vlm: {checkpoint_path: judge}
logger: {wandb_enabled: false, wandb: {project: dev}, tensorboard: {}}
data_plane: {enabled: false, backend: simple}
reward_penalties: {penalize_unwanted_tokens: false, token_ids: null}
on_policy_distillation: null
"""


def test_switched_off_sections_are_accepted_and_hints_listed(load):
    loaded = load(yaml=IN_NEMO_RLS_STYLE)
    assert loaded.recipe.grpo.num_prompts_per_step == 8
    assert list(loaded.recipe.env) == ["math"]
    assert {"data_plane", "policy.dtensor_cfg._v2", "policy.make_sequence_length_divisible_by"} <= set(loaded.hints)
    assert not [hint for hint in loaded.hints if "megatron" in hint or "vllm" in hint]


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("policy.draft.enabled=true", "policy.draft.enabled=false"),
        ("policy.generation.refit_transport=nixl", "~policy.generation.refit_transport"),
        ("logger.swanlab_enabled=true", "logger.swanlab_enabled=false"),
        ("grpo.zero_variance_prompt_filtering=true", "grpo.zero_variance_prompt_filtering=false"),
        ("policy.quant_cfg=NVFP4", "~policy.quant_cfg"),
        ("env.math.checkpoint_path=x", "~env.math.checkpoint_path"),
    ],
)
def test_what_is_not_built_is_refused_once_with_an_override_that_works(load, problems, override, fix):
    [problem] = problems(override, yaml=IN_NEMO_RLS_STYLE)
    assert problem == f"{override} asks for something that is not built; override with {fix}"
    load(override, fix, yaml=IN_NEMO_RLS_STYLE)


def test_every_do_nothing_value_is_accepted(load):
    overrides = [
        f"{key.replace('<name>', 'math')}={show(rule.values[0])}"
        for key, rule in keys.RULES.items()
        if not key.startswith("ppo.")
        if isinstance(rule, keys.Only) and rule.values
    ]
    assert overrides
    assert load(*overrides).hints == []


def test_no_rule_is_shadowed_by_the_schema():
    assert not keys.RULES.keys() & {key for recipe in RECIPES.values() for key, _ in fields.walk(recipe)}
    assert not keys.EVAL_RULES.keys() & dict(fields.walk(EvalRecipe)).keys()


@pytest.mark.parametrize(
    ("section", "unbuilt"),
    [
        ("checkpointing", "model_save_format=torch_save"),
        ("policy.megatron_cfg.peft", "dropout=0.1"),
        ("policy.megatron_cfg.peft", 'modules_to_save=["lm_head"]'),
    ],
)
def test_an_unbuilt_key_of_a_built_section_is_refused_only_when_that_is_on(load, problems, section, unbuilt):
    load(f"{section}.{unbuilt}", megatron := "policy.megatron_cfg.enabled=true")
    [problem] = problems(f"{section}.{unbuilt}", megatron, f"{section}.enabled=true")
    assert problem.startswith(f"{section}.{unbuilt} asks for something that is not built")


SUPERVISED_IN_NEMO_RLS_STYLE = """
checkpointing:
  enabled: true
  metric_name: val:validation-default_loss
  higher_is_better: false
  checkpoint_must_save_by: "00:03:45:00"
  model_save_format: safetensors
  save_optimizer: true
policy:
  model_name: tiny
  tokenizer: {name: "${policy.model_name}", use_fastokens: false}
  dtensor_cfg: {enabled: false, _v2: true}
  megatron_cfg: {enabled: true, pipeline_model_parallel_size: 1}
data: {num_workers: 1, max_input_seq_length: "${policy.max_total_sequence_length}"}
logger: {wandb_enabled: true, wandb: {project: dev}, tensorboard: {log_dir: tb}, monitor_gpus: true}
"""


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("sft", ["sft.only_unmask_final=false", "data.default.processor=sft_processor", "data.add_eos=true"]),
        ("dpo", ["dpo.sft_average_log_probs=${.preference_average_log_probs}", "dpo.val_period=-1"]),
        ("rm", ["policy.reward_model_cfg={enabled:true,reward_model_type:bradley_terry}", "rm.max_num_steps=-1"]),
    ],
)
def test_supervised_recipes_load_as_they_are(write, name, own):
    path = write("a.yaml", SUPERVISED_IN_NEMO_RLS_STYLE + f"{name}: {{val_batches: 8, val_micro_batch_size: 1}}")
    loaded = load_recipe(path, own, RECIPES[name])
    assert f"{name}.val_micro_batch_size" in loaded.hints
    assert (loaded.recipe.loop.val_batches, loaded.recipe.checkpointing.time_limit) == (8, 13500)


MEGATRON_IN_NEMO_RLS_STYLE = """
policy:
  precision: bfloat16
  max_grad_norm: 0.5
  optimizer: null
  dtensor_cfg: {enabled: false, cpu_offload: true}
  megatron_cfg:
    enabled: true
    env_vars: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:False"}
    tensor_model_parallel_size: 2
    expert_tensor_parallel_size: 1
    pipeline_dtype: ${policy.precision}
    num_layers_in_first_pipeline_stage: null
    moe_router_dtype: fp64
    moe_router_bias_update_rate: "1e-3"
    apply_rope_fusion: true
    model_overrides: {}
    checkpoint: {async_save: true}
    fp8_cfg: {enabled: false, fp8: e4m3, fp8_recipe: blockwise, fp8_param: false}
    peft: {enabled: true, dim: 4, target_modules: [linear_qkv, "*.mlp.linear_fc2"], dropout: 0.0, lora_dtype: None}
    optimizer:
      {lr: "3e-6", adam_eps: "1e-8", bf16: true, fp16: false, clip_grad: "${policy.max_grad_norm}", weight_decay: 0.1}
    scheduler:
      start_weight_decay: ${policy.megatron_cfg.optimizer.weight_decay}
      end_weight_decay: ${policy.megatron_cfg.optimizer.weight_decay}
      weight_decay_incr_style: constant
      lr_warmup_iters: 13
    distributed_data_parallel_config: {overlap_grad_reduce: true, use_custom_fsdp: false}
"""


def test_a_megatron_recipe_is_read_and_its_section_is_inert_when_off(load, problems):
    loaded = load(yaml=MEGATRON_IN_NEMO_RLS_STYLE)
    policy = loaded.recipe.policy
    assert (policy.megatron_cfg.optimizer.lr, policy.megatron_cfg.optimizer.clip_grad) == (3e-6, 0.5)
    assert (policy.parallelism.tensor_parallel_size, policy.parallelism.cpu_offload) == (2, False)
    assert policy.parallelism.lora_cfg.target_modules == ["q_proj", "k_proj", "v_proj", "*.mlp.down_proj"]
    assert policy.megatron_cfg.apply_rope_fusion
    assert policy.megatron_cfg.distributed_data_parallel_config.overlap_grad_reduce
    assert "policy.megatron_cfg.optimizer.bf16" in loaded.hints

    unbuilt = ["moe_router_dtype=fp16", "optimizer.fp16=true"]
    unbuilt = [f"policy.megatron_cfg.{override}" for override in unbuilt]
    found = problems(*unbuilt, yaml=MEGATRON_IN_NEMO_RLS_STYLE)
    assert sorted(problem.split()[0] for problem in found) == unbuilt
    off = "policy.megatron_cfg.enabled=false"
    [problem] = problems(*unbuilt, off, yaml=MEGATRON_IN_NEMO_RLS_STYLE)
    policy = load(*unbuilt, off, problem.split()[-1], yaml=MEGATRON_IN_NEMO_RLS_STYLE).recipe.policy
    assert policy.parallelism.tensor_parallel_size == 1 and not policy.parallelism.lora_cfg.enabled


def test_megatrons_keys_that_were_hints_may_still_be_null(load):
    names = "mtp_detach_heads mtp_loss_scaling_factor mtp_use_repeated_layer mtp_num_layers attention_backend "
    names += "apply_rope_fusion bias_activation_fusion gradient_accumulation_fusion use_fused_weighted_squared_relu "
    names += "moe_grouped_gemm moe_permute_fusion moe_shared_expert_overlap moe_router_bias_update_rate "
    names += "moe_router_enable_expert_bias optimizer.optimizer_cpu_offload optimizer.optimizer_offload_fraction "
    names += (
        "distributed_data_parallel_config.overlap_grad_reduce distributed_data_parallel_config.overlap_param_gather"
    )
    loaded = load(*(f"policy.megatron_cfg.{name}=null" for name in names.split()), yaml=MEGATRON_IN_NEMO_RLS_STYLE)
    assert loaded.recipe.policy.megatron_cfg.mtp_loss_scaling_factor == 0.1


@pytest.mark.parametrize(
    ("algorithm", "keys"),
    [
        ("ppo", "checkpointing.save_optimizer ppo.policy_training_start_step ppo.async_ppo.enabled"),
        ("ppo", "value.dtensor_cfg.automodel_kwargs.use_sdpa_patching policy.dtensor_cfg.lora_cfg.dropout"),
        ("grpo", "policy.dequantize_base_checkpoint on_policy_distillation.strict_agent_name_match"),
        ("grpo", "policy.generation.vllm_cfg.kv_cache_dtype policy.generation.vllm_cfg.use_deep_gemm"),
    ],
)
def test_other_keys_that_have_entered_the_schema_may_still_be_null(algorithm, keys):
    def loaded(*overrides):
        return load_recipe({"policy": {"model_name": "m"}}, overrides, RECIPES[algorithm]).recipe

    nulls = loaded(*(f"{key}=null" for key in keys.split()))
    assert nulls.policy.model_dump() == loaded().policy.model_dump() and nulls.checkpointing.save_optimizer


def test_a_second_name_for_a_key_must_agree_with_it(problems):
    [problem] = problems("grpo.adv_estimator.normalize_rewards=false")
    assert "disagrees with grpo.normalize_rewards=true" in problem


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("grpo.num_promts_per_step", "grpo.num_prompts_per_step"),
        ("polcy", "policy"),
        ("checkpointing.save_perod", "checkpointing.save_period"),
        ("data.dataset_name", "data.train.dataset_name"),
        ("policy.temperature", "policy.generation.temperature"),
        ("policy.optimizer.lr", "policy.optimizer.kwargs.lr"),
        ("grpo.adv_estimater", "grpo.adv_estimator"),
        ("grpo.adv_estimator.nme", "grpo.adv_estimator.name"),
        ("env.math.reward_fuction", "env.math.reward_function"),
        ("grpo.reward_shaping.enable", "grpo.reward_shaping.enabled"),
        ("policy.dtensor_cfg.lora_cfg.enabeld", "policy.dtensor_cfg.lora_cfg.enabled"),
        ("policy.megatron_cfg.enabeld", "policy.megatron_cfg.enabled"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest(problems, key, nearest):
    assert problems(f"{key}=true") == [f"{key} is not a known key; did you mean {nearest}?"]


def test_an_environment_is_checked_once_a_dataset_uses_it(problems):
    [problem] = problems("data.train.env_name=vlm", yaml=IN_NEMO_RLS_STYLE)
    assert problem.startswith("env.vlm.checkpoint_path=")


def test_a_named_sets_own_environment_is_honoured(load):
    recipe = load("data.train.dataset_name=arithmetic", "env.arithmetic.num_workers=3").recipe
    assert recipe.env["arithmetic"].num_workers == 3


def test_a_reward_that_no_dataset_uses_is_announced(load, caplog):
    load("env.mine.reward_function=a.py:f", "data.default.env_name=mine")
    assert not caplog.text
    load("env.mine.reward_function=a.py:f")
    assert "data.default.env_name=mine" in caplog.text


def test_a_key_is_implemented_by_adding_it_to_the_schema(write):
    class Penalties(Section):
        penalize_unwanted_tokens: bool = False

    class Extended(GRPORecipe):
        reward_penalties: Penalties = Penalties()

    path = write("a.yaml", "reward_penalties: {penalize_unwanted_tokens: true, penalize_empty_final_answer: false}")
    assert load_recipe(path, ["policy.model_name=tiny"], Extended).recipe.reward_penalties.penalize_unwanted_tokens


def test_the_estimators_leave_one_out_decides(load, problems):
    key, own = "grpo.use_leave_one_out_baseline", "++grpo.adv_estimator.use_leave_one_out_baseline"
    loaded = load(f"{key}=true", f"{own}=false")
    assert (loaded.recipe.grpo.use_leave_one_out_baseline, loaded.hints) == (False, [key])
    loaded = load(f"{key}=false", f"{own}=${{{key}}}")
    assert (loaded.recipe.grpo.use_leave_one_out_baseline, loaded.hints) == (False, [])
    assert "use_leave_one_out_baseline=often" in problems(f"{own}=often")[0]


def test_transformer_engines_fused_adam_is_fused_adamw(load):
    name = "policy.optimizer.name=transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"
    loaded = load(
        name, "policy.optimizer.kwargs={lr:1e-6,master_weights:true,exp_avg_dtype:torch.bfloat16,fused:false}"
    )
    optimizer = loaded.recipe.policy.optimizer
    assert (optimizer.name, optimizer.kwargs) == ("torch.optim.AdamW", {"lr": 1e-6, "weight_decay": 0, "fused": True})
    assert loaded.hints == ["policy.optimizer.kwargs.master_weights", "policy.optimizer.kwargs.exp_avg_dtype"]
    assert load(name, "policy.optimizer.kwargs.adam_w_mode=false").recipe.policy.optimizer.name == "torch.optim.Adam"


@pytest.mark.parametrize(
    ("sampler", "age"),
    [("{name:in_order,max_lookahead_versions:0}", 0), ("{name:windowed,max_staleness_versions:3}", 3)],
)
def test_async_rl_is_read_as_async_grpo(load, problems, sampler, age):
    section = [f"async_rl.sampler={sampler}", "async_rl.max_buffered_rollouts=64"]
    loaded = load(*section, "grpo.async_grpo=null")
    assert (loaded.recipe.steps_ahead, loaded.hints) == (age, ["async_rl.max_buffered_rollouts"])
    assert problems(*section, "grpo.async_grpo.enabled=true")[0].endswith("override with ~async_rl")


def test_a_rule_can_cover_the_names_with_a_prefix(load, problems):
    on = "policy.megatron_cfg.enabled=true"
    assert load(on, "policy.megatron_cfg.env_vars.NVTE_FUSED_ATTN=1").hints
    assert "not built" in problems(on, "policy.megatron_cfg.env_vars.OTHER_ATTN=1")[0]


def test_ppo_reads_async_rl_and_the_engines_copies_of_its_keys():
    sampler = {"name": "in_order", "max_lookahead_versions": 2, "warmup_lookahead_versions": 4}
    generation = {"backend": "trtllm", "trtllm_cfg": {"in_flight_weight_updates": True}}
    tree = {"policy": {"model_name": "m", "generation": generation}, "async_rl": {"sampler": sampler}}
    tree["ppo"] = {"async_ppo": None, "policy_training_start_step": 5}
    recipe = RecipeValidator(tree, RECIPES["ppo"], problems := {}).recipe
    assert not problems and [recipe.steps_ahead_at(step) for step in range(1, 9)] == [4, 4, 4, 4, 3, 2, 2, 2]


def test_the_settings_of_vllms_chat_server_go_to_the_tokenizer_or_are_refused(load, problems):
    server = "policy.generation.vllm_cfg.http_server_serving_chat_kwargs"
    given = f"{server}={{enable_auto_tools: true, tool_parser: qwen3_xml, reasoning_parser: nano_v3, chat_template: T}}"
    others = f"{server}.default_chat_template_kwargs.b=2", "policy.tokenizer.chat_template_kwargs={a: 1, b: 1}"
    loaded = load(given, *others, "policy.tokenizer.chat_template=mine")
    expected = {"response_template": "qwen3_coder", "think_tags": True, "chat_template": "T"}
    expected["chat_template_kwargs"] = {"a": 1, "b": 2}
    assert loaded.recipe.policy.tokenizer.model_dump(exclude_defaults=True) == expected
    assert loaded.hints == ["policy.tokenizer.chat_template"]
    assert not load(given, "policy.generation.vllm_cfg.expose_http_server=false").recipe.policy.tokenizer.think_tags
    assert problems(f"{server}.tool_parser=pythonic")[0].endswith(f"override with ~{server}.tool_parser")
