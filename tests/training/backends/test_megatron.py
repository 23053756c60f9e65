"""Real Megatron workers on gloo. `tools/layout_table.py --megatron` runs the whole matrix."""

import logging
import re
from contextlib import ExitStack, nullcontext

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from nemo_rl.cli.main import main
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import TinyRun
from tests.checkpoints.test_weights_only import assert_takes_a_first_step
from tests.training import deepseek, hybrid, megatron, oracle, trees
from tests.training.backends import probes, speed_probes
from tests.training.megatron import Case
from tools import kill_and_resume

pytestmark = pytest.mark.mcore
nightly, gpu = pytest.mark.nightly, pytest.mark.gpu
KEY = "policy.megatron_cfg"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}

# Between them: every technique, family and algorithm.
COVERING = [
    Case("llama", "DP 2", "sft"),
    Case("qwen3", "TP 2"),
    Case("gemma3", "TP 2+SP"),
    Case("qwen3", "PP 2", "dpo"),
    Case("llama", "CP 2"),
    Case("qwen3_moe", "EP 2"),
    Case("qwen2", "PP 2, recomputed", "rm"),
    Case("gemma3", "TP 2+SP", "dpo", lora=True),
]


@pytest.fixture(scope="module")
def clusters():
    """`clusters(n)` is a cluster of n workers, which is kept until another is asked for: the import is slow."""
    held = {}
    with ExitStack() as stack:

        def cluster(size, device="cpu"):
            if (size, device) not in held:
                held.clear()
                stack.close()
                config = ClusterConfig(device=device, gpus_per_node=size, hang_timeout_s=300)
                held[size, device] = stack.enter_context(start_cluster(config, None, "mcore"))
            return held[size, device]

        yield cluster


@pytest.fixture
def make(clusters):
    def make(folder, layout, lora=False, cfg=None, **changes):
        policy = megatron.policy_of(folder, layout, lora, cfg, **changes)
        return build_trainer(policy, clusters(megatron.LAYOUTS[layout][0]).training)

    return make


def test_a_tree_gives_the_loss_and_gradients_of_its_separate_calls(make, tiny_model):
    trees.assert_equals_separate_calls(make(tiny_model("gemma3"), "CP 2"), tiny.plain(tiny_model("gemma3")))


def assert_case(case, folder, workers):
    gradient, name, steps = megatron.measure(case, folder, workers)
    assert gradient < megatron.TOLERANCE, name
    assert steps < megatron.TOLERANCE


def assert_gradients(trainer, model, batch):
    expected = oracle.sft_loss(model, batch)
    assert values(trainer.backward(batch, NLLLoss()))["loss"] == pytest.approx(expected.item(), rel=1e-5)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < 1e-5, name


@pytest.mark.parametrize("case", COVERING, ids=str)
def test_a_layout_gives_automodels_numbers(clusters, tiny_model, case):
    assert case in megatron.matrix()
    assert_case(case, tiny_model(case.family), clusters(case.workers).training)


def test_latent_attention_and_mtp_layers_equal_transformers(make, tmp_path):
    """`test_megatron_deepseek.py` has the other families, layouts and options."""
    folder = deepseek.save(tmp_path, "deepseek", mtp_layers=2)
    deepseek.assert_trains_mtp(make, folder, "TP 2+SP", {"mtp_num_layers": 2}, deepseek.SMALL)


@pytest.mark.parametrize("name", ["gpt-oss", "nano"])
def test_attention_sinks_and_mamba_layers_equal_transformers(make, tmp_path, name):
    """`test_megatron_hybrid.py` has the other layouts and options."""
    folder = hybrid.save(tmp_path, name)
    deepseek.assert_equals_transformers(make(folder, "TP 2+SP", **deepseek.SMALL), folder)


