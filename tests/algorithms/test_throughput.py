import gzip
import json
from pathlib import Path

import pytest

from tests.algorithms.test_relatives import recipe


def test_chosen_steps_are_profiled_and_every_step_logs_its_throughput(command, tiny_model):
    profile = "logger.profile={steps: [2], memory: true, peak_tflops: 1e-3}"
    result = command("grpo", recipe(tiny_model("qwen3"), steps=3), profile)
    (trace,) = Path().glob("**/profile/*")
    assert trace.name == "step2_training_rank0.trace.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert {"aten::_fused_adamw_", "[memory]"} <= {event["name"] for event in events}

    line, tokens = result.lines("metrics")[2], sum(len(s["token_ids"]) for s in result.lines("train_data_step3"))
    rate, seconds = line["timing/throughput/tokens_per_second"], line["timing/train/total_step_time"]
    assert rate * seconds == pytest.approx(tokens)
    flops = line["timing/throughput/mfu"] * 1e9 * line["timing/train/policy_training"]
    assert flops == pytest.approx(round(flops), abs=1e-3) and flops > tokens


def test_a_profile_that_needs_cuda_is_refused_on_a_cpu(command, tiny_model):
    result = command("grpo", recipe(tiny_model("qwen3")), "logger.profile={steps: [1], trace: nsight}")
    assert result.status == 2 and "logger.profile.trace=nsight records nothing without CUDA" in result.err


@pytest.mark.gpu
def test_a_snapshot_of_cudas_allocator_is_written(command, tiny_model):
    overrides = "cluster.device=cuda", "policy.generation.backend=builtin", "logger.profile={steps: [1], memory: true}"
    command("grpo", recipe(tiny_model("qwen3"), steps=1), *overrides)
    assert next(Path().glob("**/profile/step1_training_rank0.memory.pickle")).stat().st_size
