"""Compiled layers, flex attention and the fused head, against plain transformers. See `fast` for what a CPU runs."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.kernels.attention import tree_mask
from nemo_rl.kernels.compile_cache import keep_compiled_code
from nemo_rl.metrics import values
from nemo_rl.models.loading import load_config
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.training import memory_estimate
from nemo_rl.training.compiled import layers as compiled_layers
from nemo_rl.training.compiled import trial
from nemo_rl.training.heads import fused
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.models import test_frozen
from tests.training import fast, layouts, oracle, test_vision, trees
from tests.training.test_parity import assert_parity

nightly = pytest.mark.nightly
# Rows of several numbers of blocks, of which one has a shared prompt that crosses a block's edge.
GROUPS = [(9, [5, 380]), (3, [8, 2, 7]), (140, [100, 200, 150])]
RECOMPUTED = {"activation_checkpointing": True}
LORA = {"lora_cfg": {"enabled": True, "dim": layouts.RANK, "alpha": layouts.ALPHA}}


@pytest.fixture(scope="module")
def two_workers():
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=300)) as cluster:
        yield cluster.training


def check(folder, workers, cfg, graphs, layers=True):
    """The loss, gradients and log-probs are transformers', and all compiling was done before the first step."""
    on_cpu = workers.create(fast.OnCpu)
    try:
        policy = oracle.policy_config(folder, sequence_packing={"train_mb_tokens": 600}, dtensor_cfg=cfg)
        trainer = build_trainer(policy, workers, random_adapters=True)
        compiled = on_cpu.call("graphs")
        assert [len(own) for own in compiled] == [graphs] * workers.size
        assert all(text.count("higher_order.flex_attention(") == 1 for own in compiled for text in own)
        assert all(("linear(" in text or "addmm(" in text) == layers for own in compiled for text in own)

        model = tiny.plain(folder)
        batch, before = oracle.grpo_batch(model, GROUPS), tiny.plain(folder)
        if "lora_cfg" in cfg:
            oracle.add_lora(model, oracle.gathered(trainer, "masters"), layouts.ALPHA / layouts.RANK)
        expected, calls = oracle.loss(model, batch), on_cpu.call("calls")
        assert values(trainer.backward(batch, oracle.grpo_loss()))["loss"] == pytest.approx(expected.item(), rel=1e-5)
        error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
        assert error < layouts.TOLERANCE, name
        assert all(now > then for now, then in zip(on_cpu.call("calls"), calls, strict=True))

        pairs = [(trainer, model), *([(trainer.reference(), before)] if "lora_cfg" in cfg else [])]
        for ours, plain in pairs:
            for own in (batch, oracle.sample_batch([(1, [1])])):  # two tokens, and fillers on any other rank
                inferred = ours.infer(own, TokenLogprobs())["logprobs"]
                torch.testing.assert_close(inferred, oracle.logprobs(plain, own).detach(), atol=1e-5, rtol=0)
        assert on_cpu.call("graphs") == compiled
    finally:
        on_cpu.call("close")


# A kind of layer has one graph with a gradient and one without, and under LoRA one more for the reference.
@nightly
@pytest.mark.parametrize(
    ("family", "cfg", "graphs"),
    [
        ("qwen3", RECOMPUTED, 2),
        ("qwen2", LORA, 3),
        ("llama", {}, 2),
        ("gemma2", {}, 4),
        ("gemma3", RECOMPUTED, 4),
        ("gpt2", {}, 2),
    ],
)
def test_on_one_worker_each_familys_layer_compiles_once(tiny_model, family, cfg, graphs):
    folder = tiny_model(family, head_dim=16, hidden_size=64 if family == "gpt2" else 32)
    check(folder, LocalGroup("cpu"), cfg, graphs)