def stored(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "layout", "precision"),
    [
        ("llama", "TP 2", "float32"),
        ("qwen2", "TP 2", "bfloat16"),
        ("qwen3", "PP 2", "float32"),
        ("gemma3", "TP 2", "float32"),
        ("qwen3_moe", "EP 2", "bfloat16"),
        ("qwen3", "DP 2", "bfloat16"),
    ],
)
def test_hugging_face_to_megatron_and_back_keeps_every_bit(make, tmp_path, family, layout, precision):
    """The vocabulary is odd, so TP pads it. Qwen2, Qwen3 and Gemma have tied embeddings."""
    model = tiny.plain(tiny.save(tmp_path / "in", family))
    model.model.norm.weight.data[0] = -0.0
    model.save_pretrained(tmp_path / "in")
    make(str(tmp_path / "in"), layout, cfg={"freeze_moe_router": True}, precision=precision).export(tmp_path / "out")
    ours, expected = (
        {name: (value.shape, value.numpy().tobytes()) for name, value in stored(tmp_path / side).items()}
        for side in ("out", "in")
    )
    assert ours == expected


@pytest.mark.parametrize(("family", "layout"), [("qwen2", "TP 2"), ("qwen3_moe", "EP 2")])
def test_the_bridges_own_export_reads_the_imported_model_as_the_original(make, tiny_model, tmp_path, family, layout):
    folder = tiny.save(tmp_path, family)
    trainer = make(folder, layout)
    converted = trainer.workers.create(probes.with_bridge_export, trainer._spec).call("converted")[0]
    original = stored(tmp_path)
    torch.testing.assert_close({name: converted[name] for name in original}, original, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_scaling": LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 3.0}}),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}),
        ("qwen3", {"use_sliding_window": True, **tiny.WINDOWED}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
def test_a_models_own_rotation_window_and_routing_are_kept(make, tmp_path, family, changes):
    folder = tiny.save(tmp_path, family, **changes)
    assert_gradients(make(folder, "CP 2"), tiny.plain(folder), oracle.sample_batch())


@pytest.mark.parametrize(
    ("family", "layout", "cfg"),
    [
        ("qwen3", "PP 2", {"num_layers_in_first_pipeline_stage": 1}),
        ("llama", "PP 2, recomputed", {"num_layers_in_last_pipeline_stage": 1, "recompute_granularity": "selective"}),
        (
            "llama",
            "TP 2+SP",
            megatron.RECOMPUTED | {"recompute_granularity": "selective", "recompute_modules": ["mlp"]},
        ),
        ("qwen3_moe", "EP 2", {"moe_router_dtype": "fp64"}),
        ("qwen3_moe", "TP 2+SP", {"optimizer": {"use_distributed_optimizer": False}}),
    ],
)
def test_settings_that_save_memory_or_time_change_no_gradient(make, tiny_model, family, layout, cfg):
    folder = tiny_model(family, num_hidden_layers=3)
    trainer = make(folder, layout, cfg=cfg, sequence_packing={"train_mb_tokens": 31})
    assert_gradients(trainer, tiny.plain(folder), oracle.sample_batch())


@pytest.mark.parametrize("distributed", [True, False])
def test_megatrons_optimizer_and_scheduler_do_what_their_keys_say(make, tiny_model, distributed):
    adam = {"lr": 1e-2, "min_lr": 1e-3, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-4, "clip_grad": 0.3}
    cfg = {
        "optimizer": adam | {"weight_decay": 2.0, "use_distributed_optimizer": distributed},
        "scheduler": {"lr_warmup_iters": 2, "lr_warmup_init": 2e-3, "lr_decay_style": "cosine", "lr_decay_iters": 5},
    }
    trainer, model = make(tiny_model("qwen3"), "DP 2", cfg=cfg), tiny.plain(tiny_model("qwen3"))
    batch = oracle.sample_batch()
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 2.0 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-4)
    for lr in (2e-3, 6e-3, 1e-2, 1e-3 + 9e-3 * 0.75, 1e-3 + 9e-3 * 0.25, 1e-3, 1e-3):
        assert values(trainer.train(batch, NLLLoss()))["lr"] == pytest.approx(lr)
        optimizer.zero_grad()
        oracle.sft_loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    assert oracle.worst_error(oracle.gathered(trainer, "masters"), dict(model.named_parameters()))[0] < 1e-5


@pytest.fixture
def patched(clusters):
    """`patched(probe)` puts one of `speed_probes` in force on the workers, until the test ends."""
    with ExitStack() as stack:

        def patch(probe, workers=2):
            remote = clusters(workers).training.create(probe)
            stack.callback(remote.call, "close")
            return remote

        yield patch


def overlap(reduce=True, gather=True):
    return {"distributed_data_parallel_config": {"overlap_grad_reduce": reduce, "overlap_param_gather": gather}}


def life_of(trainer, model, folder):
    """Read the weights in each way that a run does, each time right after an update, and return all that was seen."""
    batch, loss, seen = oracle.grpo_batch(model), oracle.grpo_loss(kl=0), {}
    uneven = oracle.grpo_batch(model, [(20, [11]), (3, [2, 4]), (9, [9])])  # one worker ends with a dummy
    partly, idle = oracle.grpo_batch(model), oracle.grpo_batch(model)
    partly.samples["advantages"][:7] = idle.samples["advantages"][:] = 0  # these get only a forward pass
    reference = trainer.reference()
    for name, own, read in [
        ("log-probs", batch, lambda: trainer.infer(batch, loss.head)),
        ("refit", uneven, lambda: oracle.gathered(trainer, "refit")),
        ("reference", partly, lambda: reference.infer(batch, loss.head)),
        ("offload", idle, lambda: trainer.weights().offload(keep_weights=False)),
        ("save", batch, lambda: bool(trainer.save(folder)())),
        ("load", uneven, lambda: trainer.load(folder, 5)),
        ("gradients", batch, lambda: trainer.backward(uneven, loss) and oracle.gathered(trainer, "gradients")),
        ("export", partly, lambda: oracle.gathered(trainer, "export")),
    ]:
        seen[name] = values(trainer.train(own, loss))["loss"], read()
    return seen


@pytest.mark.parametrize(
    ("family", "layout", "cfg", "precision"),
    [
        ("llama", "DP 2", overlap(), "bfloat16"),
        ("qwen3", "DP 2", overlap() | megatron.RECOMPUTED | {"peft": {"enabled": True}}, "float32"),
        pytest.param(
            "qwen3_moe", "EP 2", overlap() | {"moe_router_load_balancing_type": "aux_loss"}, "float32", marks=nightly
        ),
        pytest.param("gemma3", "CP 2", overlap(reduce=False), "float32", marks=nightly),
        pytest.param(
            "llama", "DP 2", overlap() | {"optimizer": {"use_distributed_optimizer": False}}, "float32", marks=nightly
        ),
        pytest.param("qwen3", "DP×PP", overlap(), "float32", marks=nightly),
        pytest.param("qwen3", "TP+SP×CP, recomputed", overlap(), "float32", marks=nightly),
    ],
    ids=str,
)
def test_overlapped_collectives_change_no_bit(make, patched, tiny_model, tmp_path, family, layout, cfg, precision):
    patched(speed_probes.SlowNetwork, megatron.LAYOUTS[layout][0])
    folder, seen = tiny_model(family), []
    changes = {"sequence_packing": {"train_mb_tokens": 20}, "max_grad_norm": None, "precision": precision}
    for name, own in {"on": cfg, "off": cfg | overlap(False, False)}.items():
        trainer = make(folder, layout, cfg=own, optimizer={"kwargs": {"lr": 1e-3}}, **changes)
        seen.append(life_of(trainer, tiny.plain(folder), tmp_path / name))
    torch.testing.assert_close(*seen, atol=0, rtol=0)


def test_collectives_overlap_the_first_forward_and_the_last_backward_pass(make, patched, tiny_model):
    network, model, loss = patched(speed_probes.SlowNetwork), tiny.plain(tiny_model()), NLLLoss()
    cfg = overlap() | {"optimizer": {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}}
    trainer, batch = (
        make(tiny_model(), "DP 2", cfg=cfg, sequence_packing={"train_mb_tokens": 31}),
        oracle.sample_batch(),
    )
    expected = oracle.gradients(model, oracle.sft_loss(model, batch))

    trainer.gradient_sum(loss).add(batch, last=True)  # a step that is given up
    assert all(re.fullmatch("L+r+", events) for events in network.call("events"))
    for known_last, order in [(True, "L+r{5,}"), (False, "L+R{5,}")]:
        gradient = trainer.gradient_sum(loss)
        gradient.add(batch.select(list(range(3))))
        gradient.add(batch.select(list(range(3, len(batch)))), last=known_last)
        gradient.finish()
        assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)[0] < 1e-5
        assert all(re.fullmatch(order, events) for events in network.call("events"))
    trainer.remote.call("step")
    trainer.train(batch, loss)
    assert all(re.fullmatch("g+Lg+Lg+L+r+", events) for events in network.call("events"))


