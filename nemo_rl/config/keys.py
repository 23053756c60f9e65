"""The rules for those of NeMo-RL's keys that the schema lacks, and other tables that validation reads.

The schema is consulted first, so to implement a key, add it there and remove its rule here. Whatever its rule, a key is
accepted and ignored if it is null or its section has `enabled: false`.
"""

from dataclasses import dataclass
from typing import Any

from nemo_rl.config.schema.megatron import MegatronConfig


@dataclass(frozen=True)
class Hint:
    """The key tunes speed or memory and cannot change results. It is ignored, and `nemo-rl check` lists it."""


class Only:
    """The key belongs to a feature that is not built. It is accepted only with one of `values`, which do nothing."""

    def __init__(self, *values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class Under:
    """The key, with all below it, belongs to a feature that is not built, and is ignored while that is off.

    The recipe is refused if the key `switch` equals `on` or, where `on` is None, if it is true or set.
    """

    switch: str
    on: str | None = None
    off: Any = False
    """The value of `switch` that the error message suggests."""


@dataclass(frozen=True)
class Same:
    """The key is another name for `key`, and is accepted if the two have the same value."""

    key: str


type Rule = Hint | Only | Under | Same

HINT = Hint()
NOT_BUILT = Only()
_PROCESSORS = ("math_hf_data_processor", "vlm_hf_data_processor", "nemo_gym_data_processor")
_ADAPTIVE_CLIP = Under("loss_fn.truncated_importance_sampling_type", on="adaptive-ppo-clip", off="tis")


def _enabled(section: str, names: str) -> dict[str, Rule]:
    return {name: Under(f"{section}.{name}.enabled".lstrip(".")) for name in names.split()}


def _engine(name: str) -> Under:
    return Under("policy.generation.backend", on=name, off="builtin")


# Sections, then names within them; a space separates several. `*` stands for any other name, `A_*` for some.
type _Table = dict[str, dict[str, Rule]]

_EVERYWHERE: _Table = {
    "cluster": {"master_port_range_low master_port_range_high segment_size": HINT},
    # The datasets' `env_name` decides whether NeMo Gym plays. The validator refuses values that disagree with that.
    "env": {"should_use_nemo_gym should_log_nemo_gym_responses should_mask_flagged_samples": HINT},
    "env.<name>": {
        # A reward model's.
        "resources max_grad_norm offload_optimizer_for_logprob": HINT,
        "processor": Only(*_PROCESSORS),
        "checkpoint_path": NOT_BUILT,
    },
    "env.<name>.dtensor_cfg env.<name>.reward_functions.dtensor_cfg": {"_v2 checkpoint": HINT},  # it is never saved
}

_VLLM: dict[str, Rule] = {
    "async_engine skip_tokenizer_init use_tqdm enable_vllm_metrics_logger vllm_metrics_logger_interval": HINT,
    "cap_max_tokens_to_context limit_mm_per_prompt reset_encoder_cache_after_weight_update": HINT,
    "logprobs_mode": HINT,  # the sampler and the trainer always report the same distribution, the filtered one
    "expose_http_server": HINT,  # the endpoint runs whenever an agent needs it
    "refit_with_reload_api flat_logprobs output_loop_yield_budget_ms": HINT,
    "is_mx refit_prequantize enforce_monotonicity fp32_lm_head http_server_api_key_required": Only(False),
    "http_refit_api_key_env_var http_refit_server_port": NOT_BUILT,
    "zmq_refit_server_port reasoning_parser_plugin enable_thinking video": NOT_BUILT,
}

_TRAINING: _Table = {
    "": {
        "data_plane": HINT,
        "async_rl": NOT_BUILT,
    },
    "reward_penalties": {
        "penalize_duplicated_reasoning penalize_empty_final_answer": Only(False),
        "penalize_malformed_think_tag penalize_unwanted_tokens": Only(False),
        "token_ids": Under("reward_penalties.penalize_unwanted_tokens"),
    },
    "checkpointing": {
        "model_save_format": Only("safetensors"),
        "load_replay_buffer": Only(True),
        "save_data_plane": HINT,  # the rollouts of later steps are always stored
    },
    "logger": {
        "swanlab_enabled": Only(False),
        "wandb.log_nemo_gym_full_result_tables": HINT,
        "swanlab": Under("logger.swanlab_enabled"),
        "monitor_gpus gpu_monitoring tensorboard": HINT,
    },
    "grpo ppo": {
        "val_batch_size": HINT,
        "skip_reference_policy_logprobs_calculation": HINT,  # the pass is skipped whenever there is no KL term
    },
    "ppo": {"critic_ppo_epochs": Same("ppo.ppo_epochs"), "warm_start_value_checkpoint": NOT_BUILT},
    "ppo.async_ppo": {"drop_incomplete_targets_on_restore": Only(False)},  # a resume skips no prompt
    "grpo": {
        "calculate_advantages_on_gpu deduplicate_multimodal_data": HINT,
        "zero_variance_prompt_filtering debug_payload_metrics": Only(False),
        "penalize_invalid_tool_call penalize_malformed_thinking": Only(False),
        "val_start_at": Only(-1),
        "masked_reward_policy": Only("include"),
        "invalid_tool_call_strategy": Under("grpo.penalize_invalid_tool_call"),
        "num_val_generations_per_prompt": Same("grpo.val_num_generations_per_prompt"),
        "invalid_tool_call_advantage malformed_thinking_advantage": NOT_BUILT,
        "stop_at_validation_metric stop_at_validation_threshold": NOT_BUILT,
    },
    "grpo.async_grpo": {"max_generation_failures": Only(0)},
    "grpo.adv_estimator": {
        "normalize_rewards": Same("grpo.normalize_rewards"),
        "proximal_teacher_alpha": Only(1),
        "subtract_global_baseline": Only(False),
    },
    # Teachers run on the policy's workers, once each, in its layout and its precision, which is never below bf16.
    "on_policy_distillation": {"deduplicate_shared_teacher_checkpoints": HINT},
    "on_policy_distillation.non_colocated_teachers": {"enabled teacher_overrides": HINT},
    "on_policy_distillation.non_colocated_teachers.default_teacher_cfg": {
        "precision": Only("bf16", "bfloat16"),
        "*": HINT,
    },
    "distillation": {"val_batch_size": HINT},
    "sft dpo rm": {"val_micro_batch_size": HINT},
    "loss_fn": {
        "positive_example_nll_weight": Only(0),
        "gold_loss score_centering seq_logprob_error_in_loss": Only(False),
        "metrics_level enable_torch_compile": HINT,
        **{
            f"truncated_importance_sampling_adaptive_{name}": _ADAPTIVE_CLIP
            for name in ("target_entropy", "k_step", "k_max", "outer_bound")
        },
        "xtoken_loss uncommon_topk": Under("loss_fn.gold_loss"),
        "kd_loss_mode": Only("sum"),
        "sum_weights_metric": NOT_BUILT,
        "alpha": Under("loss_fn.sum_weights_metric", off=None),
    },
    "data": {
        "num_workers": HINT,
        "backend": Only("hf"),
        "use_multiple_dataloader add_system_prompt": Only(False),
        "custom_dataloader num_prompts_per_dataloader": Under("data.use_multiple_dataloader"),
    },
    "data.train data.validation data.default": {
        "processor": Only(*_PROCESSORS, "sft_processor"),
        "download_dir allowed_problem_types": NOT_BUILT,
        "characters_per_sample data_files video_maintain_aspect_ratio video_target_num_patches": NOT_BUILT,
    },
    "policy": {
        **_enabled("policy", "draft"),
        "generation_batch_size make_sequence_length_divisible_by offload_optimizer_for_logprob": HINT,
        "offload_policy_before_refit offload_optimizer_for_refit": HINT,
        "activation_checkpointing_enabled": Only(False),
        "quant_cfg worker_extension_cls_fqn": NOT_BUILT,
        "quant_batch_size quant_calib_data quant_calib_size": Under("policy.quant_cfg", off=None),
        "quant_sequence_length disable_modelopt_layer_spec": Under("policy.quant_cfg", off=None),
    },
    "policy.tokenizer": {"use_fastokens": HINT, "video tokenizer_kwargs": NOT_BUILT},
    "policy.sequence_packing": {"algorithm fuse_loss microbatch_order": HINT},
    "policy.sequence_packing policy.dynamic_batching": {"sequence_length_round": HINT},
    "policy.dtensor_cfg": {"_v2 clear_cache_every_n_steps moe_parallelizer": HINT, "deterministic": Only(False)},
    "policy.dtensor_cfg.checkpoint": {
        "model_save_format": Only("safetensors"),
        "save_consolidated": Only(False, "false", "final"),  # a run always exports its last model
        "single_rank_consolidation consolidation_timeout_minutes": HINT,
    },
    "policy.dtensor_cfg.automodel_kwargs": {"force_hf backend use_liger_kernel": HINT, "*": NOT_BUILT},
    "policy.dtensor_cfg.automodel_kwargs.freeze_config": {"freeze_audio_tower": HINT},  # no sound ever reaches it
    "policy.dtensor_cfg.env_vars": {"PYTORCH_CUDA_ALLOC_CONF": HINT, "*": NOT_BUILT},
    "policy.dtensor_cfg.lora_cfg": {"use_triton": HINT, "restore_from": NOT_BUILT},
    "policy.megatron_cfg": {
        "checkpoint clear_memory_caches_before_refit converter_type empty_unused_memory_level": HINT,
        "force_reconvert_from_hf use_gloo_process_groups train_iters": HINT,
        "defer_fp32_logits use_fused_linear_logprobs fused_linear_logprobs_chunk_size": HINT,  # the head is chunked
        "cuda_graph_impl cuda_graph_modules cuda_graph_warmup_steps": HINT,
        "manual_gc manual_gc_interval reuse_logits_storage flash_attention_version distributed_timeout_minutes": HINT,
        "moe_per_layer_logging track_moe_metrics moe_hybridep_prepad_packed_inputs": HINT,
        "moe_token_dispatcher_type moe_enable_deepep moe_flex_dispatcher_backend moe_hybridep_num_sms": HINT,
        # A loss is always a sum that is divided once.
        "calculate_per_token_loss cp_normalize do_not_average_loss": Only(True),
        "scale_loss_by_dp_cp_size": Only(False),
        "fine_grained_activation_offloading fp32_lm_head first_last_layers_bf16": Only(False),
        "num_layers_at_start_in_bf16 num_layers_at_end_in_bf16": Under("policy.megatron_cfg.first_last_layers_bf16"),
        "offload_modules": Under("policy.megatron_cfg.fine_grained_activation_offloading"),
        "expert_tensor_parallel_size": Only(1),
        "pipeline_dtype": Same("policy.precision"),
        "model_overrides freeze_config freeze_sound_encoder freeze_sound_projection": NOT_BUILT,
        "freeze_vision_model freeze_vision_projection radio_force_cpe_eval_mode": HINT,  # no family has a tower
    },
    "policy.megatron_cfg.env_vars": {
        "PYTORCH_CUDA_ALLOC_CONF TORCH_CUDA_ARCH_LIST NVTE_*": HINT,
        # NeMo-RL's own refit and HybridEP read these, and neither runs here.
        "NRL_REFIT_BUFFER_MEMORY_RATIO NRL_REFIT_NUM_BUFFERS NVLINK_DOMAIN_SIZE USE_MNNVL": HINT,
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": HINT,
        "*": NOT_BUILT,
    },
    "policy.megatron_cfg.distributed_data_parallel_config": {
        # Gradients are summed in fp32, once for each optimizer step.
        "average_in_collective grad_reduce_in_fp32": HINT,
        "data_parallel_sharding_strategy": HINT,
        "use_custom_fsdp": Only(False),
    },
    "policy.megatron_cfg.optimizer": {
        "bf16 params_dtype use_precision_aware_optimizer": HINT,  # masters and state are fp32
        "fp16": Only(False),
        "overlap_cpu_optimizer_d2h_h2d": HINT,  # the gradients' copies always overlap the updates
    },
    "policy.megatron_cfg.scheduler": {
        "start_weight_decay": Same("policy.megatron_cfg.scheduler.end_weight_decay"),
        "weight_decay_incr_style": Only("constant"),
        "override_opt_param_scheduler": Only(True),  # a resumed run follows its recipe's schedule
    },
    "policy.megatron_cfg.peft": {
        "a2a_experimental": HINT,
        "dropout": Only(0),
        "dropout_position": Only("post"),
        "target_parameters modules_to_save rank_pattern alpha_pattern restore_from": NOT_BUILT,
        "lora_B_init_method": Only("zero"),
        "lora_dtype": Only("None"),
    },
    "policy.megatron_cfg.fp8_cfg": {"fp8_param": Only(False)},
    "policy.megatron_cfg.fp4_cfg": {"enabled": Only(False), "fp4 fp4_recipe fp4_param": NOT_BUILT},
    "policy.generation": {
        "mcore_generation_config": _engine("megatron"),
        "dynamo_cfg": _engine("dynamo"),
        **_enabled("policy.generation", "disaggregation"),
        "port_range_low port_range_high": HINT,
        "lora_refit_mode": HINT,  # an adapter is always merged for the engine
        "top_logprobs": Only(0),
        "real_quant use_async_rollouts": Only(False),
        "real_quant_export_cpu_offload real_quant_ignore": Under("policy.generation.real_quant"),
        "refit_cfg": Under("policy.generation.refit_transport", off=None),
        "quant_cfg refit_transport worker_extension_cls_fqn": NOT_BUILT,
    },
    "policy.generation.vllm_cfg": {
        **_VLLM,
        "enable_expert_parallel reasoning_parser_plugin": HINT,  # the parsers that may be named are built in
        "enable_thinking": Same("policy.tokenizer.chat_template_kwargs.enable_thinking"),
    },
    # What `translate` has not moved to `policy.tokenizer`.
    "policy.generation.vllm_cfg.http_server_serving_chat_kwargs": {
        "enable_auto_tools": Only(True),
        "chat_template_content_format": HINT,
        "*": NOT_BUILT,
    },
    "policy.generation.sglang_cfg": {
        "disable_piecewise_cuda_graph skip_server_warmup": HINT,
        "allow_auto_truncate random_seed": HINT,  # no request is too long, and each sample has its own seed
        "dp_size": Only(1),
        "model_path": Same("policy.model_name"),
    },
    "policy.generation.sglang_cfg.sglang_router_config": {
        "use_distributed_post": HINT,
        "use_external_router": Only(False),
    },
    "policy.generation.sglang_cfg.sglang_server_config": {
        "cpu_weight_backup needs_offload num_gpus pause_generation_mode sglang_server_concurrency": HINT,
        "num_gpus_per_engine": Same("policy.generation.sglang_cfg.tp_size"),
    },
    "policy.generation.trtllm_cfg": {
        "async_engine": HINT,
        **{
            name: Same(f"grpo.async_grpo.{name}")
            for name in ("in_flight_weight_updates", "recompute_kv_cache_after_weight_updates")
        },
    },
}

_EVALUATION: _Table = {
    "data": {"num_workers": HINT, "processor": Only(*_PROCESSORS)},
    "tokenizer": _TRAINING["policy.tokenizer"],
    "generation": {
        "port_range_low port_range_high": HINT,
        **{f"val_{name}": Same(f"generation.{name}") for name in ("temperature", "top_k", "top_p")},
    },
    "generation.colocated": {"enabled": Only(True)},  # every worker generates
    "generation.colocated.resources": {"gpus_per_node num_nodes": NOT_BUILT},
    "generation.vllm_cfg": {"http_server_serving_chat_kwargs": NOT_BUILT} | _VLLM,
}


def _by_key(table: _Table) -> dict[str, Rule]:
    return {
        f"{section}.{name}".lstrip("."): rule
        for sections, rules in table.items()
        for section in sections.split(" ")
        for names, rule in rules.items()
        for name in names.split()
    }


RULES = _by_key(_TRAINING | _EVERYWHERE)
EVAL_RULES = _by_key(_EVALUATION | _EVERYWHERE)

READ_WHEN: dict[str, tuple[str, tuple[Any, ...]]] = {
    f"policy.generation.{engine}_{part}": ("policy.generation.backend", backends)
    for engine, backends in {"vllm": ("vllm", "auto"), "sglang": ("sglang",), "trtllm": ("trtllm",)}.items()
    for part in ("cfg", "kwargs")
} | {
    # Key by key, so that a misspelt `enabled` is still found.
    f"policy.megatron_cfg.{name}": ("policy.megatron_cfg.enabled", (True, "true", "True"))
    for name in {*MegatronConfig.model_fields, "env_vars"} - {"enabled"}
}
"""Keys of the schema that are ignored, with all below them, unless another key has one of the given values."""

MEANS_NULL: dict[str, tuple[int, ...]] = {
    "policy.generation.top_k": (-1, 0),
    "policy.generation.val_top_k": (-1, 0),
    "policy.max_grad_norm": (0,),
    "generation.top_k": (-1, 0),
    "generation.num_prompts_per_step": (-1,),
}
"""Values with which NeMo-RL's recipes switch a key off. They are read as null."""

NULL_IS_DEFAULT = tuple(
    f"{section}.{name}"
    for section, names in {
        "automodel_kwargs": "use_sdpa_patching",
        "checkpointing": "save_optimizer",
        "lora_cfg": "dropout dropout_position",
        "megatron_cfg": "mtp_detach_heads mtp_loss_scaling_factor mtp_use_repeated_layer",
        "on_policy_distillation": "enabled strict_agent_name_match",
        "policy": "dequantize_base_checkpoint",
        "ppo": "policy_training_start_step",
        "ppo.async_ppo": "enabled in_flight_weight_updates max_trajectory_age_steps "
        "recompute_kv_cache_after_weight_updates",
        "vllm_cfg": "kv_cache_dtype num_first_layers_in_bf16 num_last_layers_in_bf16 use_deep_gemm",
    }.items()
    for name in names.split()
)
"""The ends of keys that a release had outside the schema, where any key may be null. They must go on taking null."""

TRL_NAMES = {
    name: keys.split()
    for names, keys in {
        "learning_rate": "policy.optimizer.kwargs.lr",
        "weight_decay": "policy.optimizer.kwargs.weight_decay",
        "adam_beta1 adam_beta2": "policy.optimizer.kwargs.betas",
        "adam_epsilon": "policy.optimizer.kwargs.eps",
        "optim": "policy.optimizer.name",
        "lr_scheduler_type warmup_steps warmup_ratio": "policy.scheduler",
        "beta": "loss_fn.reference_policy_kl_penalty dpo.reference_policy_kl_penalty",
        "epsilon": "loss_fn.ratio_clip_min",
        "epsilon_high": "loss_fn.ratio_clip_max",
        "scale_rewards": "grpo.normalize_rewards",
        "num_generations": "grpo.num_generations_per_prompt eval.num_tests_per_prompt",
        "num_iterations": "grpo.ppo_epochs ppo.ppo_epochs",
        "max_steps": "{algorithm}.max_num_steps",
        "num_train_epochs": "{algorithm}.max_num_epochs",
        "eval_steps": "{algorithm}.val_period",
        "eval_on_start": "{algorithm}.val_at_start",
        "per_device_train_batch_size": "policy.train_micro_batch_size",
        "gradient_accumulation_steps": "policy.train_global_batch_size",
        "gradient_checkpointing": "policy.dtensor_cfg.activation_checkpointing",
        "max_length max_seq_length": "policy.max_total_sequence_length generation.max_total_sequence_length",
        "max_prompt_length": "data.max_input_seq_length",
        "max_completion_length": "policy.generation.max_new_tokens generation.max_new_tokens",
        "model_name_or_path": "policy.model_name generation.model_name",
        "bf16": "policy.precision generation.precision",
        "packing": "policy.sequence_packing.enabled",
        "use_peft": "policy.dtensor_cfg.lora_cfg.enabled",
        "lora_r": "policy.dtensor_cfg.lora_cfg.dim",
        "lora_alpha": "policy.dtensor_cfg.lora_cfg.alpha",
        "lora_dropout": "policy.dtensor_cfg.lora_cfg.dropout",
        "lora_target_modules": "policy.dtensor_cfg.lora_cfg.target_modules",
        "lora_target_parameters": "policy.dtensor_cfg.lora_cfg.target_parameters",
        "lora_modules_to_save": "policy.dtensor_cfg.lora_cfg.modules_to_save",
        "output_dir": "checkpointing.checkpoint_dir eval.save_path",
        "save_steps": "checkpointing.save_period",
        "save_total_limit": "checkpointing.keep_top_k",
        "reward_funcs": "env.<name>.reward_function",
    }.items()
    for name in names.split()
}
"""The keys to suggest for each of TRL's argument names. The first that the recipe's schema has is used."""

NUMERIC = ("policy.optimizer.kwargs", "policy.scheduler.kwargs")
"""Untyped mappings in which text such as "1e-6" is read as a number."""