@pytest.mark.parametrize(
    ("family", "cfg", "graphs"),
    [
        pytest.param("llama", LORA, 3, id="FSDP, LoRA", marks=nightly),
        pytest.param("qwen2", layouts.SP, 2, id="TP+SP"),
        pytest.param("llama", layouts.RING, 2, id="CP ring"),
        pytest.param("qwen3", layouts.ULYSSES, 2, id="CP Ulysses", marks=nightly),
        pytest.param("qwen3", RECOMPUTED, 2, id="FSDP, recomputed"),
        pytest.param("gemma3", layouts.TP | LORA, 6, id="TP, one KV head, LoRA", marks=nightly),
        pytest.param("gemma2", layouts.RING | RECOMPUTED, 4, id="CP ring, windows, recomputed", marks=nightly),
        pytest.param("qwen3", layouts.PP, 2, id="PP", marks=nightly),
    ],
)
def test_a_layer_compiles_as_one_graph_once_for_all_lengths(two_workers, tiny_model, family, cfg, graphs):
    check(tiny_model(family, head_dim=16), two_workers, cfg, graphs)


@nightly
@pytest.mark.parametrize(
    ("family", "cfg", "graphs", "said"),
    [
        ("qwen3_moe", {}, 2, "mixture of experts"),
        ("gemma4", {}, 4, "hand keys and values"),
        ("llama", {"enable_compile": False}, 2, ""),
    ],
)
def test_layers_that_are_not_compiled_still_attend_in_one_call(tiny_model, caplog, family, cfg, graphs, said):
    changes = {"global_head_dim": 32} if family == "gemma4" else {}
    with caplog.at_level(logging.INFO):
        check(tiny_model(family, head_dim=16, **changes), LocalGroup("cpu"), cfg, graphs, layers=False)
    assert not said or caplog.text.count(said) == 1


@nightly
def test_the_attention_layers_of_a_hybrid_model_are_compiled(tiny_model, caplog):
    with fast.OnCpu() as on_cpu, caplog.at_level(logging.INFO):
        assert_parity(tiny_model("qwen3_5", head_dim=16))
    assert sum("linear(" in text for text in on_cpu.graphs()) == 2
    assert caplog.text.count("linear attention runs on each sample") == 1
    assert "In a trial" not in caplog.text


@nightly
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_images_that_attend_both_ways_or_have_positions_on_several_axes(
    tiny_vlm, tmp_path, monkeypatch, caplog, family
):
    monkeypatch.setattr(trial, "SMALLEST_HEAD", 8)  # only Triton has that limit
    with fast.OnCpu() as on_cpu:
        test_vision.assert_parity(family, tiny_vlm(family), LocalGroup("cpu"), tmp_path, {})
    assert on_cpu.graphs() and all("linear(" in text for text in on_cpu.graphs())
    assert "In a trial" not in caplog.text


@nightly
def test_flex_attention_takes_trees(tiny_model):
    with fast.OnCpu() as on_cpu:
        trainer = build_trainer(
            oracle.policy_config(tiny_model(), dtensor_cfg={"enable_compile": False}), LocalGroup("cpu")
        )
        before = on_cpu.calls()
        trees.assert_equals_separate_calls(trainer, tiny.plain(tiny_model()))
        assert on_cpu.calls() > before


def test_the_frozen_reference_is_compiled_too(tiny_model):
    folder, batch = tiny_model("qwen3", head_dim=16), oracle.sample_batch(GROUPS)
    with fast.OnCpu() as on_cpu:
        reference = build_trainer(oracle.policy_config(folder, precision="bfloat16"), LocalGroup("cpu")).reference()
        graphs, calls = on_cpu.graphs(), on_cpu.calls()
        inferred = reference.infer(batch, TokenLogprobs())["logprobs"]
        assert (on_cpu.graphs(), on_cpu.calls()) == (graphs, calls + 2)
    assert (inferred - oracle.logprobs(tiny.plain(folder), batch)).abs().mean() < 0.02