FUSIONS = ("apply_rope_fusion", "bias_activation_fusion", "moe_grouped_gemm", "gradient_accumulation_fusion")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "EP 2"),
        pytest.param("gemma3", "TP 2+SP", marks=nightly),
    ],
)
def test_megatron_takes_flex_attention_the_fused_head_and_its_fusions(
    make, patched, tiny_model, caplog, family, layout
):
    cuda, folder, batch = patched(speed_probes.AsOnCuda), tiny_model(family, head_dim=16), oracle.sample_batch()
    off = dict.fromkeys(FUSIONS, False) | {"attention_backend": "unfused"}
    for cfg, paths in [({}, {"flex attention", "fused head", "rope", "activation"}), (off, {"fused head"})]:
        trainer = make(folder, layout, cfg=cfg, sequence_packing={"train_mb_tokens": 31})
        graphs, _ = cuda.call("graphs"), cuda.call("taken")  # of the trials
        assert_gradients(trainer, tiny.plain(folder), batch)
        assert cuda.call("taken")[-1] == paths, caplog.text
        assert len(cuda.call("graphs")[-1]) <= len(graphs[-1]) + 2  # the rotation's, with a gradient and without
    assert "flex_attention" in "".join(graphs[-1]) and "In a trial" not in caplog.text


