"""rsLoRA, experts, whole modules and dropout, and optimizers whose state is in 8 bits or on the host."""

import bitsandbytes
import pytest
import torch

import nemo_rl
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import values
from nemo_rl.models import lora
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.rollouts.rollout import batch_of_groups
from nemo_rl.training import optimizer
from nemo_rl.training.state import shards
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import TinyRun, differences
from tests.training import adapters, fast, layouts, oracle
from tests.training.adapters import EMBEDDINGS, EXPERTS, policy_of

nightly = pytest.mark.nightly
KEY = "policy.dtensor_cfg.lora_cfg"
RECOMPUTED = {"activation_checkpointing": True}
EIGHT_BIT = {"name": "bitsandbytes.optim.AdamW8bit", "kwargs": {"lr": 1e-3, "min_8bit_size": 600}}


@pytest.fixture(scope="module")
def two_workers():
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=120)) as cluster:
        yield cluster.training


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"[qk]_proj": 5}, "alpha_pattern": {r"1\.mlp\.up_proj": 2}}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm", "o_proj"]}),
        ("gemma3", EMBEDDINGS),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"target_parameters": ["experts.*", "gate.weight"], "match_all_linear": False}),
        ("gpt_oss", EXPERTS),
    ],
)
def test_losses_and_adapters_equal_pefts(tiny_model, tmp_path, family, options):
    folder = tiny_model(family, **adapters.GPT_OSS if family == "gpt_oss" else {})
    adapters.assert_equals_peft(folder, options, LocalGroup("cpu"), tmp_path)


@nightly
@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("qwen3", EMBEDDINGS, {"cpu_offload": True}),
        ("qwen3", EMBEDDINGS, layouts.SP),
        ("qwen3", EMBEDDINGS, layouts.PP),
        ("qwen3_moe", EXPERTS, {}),
        ("qwen3_moe", EXPERTS, layouts.EP | RECOMPUTED),
        ("qwen3_moe", EXPERTS, layouts.SP),
    ],
)
def test_they_equal_pefts_on_two_workers(tiny_model, tmp_path, two_workers, family, options, layout):
    adapters.assert_equals_peft(tiny_model(family), options, two_workers, tmp_path, layout)


@pytest.mark.parametrize(("stored", "precision"), [("bfloat16", "float32"), ("nf4", "float32"), ("nf4", "bfloat16")])
def test_experts_and_embeddings_train_on_a_narrow_base_and_the_engine_follows(tiny_model, stored, precision):
    policy = policy_of(tiny_model("qwen3_moe"), EXPERTS | EMBEDDINGS | {"base_precision": stored}, precision=precision)
    trainer, batch = build_trainer(policy, workers := LocalGroup("cpu")), oracle.sample_batch()
    generator = build_generator(policy, workers, tiny.tokenizer(), beside=trainer.weights())
    start, plain = trainer.infer(batch, TokenLogprobs())["logprobs"], tiny.plain(tiny_model("qwen3_moe"))
    for _ in range(2):
        trainer.train(batch, NLLLoss())
        generator.load_weights(trainer.weights())
    assert torch.equal(trainer.reference().infer(batch, TokenLogprobs())["logprobs"], start)
    assert (trainer.infer(batch, TokenLogprobs())["logprobs"] - start).abs().max() > 0.5
    requests = [Request([5, 6, 7], [0, 1], 6)]
    sampled = batch_of_groups(requests, generator.generate(requests, Sampling()))
    gap = trainer.infer(sampled, TokenLogprobs())["logprobs"] - sampled.tokens["generation_logprobs"]
    assert gap.abs().max() < (1e-4 if precision == "float32" else 0.05)
    if precision == "float32":
        plain.load_state_dict(oracle.gathered(trainer, "export"), strict=False)
        adapters.assert_logprobs(trainer, plain)


def test_a_name_that_matches_nothing_is_refused_with_those_that_would(tiny_model):
    model = tiny.plain(tiny_model("qwen3_moe"))
    for options, advice in [
        ({"target_parameters": ["gate_proj"]}, "experts.gate_up_proj"),
        ({"modules_to_save": ["wte"]}, "embed_tokens"),
        ({"target_modules": ["*experts*"]}, "Name experts in target_parameters"),
    ]:
        with pytest.raises(UserError, match=advice):
            lora.check_targets(model, LoRAConfig(**options), KEY)
    with pytest.raises(ValueError, match="has no dropout"):
        LoRAConfig(dropout=0.1, **EXPERTS)