@nightly
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("family", "size", "architecture", "shared_kib", "base"),
    [
        ("qwen3", 128, 80, 163, None),
        ("qwen2", 128, 90, 227, None),
        ("llama", 64, 100, 227, None),
        ("gemma2", 256, 90, 227, None),
        ("qwen3", 128, 90, 227, "nf4"),
    ],
)
def test_inductor_builds_the_layer_for_each_gpu(tiny_model, family, size, architecture, shared_kib, base):
    """It adds no condition on the length that an input could break, and keeps no more than the estimate allows for."""
    folder = tiny_model(family, head_dim=size, hidden_size=4 * size, intermediate_size=12 * size)
    command = [sys.executable, "-m", "tests.training.for_cuda", str(architecture), folder, *filter(None, [base])]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-3000:]
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["layers"] == 2, result.stderr[-3000:]
    assert any("tem_fused" in name and "flex_attention_backward" in name for name, _ in found["shared"])
    assert max(used for _, used in found["shared"]) <= shared_kib << 10
    harmless = re.compile(r"Eq\(s\d+, s\d+\)|s\d+ >= 128|.* <= 2147483647")
    assert [guard for guard in found["guards"] if not harmless.fullmatch(guard)] == []

    policy = oracle.policy_config(folder, dtensor_cfg={"lora_cfg": {"enabled": bool(base), "base_precision": base}})
    arguments = policy, load_config(policy), 1, torch.bfloat16, 1
    trained, inferred = (
        memory_estimate.estimate(*arguments, reference=False, on_gpus=True, gradient=g) for g in (True, False)
    )
    per_layer = (trained["activations"] - inferred["activations"]) / 2
    assert max(found["saved"]) <= per_layer < 1.5 * min(found["saved"])


@nightly
@pytest.mark.parametrize("base", ["bfloat16", "nf4"])
def test_a_compiled_layer_on_a_narrow_base_saves_no_converted_weight(tiny_model, caplog, base):
    folder, saved = tiny_model("qwen2", head_dim=16), []
    with fast.OnCpu() as on_cpu:
        trainer = test_frozen.trainer_of(folder, base)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            trainer.backward(oracle.sample_batch(), oracle.NLLLoss())
        test_frozen.assert_gradients(trainer, folder, base)
        assert [text.count("nemo_rl.frozen_linear") for text in on_cpu.graphs()] == [7] * 3
    assert "In a trial" not in caplog.text
    assert saved and not [x for x in saved if x.dtype == torch.float32 and sorted(x.shape) == [32, 48]]


@nightly
def test_layers_under_fsdp_share_their_graphs_though_it_leaves_their_frozen_weights_alone(tiny_model, caplog):
    with fast.OnCpu() as on_cpu:
        trainer = test_frozen.trainer_of(tiny_model("qwen3", head_dim=16), "nf4", precision="bfloat16")
        trainer.train(batch := oracle.sample_batch(), oracle.NLLLoss())
        for model in (trainer, trainer.reference()):
            model.infer(batch, TokenLogprobs())
        assert len(on_cpu.graphs()) == 3 and "In a trial" not in caplog.text


def test_compiled_code_is_cached_in_our_folder_unless_the_user_has_chosen_one(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for given, expected in [(default_cache_dir(), tmp_path / "nemo_rl/inductor"), (tmp_path / "own",) * 2]:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(given))
        keep_compiled_code()
        assert cache_dir() == str(expected)


def _raises(*_):
    raise RuntimeError("no compiler")


def test_fast_paths_that_fail_or_differ_are_announced_and_left(tiny_model, monkeypatch, caplog):
    """The layers cannot be compiled, flex attention lets samples see each other, and the head has a wrong gradient."""
    seen_by = tree_mask._seen_by
    monkeypatch.setattr(compiled_layers, "run_compiled", _raises)
    monkeypatch.setattr(tree_mask, "_seen_by", lambda *args: (seen_by(*args)[0], torch.full((args[1],), args[1])))
    monkeypatch.setattr(fast, "gradient_", lambda raw, *_: raw)
    with fast.OnCpu():
        assert_parity(tiny_model(head_dim=16), dtensor_cfg={"cpu_offload": True})  # which puts one worker under FSDP
    head, layers, attention = (record.getMessage() for record in caplog.records if "In a trial" in record.getMessage())
    assert "fused head gave a result that is off" in head and "use_fused_linear_logprobs=false" in head
    assert "compiled layers failed with RuntimeError: no compiler" in layers and "enable_compile=false" in layers
    assert "flex attention gave a result that is off" in attention and "use_flex_attention=false" in attention


