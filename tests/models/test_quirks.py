import pytest

from nemo_rl.errors import UserError
from nemo_rl.models import quirks
from nemo_rl.models.loading import load_config
from nemo_rl.training import layout
from tests.training import oracle


@pytest.mark.parametrize(
    ("family", "tp", "expected"),
    [
        ("llama", 1, []),
        (
            "llama",
            4,
            ["fewer KV heads than tensor-parallel ranks", "a vocabulary that the tensor-parallel size does not divide"],
        ),
        ("qwen3", 1, ["tied embeddings", "q/k norms"]),
        (
            "gemma2",
            1,
            [
                "tied embeddings",
                "logit soft cap 2.0",
                "attention soft cap 0.7",
                "sliding window 6",
                "generation load format `auto`",
            ],
        ),
        ("qwen3_moe", 1, ["q/k norms", "4 experts"]),
        ("qwen3_5", 1, ["q/k norms", "linear-attention layers"]),
        ("mamba", 1, ["tied embeddings", "attention or state that the flat layout cannot describe"]),
    ],
)
def test_quirks_are_read_from_the_config(tiny_model, family, tp, expected):
    config = load_config(oracle.policy_config(tiny_model(family)))
    assert [line.partition(":")[0] for line in quirks.describe(config, tp)] == expected


def test_overrides_reach_the_config_and_a_misspelt_one_is_refused(tiny_model):
    config = load_config(
        oracle.policy_config(tiny_model(), hf_config_overrides={"rope_theta": 5.0, "rms_norm_eps": 0.1})
    )
    assert (config.rope_parameters["rope_theta"], config.rms_norm_eps) == (5.0, 0.1)
    with pytest.raises(UserError, match=r"hf_config_overrides\.rms_eps is not in the model's config"):
        load_config(oracle.policy_config(tiny_model(), hf_config_overrides={"rms_eps": 0.1}))


def test_rotary_frequencies_that_depend_on_the_longest_sample_limit_the_length(tiny_model):
    overrides = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    short, long = (
        oracle.policy_config(tiny_model(), hf_config_overrides=overrides, max_total_sequence_length=n)
        for n in (512, 513)
    )
    assert layout.problems(short, 1, load_config(short)) == []
    assert "past 512 tokens" in layout.problems(long, 1, load_config(long))[0]


@pytest.mark.parametrize(
    ("family", "workers", "sizes", "message"),
    [
        ("llama", 3, {"tensor_parallel_size": 2}, "needs a multiple of 2 training workers, and `cluster` gives 3"),
        ("llama", 3, {"tensor_parallel_size": 3}, "4 attention heads and 2 KV heads; use one of [1, 2, 4]"),
        ("llama", 3, {"context_parallel_size": 3, "context_parallel_attention": "ulysses"}, "use `ring`"),
        ("llama", 3, {"pipeline_parallel_size": 3}, "more than the model's 2 layers"),
        ("llama", 4, {"dp_replicate_size": 4}, "use one of [1, 2]"),
        ("llama", 2, {"expert_parallel_size": 2}, "does not divide the model's 0 experts"),
        ("qwen3_moe", 2, {"expert_parallel_size": 4}, "does not divide the 2 workers"),
        ("gemma4", 2, {"pipeline_parallel_size": 2}, "share more than hidden states"),
        ("qwen3_5", 2, {"tensor_parallel_size": 2, "sequence_parallel": True}, "use context_parallel_size"),
        ("mamba", 2, {"context_parallel_size": 2}, "cannot use the flat token layout"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(tiny_model, family, workers, sizes, message):
    policy = oracle.policy_config(tiny_model(family), dtensor_cfg=sizes)
    (problem,) = layout.problems(policy, workers, load_config(policy))
    assert message in problem


@pytest.mark.parametrize(("family", "expected"), [("qwen3_moe", 0.0), ("llama", None)])
def test_any_family_takes_the_override_that_switches_the_balancing_loss_off(tiny_model, family, expected):
    policy = oracle.policy_config(tiny_model(family), hf_config_overrides={"router_aux_loss_coef": 0})
    assert getattr(load_config(policy), "router_aux_loss_coef", None) == expected
