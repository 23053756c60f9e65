"""The GPU benchmark's floors and verdicts, against values worked out by hand."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.floors import Rates, decode_floors, decode_step_floor
from benchmarks.gpu import Outcome, figures, megatron_figures
from benchmarks.gpu_workloads import SHAPES, WORKLOADS
from benchmarks.sides import Decoding

H100 = Rates("an H100", copy=3e12, matrix=8e14, number_bytes=2)
# A layer has 2048 × (2 × 2048 + 2 × 1024 + 3 × 6144) = 50,331,648 weights, so 28 layers and a head of 151,936 × 2048
# have 1,720,451,072. A token's keys and values take 28 × 2 × 1024 × 2 = 114,688 bytes.
QWEN3 = SHAPES["Qwen3-1.7B"]
READING_S, CACHED_TOKEN_S = 1.146967e-3, 3.822933e-8


@pytest.mark.parametrize(("samples", "expected_ms"), [(128, 1.146967 + 3.822933), (512, 2.202177 + 3.822933)])
def test_a_floor_is_the_larger_of_reading_and_multiplying_plus_the_cache(samples, expected_ms):
    assert 1e3 * decode_step_floor(QWEN3, H100, samples, 100_000) == pytest.approx(expected_ms, rel=1e-6)


@pytest.mark.parametrize(("name", "billions"), [("Qwen2.5-1.5B", 1.54), ("Qwen3-1.7B", 1.72), ("Qwen3-8B", 8.19)])
def test_a_floor_reads_the_matrices_of_transformers_model(name, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    matrices = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert decode_step_floor(SHAPES[name], Rates("", copy=1, matrix=1e9, number_bytes=1), 1, 0) == matrices
    assert round(model.num_parameters() / 1e9, 2) == billions


def test_shared_tokens_count_once_and_only_while_a_sample_needs_them():
    floors = decode_floors(QWEN3, H100, prompts=[[7, 8, 1, 5], [7, 8, 2, 5, 6]], lengths=[[4, 3], [2, 1]])
    # Step 1 has three samples, with 7 distinct prompt tokens and one token each. Then the second prompt is done with.
    assert [(floor - READING_S) / CACHED_TOKEN_S for floor in floors] == pytest.approx([10, 4 + 4, 4 + 3], abs=0.05)


def outcome(seconds, **rest):
    """A slow first step, and then one of `seconds`, of which training takes half and has a floor of 1 s."""
    step = {"flops": 8e14, "peak": 1e9, "loss": 1.0, "new_tokens": 3, "prob_error": 1.01}
    return Outcome([step | {"seconds": own, "training": own / 2} for own in (100, seconds)], **rest)


def verdicts(workload, ours, trl, first_step_s=20, has_liger=True):
    outcomes = {"ours": ours, "TRL": trl, "ours again": Outcome(first_step_s=first_step_s)}
    rows = figures(WORKLOADS[workload], outcomes, H100, has_liger)
    return [(shown.partition(" (")[0], met) for _, shown, aim, met in rows if aim]


def test_each_figure_is_judged_by_its_aim():
    def ours(decoding_s):
        return outcome(2, first_step_s=90, decoding=Decoding(decoding_s, [[1, 2]], [[3]]))

    met = [("5.00×", True), ("1.74×", True), ("1.0100", True), ("20 s", True)]
    missed = [("5.00×", False), ("2.18×", False), ("1.0100", True), ("31 s", False)]
    assert verdicts("tail", ours(4e-3), outcome(10)) == met
    assert verdicts("context", ours(5e-3), outcome(10), first_step_s=31) == missed
    assert verdicts("sft", outcome(4), outcome(6))[:2] == [("1.50×", True), ("50%", True)]
    assert [verdicts("lora", outcome(5), outcome(theirs))[0] for theirs in (6, 5.5)] == [
        ("1.20×", True),
        ("1.10×", False),
    ]
    assert verdicts("sft", outcome(5), outcome(6))[:2] == [("1.20×", False), ("40%", False)]


def test_megatron_is_judged_against_itself_without_fusions():
    outcomes = {
        "Automodel": Outcome(failure="ran out of time"),
        "Megatron": outcome(4),
        "Megatron, unfused": outcome(5),
    }
    assert [(shown, met) for _, shown, _, met in megatron_figures(outcomes, H100)] == [
        ("ran out of time", None),
        ("2.00 s (MFU 50%, last loss 1.0000)", None),
        ("2.50 s (MFU 40%, last loss 1.0000)", None),
        ("1.25×", True),
    ]


def test_what_was_not_measured_meets_no_aim():
    assert verdicts("math", Outcome(failure="ran out of time"), outcome(10)) == [("not measured", None)] * 4
    without_liger = verdicts("sft", outcome(4), outcome(60), has_liger=False)
    assert without_liger[0] == ("not measured: Liger is not installed", None)
