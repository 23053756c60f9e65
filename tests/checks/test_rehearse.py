"""What `--rehearse` keeps, what it changes, and that it trains."""

import json

import pytest
import yaml

from nemo_rl.checks.rehearsal import shrink, tiny
from nemo_rl.cli.main import main
from nemo_rl.cluster import placement
from nemo_rl.config.loading import algorithm_of, load_recipe
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.preflight.recipe import colocation
from nemo_rl.reporting.folder import RunFolder

GEMMA = "grpo-gemma3-1b-it-1n8g-fsdp2tp1"
LLAMA = "grpo-llama3.1-8b-instruct-2n8g-fsdp2tp1-async"
KEY = "policy.dtensor_cfg"
TP, CP, PP, EP = (f"{KEY}.{kind}_parallel_size" for kind in ("tensor", "context", "pipeline", "expert"))


@pytest.fixture
def shrunk(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "save", lambda *_, **__: None)

    def shrunk(name, *overrides):
        schema = RECIPES[algorithm_of(name)]
        return schema.model_validate(shrink.shrink(load_recipe(name, overrides, schema).recipe, tmp_path))

    return shrunk


@pytest.mark.parametrize(
    ("recipe", "overrides", "layout", "generating"),
    [
        ("quickstart", [], "one worker", 1),
        (GEMMA, [], "DP 2", 2),
        (GEMMA, [f"{TP}=4"], "DP 2 × TP 2", 4),
        (GEMMA, [f"{CP}=8"], "CP 2", 2),
        (GEMMA, [f"{TP}=2", f"{CP}=2"], "TP 2 × CP 2", 4),
        (GEMMA, [f"{TP}=2", f"{CP}=2", f"{PP}=2"], "TP 2 × CP 2", 4),
        (GEMMA, [f"{PP}=2", f"{EP}=4"], "DP 2 × PP 2", 4),
        (GEMMA, [f"{KEY}.dp_replicate_size=4"], "DP 4", 4),
        (
            GEMMA,
            ["policy.generation={backend:vllm,vllm_cfg:{tensor_parallel_size:4,pipeline_parallel_size:2}}"],
            "DP 4",
            4,
        ),
        (LLAMA, [], "DP 2", 1),
        (LLAMA, [f"{TP}=4", "policy.generation.vllm_cfg.tensor_parallel_size=8"], "TP 2", 2),
        ("dpo-llama3.1-8b-instruct-1n8g-megatrontp2pp2", [], "TP 2 × PP 2", 4),
    ],
)
def test_sizes_shrink_to_two_and_data_parallelism_is_given_up_first(shrunk, recipe, overrides, layout, generating):
    small = shrunk(recipe, *overrides)
    workers = placement.plan(small.cluster, colocation(small))
    assert str(ParallelDims.of(small.policy, workers.training_workers)) == layout
    assert workers.generation_workers == generating and small.cluster.gpus_per_node <= 4


def test_back_ends_and_losses_stay_and_remote_loggers_go(shrunk):
    small = shrunk(LLAMA, "logger.wandb_enabled=true", "logger.mlflow_enabled=true", "loss_fn.ratio_clip_max=0.3")
    assert (small.policy.generation.backend, small.steps_ahead, small.loss_fn.ratio_clip_max) == ("vllm", 1, 0.3)
    assert not (small.logger.wandb_enabled or small.logger.mlflow_enabled)
    small = shrunk("grpo-qwen3-30b-a3b-4n8g-megatronep16", "policy.megatron_cfg.fp8_cfg.enabled=true")
    assert small.policy.megatron_cfg.enabled and not small.policy.megatron_cfg.fp8_cfg.enabled
    assert (small.policy.parallelism.expert_parallel_size, small.updates_per_step) == (2, 2)
    small = shrunk(LLAMA, "policy.generation.vllm_cfg.precision=fp8", "policy.generation.vllm_cfg.kv_cache_dtype=fp8")
    assert small.policy.generation.backend == "vllm" and not small.policy.generation.vllm_cfg.fp8_setting