@pytest.mark.parametrize("position", ["pre", "post"])
def test_dropout_gives_the_gradient_of_the_masks_that_were_drawn(tiny_model, monkeypatch, position):
    """The masks of a packed pass with shared prompts, recomputed, are put into the plain formula."""
    folder, batch, drawn = tiny_model("llama"), oracle.sample_batch([(9, [5, 12, 3])]), []
    options = {"dropout": 0.25, "dropout_position": position, "target_modules": ["v_proj", "up_proj"]}
    trainer = build_trainer(policy_of(folder, options, RECOMPUTED), LocalGroup("cpu"), random_adapters=True)
    dropout, before = torch.nn.functional.dropout, torch.get_rng_state()

    def recording(x, p):
        drawn.append(dropout(torch.ones_like(x), p))
        return x * drawn[-1]

    with monkeypatch.context() as patched:
        patched.setattr(torch.nn.functional, "dropout", recording)
        trainer.infer(batch, TokenLogprobs()), trainer.evaluate(batch, NLLLoss())
        assert not drawn
        loss = values(trainer.backward(batch, NLLLoss()))["loss"]
    assert torch.equal(before, torch.get_rng_state())
    assert len(drawn) == 8 and 0.2 < torch.cat([mask.flatten() for mask in drawn]).eq(0).float().mean() < 0.3

    model, masters = tiny.plain(folder).requires_grad_(False), oracle.gathered(trainer, "masters")
    packed = trainer.remote.local.forward.prepare(trainer._plan(batch, batch.units(), gradient=True)[0][0])
    assert packed.host_batch.lengths.tolist() == batch.lengths.tolist()
    offsets = torch.nn.utils.rnn.pad_sequence(packed.attender.packed.offsets.split(batch.lengths.tolist()), True)
    names = [f"model.layers.{at}.{name}" for at in range(2) for name in ("self_attn.v_proj", "mlp.up_proj")]
    for name, mask in zip(names, drawn, strict=False):
        layer = model.get_submodule(name)
        layer.lora_A, layer.lora_B = (torch.nn.Parameter(masters[f"{name}.lora_{side}"]) for side in "AB")
        pre, post = (mask[0][offsets], 1) if position == "pre" else (1, mask[0][offsets])
        layer.register_forward_hook(
            lambda own, x, y, pre=pre, post=post: y + 2 * (x[0] * pre) @ (own.lora_B @ own.lora_A).T * post
        )
    assert loss == pytest.approx((expected := oracle.sft_loss(model, batch)).item(), rel=1e-5)
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))[0] < 1e-5


def gradients_with_dropout(folder, workers, layout, steps=0):
    policy = policy_of(folder, {"dropout": 0.3, "dropout_position": "pre"}, layout, optimizer=oracle.sgd(0))
    trainer = build_trainer(policy, workers, random_adapters=True)
    for _ in range(steps):
        trainer.train(oracle.sample_batch(), NLLLoss())
    trainer.backward(oracle.sample_batch(), NLLLoss())
    return oracle.gathered(trainer, "gradients")


def test_each_step_has_its_own_masks(tiny_model):
    first, again, second = (gradients_with_dropout(tiny_model(), LocalGroup("cpu"), {}, n) for n in (0, 0, 1))
    assert oracle.worst_error(first, again)[0] == 0 and oracle.worst_error(first, second)[0] > 0.1


@nightly
def test_recomputation_repeats_the_masks_in_compiled_layers_and_on_two_workers(tiny_model, two_workers):
    for layout in (layouts.PP, layouts.SP):
        pair = [gradients_with_dropout(tiny_model(), two_workers, layout | own) for own in ({}, RECOMPUTED)]
        assert oracle.worst_error(*pair)[0] < 1e-6
    with fast.OnCpu() as on_cpu:
        folder = tiny_model(head_dim=16)
        pair = [gradients_with_dropout(folder, LocalGroup("cpu"), own) for own in ({}, RECOMPUTED)]
        assert sum("functional.dropout(" in graph for graph in on_cpu.graphs()) == 1
    assert oracle.worst_error(*pair)[0] < 1e-6