@nightly
@pytest.mark.parametrize("name", ["deepseek", "glm-4.5"])
def test_latent_attention_shared_experts_and_mtp_take_the_fast_paths(make, patched, tmp_path, caplog, name):
    cuda, network = patched(speed_probes.AsOnCuda), patched(speed_probes.SlowNetwork)
    cfg = overlap() | megatron.RECOMPUTED | {"moe_shared_expert_overlap": True}
    cfg |= {"mtp_num_layers": 2, "mtp_use_repeated_layer": True}  # so some weights get two gradients in a pass
    deepseek.assert_trains_mtp(make, deepseek.save(tmp_path, name, mtp_layers=1), "EP 2", cfg, deepseek.SMALL)
    assert cuda.call("taken")[0] == {"flex attention", "fused head", "rope", "activation", "shared experts"}
    assert "In a trial" not in caplog.text
    assert all("r" in events and "R" not in events for events in network.call("events"))


@nightly
@pytest.mark.parametrize(("name", "paths"), [("nano", {"flex attention", "shared experts"}), ("gpt-oss", {"rope"})])
def test_mamba_layers_and_sinks_take_the_fast_paths_that_suit_them(make, patched, tmp_path, name, paths):
    cuda, folder = patched(speed_probes.AsOnCuda), hybrid.save(tmp_path, name)
    trainer = make(folder, "EP 2", cfg=overlap() | {"moe_shared_expert_overlap": True}, **deepseek.SMALL)
    cuda.call("taken")  # by the trials
    deepseek.assert_equals_transformers(trainer, folder)
    assert cuda.call("taken")[0] == paths | {"fused head"}


@nightly
@pytest.mark.parametrize(
    ("name", "layout", "activation"),
    [
        ("qwen3_moe", "EP 2", "bias_swiglu"),
        ("deepseek", "EP 2", "bias_swiglu"),
        ("glm-4.7-flash", "EP 2", "bias_swiglu"),
        ("gpt-oss", "EP 2", "bias_quick_geglu"),
        ("super", "EP 2", "squared_relu"),
        ("glm-4.5", "TP 2+SP", "bias_swiglu"),
        ("gpt-oss", "TP 2+SP", "bias_quick_geglu"),
    ],
)
def test_grouped_experts_and_their_fused_activations_equal_transformers(
    make, patched, tmp_path, name, layout, activation
):
    cuda = patched(speed_probes.WithGroupedExperts)
    save = deepseek.save if name in deepseek.MODELS else hybrid.save if name in hybrid.MODELS else tiny.save
    cfg = {"attention_backend": "unfused", "apply_rope_fusion": False, "moe_router_dtype": "fp64"}
    trainer = make(folder := save(tmp_path, name), layout, cfg=cfg, use_fused_linear_logprobs=False, **deepseek.SMALL)
    deepseek.assert_equals_transformers(trainer, folder)
    torch.testing.assert_close(oracle.gathered(trainer, "refit"), tiny.plain(folder).state_dict(), atol=0, rtol=0)
    assert f"grouped {activation}" in cuda.call("taken")[0]