def test_a_rehearsal_trains_resumes_says_what_it_changed_and_leaves_the_real_checkpoints_alone(tmp_path, capsys):
    places = [f"logger.log_dir={tmp_path}", f"checkpointing.checkpoint_dir={tmp_path / 'real'}"]
    assert main(["dpo", "--config", "dpo-gemma3-4b-it-1n1g-fsdp2tp1-lora", "--rehearse", *places]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["rehearsal_001"]
    output, folder = capsys.readouterr().out, tmp_path / "rehearsal_001"
    assert "policy.model_name: google/gemma-3-4b-it → rehearsal_001/policy" in output
    assert "policy.train_global_batch_size: 64 → 8" in output and f"Resuming from {folder}/checkpoints/step_2" in output
    metrics = RunFolder(folder).metrics
    assert list(metrics["train/loss"]) == [1, 2, 3, 4] and list(metrics["validation-default/loss"]) == [0, 2, 4]
    config = json.loads((folder / "policy" / "config.json").read_text())
    assert config["model_type"] == "gemma3"
    assert config["text_config"]["layer_types"] == ["sliding_attention", "full_attention"]
    assert yaml.safe_load((folder / "recipe.yaml").read_text())["policy"]["dtensor_cfg"]["lora_cfg"]["enabled"]


@pytest.mark.parametrize(
    ("override", "message"),
    [(f"{TP}=8", "4 attention heads"), ("policy.train_global_batch_size=100", "does not divide a rollout's 512")],
)
def test_a_mistake_that_shrinking_would_hide_is_refused(tmp_path, capsys, override, message):
    assert main(["grpo", "--config", GEMMA, "--rehearse", override, f"logger.log_dir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.nightly
@pytest.mark.parametrize("recipe", ["grpo_guess", "rm_process", "rm_cost"])
def test_turns_and_labels_are_generated_too(tmp_path, recipe):
    assert main([algorithm_of(recipe), "--config", recipe, "--rehearse", f"logger.log_dir={tmp_path}"]) == 0
    metrics = RunFolder(tmp_path / "rehearsal_001").metrics
    assert metrics["train/mean_turns"][1] == 2 if recipe == "grpo_guess" else metrics["train/grad_norm"][4] > 0


@pytest.mark.nightly
def test_a_reward_model_is_rehearsed_by_a_tiny_one(tmp_path, tiny_model):
    judge = tiny_model("qwen3", num_labels=1)
    with open(f"{judge}/config.json") as file:
        config = json.load(file) | {"architectures": ["Qwen3ForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = [f"env.judge.model_name={tmp_path}", "data.train.env_name=judge", f"logger.log_dir={tmp_path}"]
    assert main(["grpo", "--config", "quickstart", "--rehearse", *overrides]) == 0
    assert RunFolder(tmp_path / "rehearsal_001").config["env"]["judge"]["model_name"].endswith("env.judge")


def unties():
    """It shards the head and not the embedding. Gemma-3 1B's one KV head cannot be sharded by a style."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel

    return {"lm_head": ColwiseParallel(output_layouts=Replicate())}


@pytest.mark.nightly
@pytest.mark.engines
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("plan", "skip", "status", "said"),
    [
        ("null", "1", 0, "Starting vLLM"),
        (f"{__file__}:unties", "0", 2, "unties the model's embeddings"),
        (f"{__file__}:unties", "1", 0, "Two copies are trained"),
    ],
    ids=["built-in", "refused", "warned"],
)
def test_gemma_rehearses_with_tp_sp_and_vllm(tmp_path, monkeypatch, capsys, plan, skip, status, said):
    monkeypatch.setenv("NRL_SKIP_TIED_WEIGHT_CHECK", skip)
    overrides = [f"{TP}=2", f"{KEY}.sequence_parallel=true", f"{KEY}.custom_parallel_plan={plan}"]
    overrides += ["++policy.generation.backend=vllm", "++policy.generation.vllm_cfg.load_format=auto"]
    assert main(["grpo", "--config", GEMMA, "--rehearse", *overrides, f"logger.log_dir={tmp_path}"]) == status
    assert said in "".join(capsys.readouterr())
    if not status:
        assert max(RunFolder(tmp_path / "rehearsal_001").metrics["train/logprob_drift"].values()) < 1e-4