def test_grpo_with_every_option_resumes_bit_for_bit_and_samples_what_it_trains(tiny_model, tmp_path):
    options = [f"{KEY}={{enabled: true, dropout: 0.3, use_rslora: true, modules_to_save: [lm_head]}}"]
    options += [f"policy.optimizer.name={EIGHT_BIT['name']}", "policy.train_global_batch_size=16"]
    whole, broken = (TinyRun(tmp_path / name, "grpo", tiny_model("qwen3"), steps=4) for name in ("whole", "broken"))
    assert whole(*options) == 0 and broken(*options, steps=2) == 0 and broken(*options) == 0
    assert differences(broken.outcome(), whole.outcome()) == []
    assert all(line["train/token_mult_prob_error"] < 1.0001 for line in whole.metrics()[1:])
    adapted = adapters.in_peft(tiny_model("qwen3"), nemo_rl.export(whole.checkpoints / "step_4", tmp_path / "adapter"))
    merged = tiny.plain(nemo_rl.export(whole.checkpoints / "step_4", tmp_path / "merged", merge=True))
    final, batch = tiny.plain(whole.log / "model"), oracle.sample_batch()
    for model in (adapted, merged):
        torch.testing.assert_close(oracle.logprobs(model, batch), oracle.logprobs(final, batch), atol=2e-5, rtol=0)
    assert not torch.equal(final.lm_head.weight, tiny.plain(tiny_model("qwen3")).lm_head.weight)


@pytest.mark.parametrize("config", [EIGHT_BIT, EIGHT_BIT | {"cpu_offload": True}, {"cpu_offload": True}])
def test_an_optimizer_under_fsdp_takes_the_librarys_own_steps(tiny_model, config):
    scheduler = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}}
    policy = oracle.policy_config(tiny_model(), precision="bfloat16", optimizer=config, scheduler=scheduler)
    trainer = build_trainer(policy.model_copy(update={"max_grad_norm": None}), LocalGroup("cpu"))
    weights = oracle.gathered(trainer, "masters")
    plain = torch.optim.AdamW(weights.values(), lr=optimizer.DEFAULT_LR, fused=True)
    plain = bitsandbytes.optim.AdamW8bit(weights.values(), **config["kwargs"]) if "name" in config else plain
    for _ in range(3):
        trainer.backward(oracle.sample_batch(), NLLLoss())
        for name, gradient in oracle.gathered(trainer, "gradients").items():
            weights[name].grad = gradient
        trainer.remote.call("step"), trainer.remote.call("step_scheduler"), plain.step()
        plain.param_groups[0]["lr"] /= 2
    torch.testing.assert_close(oracle.gathered(trainer, "masters"), weights, atol=0, rtol=0)


@nightly
@pytest.mark.parametrize(
    ("config", "layout"),
    [(EIGHT_BIT, {}), (EIGHT_BIT, layouts.TP), (EIGHT_BIT, layouts.PP), ({"cpu_offload": True}, {})],
)
def test_sharded_state_resumes_exactly_and_in_another_layout_within_its_rounding(
    tiny_model, tmp_path, two_workers, config, layout
):
    def started(workers, layout, folder=None):
        trainer = build_trainer(
            oracle.policy_config(tiny_model("qwen3"), optimizer=config, dtensor_cfg=layout), workers
        )
        if folder:
            trainer.load(folder, 0)
        return trainer

    def trained(trainer):
        for seed in range(2):
            trainer.train(oracle.sample_batch(seed=seed), NLLLoss())
        return oracle.gathered(trainer, "masters")

    def moments(trainer, folder):
        trainer.save(folder)()
        stored = shards.stored(folder / "optimizer")
        return shards.read_whole(folder / "optimizer", stored, [name for name in stored if "absmax" not in name])

    trained(whole := started(two_workers, layout))
    saved = moments(whole, tmp_path / "two")
    torch.testing.assert_close(trained(started(two_workers, layout, tmp_path / "two")), trained(whole), atol=0, rtol=0)
    again = moments(started(LocalGroup("cpu"), {}, tmp_path / "two"), tmp_path / "one")
    assert oracle.worst_error(again, saved)[0] <= (0.03 if "name" in config else 0)


def test_the_estimate_counts_only_the_state_on_the_device(tiny_model):
    def size(**config):
        return optimizer.state_bytes(oracle.policy_config(tiny_model(), optimizer=config), on_gpus=True)

    assert size() == pytest.approx(8, abs=0.01) and size(name=EIGHT_BIT["name"]) == 2 + 2 * 4 / 256
    assert size(cpu_offload=True) == size(name="bitsandbytes.optim.PagedAdamW8bit") == 0


def test_state_that_cannot_be_saved_is_refused_if_the_run_has_checkpoints(tiny_model):
    policy = oracle.policy_config(tiny_model(), optimizer={"name": "bitsandbytes.optim.AdEMAMix8bit"})
    assert not optimizer.problems(policy) and "a checkpoint cannot hold" in optimizer.problems(policy, saved=True)[0]