def test_what_a_recipe_asks_for_in_vain_is_announced_once(make, tiny_model, caplog):
    with caplog.at_level(logging.INFO):
        make(tiny_model("qwen3_moe"), "DP 2").reference()
        make(tiny_model("qwen3_moe"), "PP 2", cfg=dict.fromkeys(FUSIONS, True) | overlap()).reference()
    assert [line for line in caplog.messages if "runs without" in line] == [
        f"{KEY} runs without apply_rope_fusion, bias_activation_fusion, gradient_accumulation_fusion, "
        "moe_grouped_gemm: the workers have no CUDA device.",
        f"{KEY} runs without overlap_grad_reduce, overlap_param_gather: no two workers hold the same weights.",
    ]


@pytest.mark.parametrize(
    ("family", "layout", "precision", "optimizer", "fraction"),
    [
        ("qwen3", "DP 2", "bfloat16", {}, 1.0),
        pytest.param("qwen3_moe", "EP 2", "float32", {}, 0.5, marks=nightly),
        pytest.param("qwen3", "PP 2", "bfloat16", {"use_distributed_optimizer": False}, 0.5, marks=nightly),
        pytest.param(
            "llama", "TP 2", "float32", {"optimizer": "sgd", "use_distributed_optimizer": False}, 1.0, marks=nightly
        ),
    ],
    ids=str,
)
def test_an_optimizer_on_the_host_takes_the_same_steps_and_shares_checkpoints(
    make, tiny_model, tmp_path, family, layout, precision, optimizer, fraction
):
    def build(**offload):
        settings = {"lr": 1e-2, "weight_decay": 0.5, "adam_beta2": 0.9, "adam_eps": 1e-4, "clip_grad": 0.3}
        cfg = overlap() | {"optimizer": settings | optimizer | offload, "scheduler": {"lr_warmup_iters": 3}}
        trainer = make(tiny_model(family), layout, cfg=cfg, precision=precision)
        trainer.remote = trainer.workers.create(speed_probes.with_sizes, trainer._spec)
        return trainer

    def two_steps(trainer):
        for _ in range(2):
            trainer.train(oracle.sample_batch(), NLLLoss())
            trainer.weights().offload(keep_weights=False)
        return oracle.gathered(trainer, "masters"), oracle.gathered(trainer, "refit")

    plain, offloaded = build(), build(optimizer_cpu_offload=True, optimizer_offload_fraction=fraction)
    torch.testing.assert_close(two_steps(offloaded), two_steps(plain), atol=0, rtol=0)
    for left, whole in zip(offloaded.remote.call("on_device"), plain.remote.call("on_device"), strict=True):
        assert (1 - fraction) / 4 * whole <= left <= (1 - fraction) * whole  # a shard moves whole

    offloaded.save(tmp_path)()
    expected = two_steps(plain)
    for resumed in (build(), build(optimizer_cpu_offload=True, optimizer_offload_fraction=fraction)):
        resumed.load(tmp_path, 2)
        torch.testing.assert_close(two_steps(resumed), expected, atol=0, rtol=0)


def test_fp8_copies_of_the_weights_follow_each_update_and_leave_with_the_weights(make, tiny_model):
    trainer, batch = make(tiny_model("qwen3"), "DP 2"), oracle.sample_batch()
    trainer.remote = trainer.workers.create(probes.with_weight_caches, trainer._spec)
    before = trainer.infer(batch, TokenLogprobs())["logprobs"]
    for _ in range(2):
        trainer.train(batch, NLLLoss())
    assert not trainer.infer(batch, TokenLogprobs())["logprobs"].equal(before)
    assert set(trainer.remote.call("stale")[0]) == {False}
    assert trainer.remote.call("copies") == [2, 2]
    trainer.weights().offload(keep_weights=True)
    assert trainer.remote.call("copies") == [0, 0]