class _FailsOnOneRank(fast.OnCpu):
    """Rank 0 passes every trial, without the time that running one takes, and rank 1 fails them."""

    def __init__(self, rank):
        super().__init__()
        patch = self.enter_context(pytest.MonkeyPatch.context())
        for module in (trial, fused):
            patch.setattr(module, "proves_itself", lambda *_: rank.index == 0)


def test_a_fast_path_that_fails_on_one_rank_is_left_on_all(two_workers, tiny_model):
    folder, on_cpu = tiny_model(head_dim=16), two_workers.create(_FailsOnOneRank)
    try:
        trainer = build_trainer(oracle.policy_config(folder, dtensor_cfg=layouts.TP), two_workers)
        batch = oracle.sample_batch()
        inferred = trainer.infer(batch, TokenLogprobs())["logprobs"]
        torch.testing.assert_close(inferred, oracle.logprobs(tiny.plain(folder), batch).detach(), atol=1e-5, rtol=0)
        assert on_cpu.call("graphs") == [[], []]
    finally:
        on_cpu.call("close")


def test_the_keys_turn_the_fast_paths_off(tiny_model, monkeypatch):
    monkeypatch.setattr(fused, "token_logprobs", _raises)
    monkeypatch.setattr(fused, "passes_trial", _raises)
    with fast.OnCpu() as on_cpu:
        off = {"use_fused_linear_logprobs": False, "dtensor_cfg": {"use_flex_attention": False}}
        assert_parity(tiny_model(head_dim=16), **off)
    assert on_cpu.graphs() == []


def test_a_model_and_a_head_that_cannot_take_a_fast_path_say_so_once(tiny_model, caplog):
    with fast.OnCpu(), caplog.at_level(logging.INFO):
        trainer = build_trainer(oracle.policy_config(tiny_model()), LocalGroup("cpu"))
        for _ in range(2):
            trainer.infer(oracle.sample_batch(), TokenLogprobs(top_k=5))
    assert caplog.text.count("its heads are smaller than 16") == caplog.text.count("their head is not fused") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_moe"])
def test_cuda_takes_the_fast_paths_and_equals_plain_transformers(tiny_model, caplog, family):
    assert_parity(tiny_model(family, **tiny.WIDE), GROUPS, "cuda")
    assert "In a trial" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("cfg", [{}, RECOMPUTED | LORA], ids=["whole", "LoRA, recomputed"])
def test_on_cuda_in_bf16_no_length_compiles_anything_and_the_host_waits_once(tiny_model, cfg):
    folder = tiny_model("qwen3", **tiny.WIDE)
    trainer = build_trainer(oracle.policy_config(folder, precision="bfloat16", dtensor_cfg=cfg), LocalGroup("cuda"))
    forward, model = trainer.remote.local.forward, tiny.plain(folder)
    assert forward.flex and forward.fused_head and len(forward.compiled) == 2
    for groups in ([(1, [1])], GROUPS, GROUPS * 20):
        batch = oracle.grpo_batch(model, groups)
        with torch.compiler.set_stance("fail_on_recompile"):
            trainer.backward(batch, oracle.grpo_loss())  # Inductor tunes its kernels, and the budget is chosen
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.backward(batch, oracle.grpo_loss())
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1
    if not cfg:
        expected = oracle.gradients(model, oracle.loss(model, batch))
        assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)[0] < 0.1