@pytest.mark.parametrize("layout", ["EP 2", "PP 2, recomputed", "TP 2+SP", "CP 2"])
def test_router_replay_trains_with_the_experts_that_were_first_chosen(make, tiny_model, layout):
    model, batch = tiny.plain(tiny_model("qwen3_moe")), oracle.sample_batch()
    changes = {"router_replay": {"enabled": True}, "sequence_packing": {"train_mb_tokens": 40}}
    trainer = make(tiny_model("qwen3_moe"), layout, **changes)
    trainer.infer(batch, TokenLogprobs())
    ids, real = oracle.padded(batch)
    logits = torch.stack(model(ids, output_router_logits=True).router_logits, 1)[real.flatten()]
    assert torch.equal(batch.tokens["routed_experts"].long().sort().values, logits.topk(2).indices.sort().values)

    routes = batch.tokens["routed_experts"] = (batch.tokens["routed_experts"] + 1) % 4  # not what they would choose
    for index, layer in enumerate(model.model.layers):
        chosen = torch.zeros(real.numel(), 2, dtype=torch.long).index_put((real.flatten(),), routes[:, index].long())
        layer.mlp.gate.register_forward_hook(lambda _, x, y, at=chosen: (y[0], y[0].softmax(-1).gather(1, at), at))
    assert_gradients(trainer, model, batch)


@pytest.mark.parametrize(
    ("layout", "cfg", "changes"),
    [
        ("CP 2", {}, {}),
        pytest.param("EP 2", {}, {"share_prefixes": False}, marks=nightly),
        ("TP 2+SP", {"moe_router_dtype": "fp64"}, {}),
        pytest.param("DP 2", {}, {"sequence_packing": {"train_mb_tokens": 2048}}, marks=nightly),
        ("PP 2, recomputed", {}, {}),
        pytest.param(
            "PP 2, recomputed", {"recompute_granularity": "selective", "recompute_modules": ["moe"]}, {}, marks=nightly
        ),
    ],
    ids=str,
)
def test_the_balancing_loss_is_that_of_each_sample_alone(make, tiny_model, layout, cfg, changes):
    cfg = cfg | {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.3}
    trainer = make(tiny_model("qwen3_moe"), layout, cfg=cfg, **{"sequence_packing": {"train_mb_tokens": 31}} | changes)
    model = tiny.plain(tiny_model("qwen3_moe"))
    batch = oracle.grpo_batch(model)
    batch.samples["advantages"][:3] = 0  # a group that would otherwise skip the backward pass
    batch.rows("token_loss_mask")[-1].zero_()  # and a sample that does not count
    layers = [model(ids[None], output_router_logits=True).router_logits for ids in batch.rows("token_ids")[:-1]]
    # Transformers' function counts each of a token's two experts in full, and Megatron's as a half.
    losses = torch.stack([torch.stack([load_balancing_loss_func((x,), 4, 2) / 2 for x in own]) for own in layers])
    main = oracle.loss(model, batch, kl=0)

    metrics = values(trainer.backward(batch, oracle.grpo_loss(kl=0)))
    assert metrics["load_balancing_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(main.item(), rel=1e-5)
    expected = oracle.gradients(model, main + 0.3 * losses.sum(1).mean())
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < 1e-5, name


def test_an_adapter_on_one_stage_alone_is_trained(make, tiny_model):
    peft = {"enabled": True, "target_modules": ["*.layers.1.self_attention.linear_qkv"], "exclude_modules": ["k_proj"]}
    trainer = make(tiny_model(), "PP 2", cfg={"peft": peft}, optimizer={"kwargs": {"lr": 1e-2}})
    assert values(trainer.train(oracle.sample_batch(), NLLLoss()))["lr"] == 1e-2
    masters, model = oracle.gathered(trainer, "masters"), tiny.plain(tiny_model())
    adapted = {name.removesuffix(".lora_B") for name, value in masters.items() if "lora_B" in name and value.any()}
    assert adapted == {"model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.v_proj"}
    oracle.add_lora(model, masters, 4)
    assert_gradients(trainer, model, oracle.sample_batch())


@pytest.mark.parametrize(
    ("family", "cfg", "layouts"),
    [
        ("qwen3", {}, ["Automodel", "TP 2", "PP 2", "DP 2", "Automodel"]),
        ("qwen3_moe", {}, ["EP 2", "TP 2+SP", "Automodel", "EP 2"]),
        ("qwen3_moe", {"freeze_moe_router": True}, ["EP 2", "PP 2"]),
        ("llama", {"optimizer": {"optimizer": "sgd", "lr": 0.1, "use_distributed_optimizer": False}}, ["DP 2", "TP 2"]),
    ],
    ids=str,
)
def test_each_layout_or_back_end_goes_on_from_the_one_before(make, tiny_model, tmp_path, family, cfg, layouts):
    folder, batch, settings = tiny_model(family), oracle.sample_batch(), {"optimizer": {"kwargs": {"lr": 1e-3}}}

    def build(layout):
        if layout == "Automodel":
            return build_trainer(oracle.policy_config(folder, **settings), LocalGroup("cpu"))
        return make(folder, layout, cfg=cfg, **settings)

    def two_steps(trainer):
        return [values(trainer.train(batch, NLLLoss()))[name] for name in ("loss", "grad_norm")]

    unbroken = build(layouts[0])
    expected = [two_steps(unbroken) for _ in layouts]
    for index, layout in enumerate(layouts):
        trainer = build(layout)
        if index:
            trainer.load(tmp_path / str(index - 1), 2 * index)
        assert two_steps(trainer) == pytest.approx(expected[index], rel=megatron.TOLERANCE), layout
        trainer.save(tmp_path / str(index))()
    if family == "qwen3_moe":
        router = "model.layers.0.mlp.gate.weight"
        same = torch.equal(oracle.gathered(trainer, "masters")[router], tiny.plain(folder).get_parameter(router))
        assert same == bool(cfg)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=nightly)])
def test_a_checkpoint_without_the_optimizer_resumes_with_a_new_one(clusters, tiny_model, tmp_path, lora):
    settings = {"optimizer": {"kwargs": {"lr": 1e-3, "weight_decay": 0}}, "max_grad_norm": None}
    policy = megatron.policy_of(tiny_model("qwen3"), "DP 2", lora, None, **settings)
    assert_takes_a_first_step(lambda: build_trainer(policy, clusters(2).training, save_optimizer=False), tmp_path, 1e-3)


@pytest.fixture
def on_two(clusters, monkeypatch):
    """Has commands run on the module's two workers."""
    monkeypatch.setattr("nemo_rl.run.launch.start_cluster", lambda *_: nullcontext(clusters(2)))
    return [f"{KEY}.enabled=true", "policy.generation.backend=builtin"]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma3", ["tensor_model_parallel_size=2", "sequence_parallel=true", "peft.enabled=true"]),
        (
            "qwen3_moe",
            [
                "pipeline_model_parallel_size=2",
                "freeze_moe_router=true",
                "moe_router_load_balancing_type=aux_loss",
                "moe_aux_loss_coeff=1",
            ],
        ),
    ],
)
def test_verify_compares_megatron_with_automodel(on_two, tiny_model, tmp_path, capsys, family, overrides):
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"policy: {{model_name: {tiny_model(family)}}}\nlogger: {{log_dir: {tmp_path}}}\n"
        "cluster: {gpus_per_node: 2}\ndata: {train: {dataset_name: arithmetic}}"
    )
    assert main(["verify", "--config", str(recipe), *on_two, *(f"{KEY}.{entry}" for entry in overrides)]) == 0
    printed = capsys.readouterr().out
    assert "Comparing Megatron" in printed and printed.count("agrees") == 5


@pytest.mark.parametrize("lora", [False, True])
def test_a_runs_checkpoint_is_exported_and_evaluated(on_two, tiny_model, tmp_path, lora):
    run = TinyRun(tmp_path, "grpo", tiny_model("qwen3"), steps=2, workers=2)
    assert run(*on_two, f"{KEY}.tensor_model_parallel_size=2", f"{KEY}.peft.enabled={lora}") == 0
    assert all(line["train/token_mult_prob_error"] < 1.0001 for line in run.metrics()[1:])
    assert main(["export", str(run.checkpoints / "step_2"), str(tmp_path / "out")]) == 0
    base, batch = tiny.plain(tiny_model("qwen3")), oracle.sample_batch()
    before = oracle.logprobs(base, batch)
    exported = PeftModel.from_pretrained(base, tmp_path / "out") if lora else tiny.plain(tmp_path / "out")
    expected = oracle.logprobs(tiny.plain(run.log / "model"), batch)
    torch.testing.assert_close(oracle.logprobs(exported, batch), expected, atol=1e-5, rtol=0)
    assert (expected - before).abs().max() > 1e-3

    (recipe := tmp_path / "eval.yaml").write_text(
        f"generation: {{model_name: {run.checkpoints / 'step_2'}, max_new_tokens: 2, backend: builtin}}\n"
        f"eval: {{save_path: {tmp_path / 'scores'}}}\ndata: {{dataset_name: arithmetic, split_validation_size: 2}}"
    )
    assert main(["eval", "--config", str(recipe)]) == 0


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("algorithm", "workers", "kills", "overrides"),
    [
        pytest.param("grpo", 1, 1, [], marks=nightly),
        pytest.param("sft", 2, 2, [], marks=nightly),
        pytest.param(
            "dpo", 2, 1, [f"{KEY}.pipeline_model_parallel_size=2", "policy.precision=bfloat16"], marks=nightly
        ),
    ],
)
def test_a_killed_run_resumes_exactly(tmp_path, tiny_model, algorithm, workers, kills, overrides):
    overrides = [f"{KEY}.enabled=true", *overrides]
    assert kill_and_resume.trial(tmp_path, tiny_model("qwen3"), algorithm, workers, kills, 1, overrides).problems == []


@nightly
@pytest.mark.parametrize("case", [case for case in megatron.matrix() if case not in COVERING], ids=str)
def test_every_layout_gives_automodels_numbers(clusters, tiny_model, case):
    assert_case(case, tiny_model(case.family), clusters(case.workers).training)


@gpu
@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
@pytest.mark.parametrize(("family", "lora"), [("qwen3", False), ("gemma3", True), ("qwen3_moe", False)])
def test_a_gpu_trains_and_resumes_in_bfloat16_with_either_kind_of_layer(
    clusters, tiny_model, tmp_path, family, lora, impl
):
    workers, batch = clusters(1, "cuda").training, oracle.sample_batch()
    policy = megatron.policy_of(
        tiny_model(family), "one worker", lora, {"transformer_impl": impl}, precision="bfloat16"
    )
    trainer, resumed = build_trainer(policy, workers), build_trainer(policy, workers)
    expected = oracle.sft_loss(tiny.plain(tiny_model(family)), batch).item()
    assert values(trainer.train(batch, NLLLoss()))["loss"] == pytest.approx(expected, rel=2e-2)
    trainer.save(tmp_path)()
    resumed.load(tmp_path, 1)
    for _ in range(2):
        assert values(resumed.train(batch, NLLLoss())) == pytest.approx(values(trainer.train(batch, NLLLoss())), 1e-3)
    assert workers.create(probes.modules).call("has", "nemo_rl.training.backends.megatron.cpu") == [False]


@gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe"])
@pytest.mark.parametrize("count", [1, 2])
def test_on_gpus_fusions_overlap_and_offload_give_the_plain_numbers(clusters, tiny_model, caplog, family, count):
    if torch.cuda.device_count() < count:
        pytest.skip("needs two CUDA devices")
    workers, folder, batch = clusters(count, "cuda").training, tiny_model(family, **tiny.WIDE), oracle.sample_batch()
    seen = []
    for on in (True, False):
        cfg = dict.fromkeys((*FUSIONS, "moe_permute_fusion"), on) | overlap(on and count > 1, on and count > 1)
        cfg |= {"attention_backend": "auto" if on else "unfused", "optimizer": {"optimizer_cpu_offload": on}}
        changes = {
            "precision": "bfloat16",
            "use_fused_linear_logprobs": on,
            "sequence_packing": {"train_mb_tokens": 31},
        }
        with caplog.at_level(logging.INFO):
            trainer = build_trainer(megatron.policy_of(folder, "DP 2", False, cfg, **changes), workers)
        losses = [values(trainer.train(batch, NLLLoss()))["loss"] for _ in range(3)]
        trainer.backward(batch, NLLLoss())
        seen.append((losses, oracle.gathered(trainer, "gradients")))
    assert "runs without" not in caplog.text and "In a trial" not in caplog.text
    assert seen[0][0] == pytest.approx(seen[1][0], rel=2e-2)
    assert oracle.worst_error(seen[0][1], seen[1][1])[0] < 0.1


@gpu
@pytest.mark.parametrize("case", COVERING, ids=str)
def test_a_layout_on_gpus_gives_automodels_numbers(clusters, tiny_model, case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_case(case, tiny_model(case.family), clusters(2, "cuda").training)
