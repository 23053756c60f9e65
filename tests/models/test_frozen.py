"""LoRA on a base in fp32, bf16 or NF4, against PEFT on transformers' own model in that precision."""

from functools import cache
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import nemo_rl
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.kernels import frozen_linear, nf4
from nemo_rl.kernels.linear import linear
from nemo_rl.metrics import values
from nemo_rl.models import files
from nemo_rl.models.loading import load_config
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.rollouts.rollout import batch_of_groups
from nemo_rl.training import layout, memory_estimate
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import TinyRun, differences, tensors_in
from tests.models.test_stored_weights import rewrite
from tests.training import oracle

RANK, ALPHA, LR = 4, 8, 1e-2


def policy_of(folder, base, layout=None, **changes):
    cfg = {"lora_cfg": {"enabled": True, "dim": RANK, "alpha": ALPHA, "base_precision": base}} | (layout or {})
    return oracle.policy_config(folder, dtensor_cfg=cfg, optimizer={"kwargs": {"lr": LR}}, **changes)


def trainer_of(folder, base, workers=None, layout=None, **changes):
    return build_trainer(policy_of(folder, base, layout, **changes), workers or LocalGroup("cpu"), random_adapters=True)


def through_nf4(matrix):
    return dequantize_4bit(*quantize_4bit(matrix, quant_type="nf4"))


def in_bitsandbytes(folder, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | settings
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(**settings), dtype=torch.float32, device_map="cpu"
    )


def plain_model(folder, base):
    """Plain transformers on the values that the base stands for. Unlike transformers, it quantises experts too."""
    model = tiny.plain(folder)
    for name, weight in model.named_parameters():
        if base == "bfloat16":
            weight.data = weight.data.bfloat16().float()
        elif base == "nf4" and ".layers." in name and name.endswith(("_proj.weight", "_proj")):
            weight.data = through_nf4(weight.data)
    return model


def assert_gradients(trainer, folder, base, tolerance=1e-5):
    model, batch = plain_model(folder, base), oracle.sample_batch()
    before = trainer.reference().infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(before, oracle.logprobs(model, batch).detach(), atol=2 * tolerance, rtol=tolerance)
    oracle.add_lora(model, oracle.gathered(trainer, "masters"), ALPHA / RANK)
    trainer.backward(batch, NLLLoss())
    expected = oracle.gradients(model, oracle.sft_loss(model, batch))
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < tolerance, name


def assert_sampler_follows(trainer, generator, tolerance=2e-5):
    """After each of two steps, the sampler's log-probs are the trainer's, and no longer those of the step before."""
    requests = [Request([1, 9 + at, 30], [at, 10 + at], 9) for at in range(3)]
    for _ in range(2):
        generator.load_weights(trainer.weights())
        batch = batch_of_groups(requests, generator.generate(requests, Sampling()))
        sampled = batch.tokens["generation_logprobs"]
        torch.testing.assert_close(trainer.infer(batch, TokenLogprobs())["logprobs"], sampled, atol=tolerance, rtol=0)
        trainer.train(batch, NLLLoss())
        assert (trainer.infer(batch, TokenLogprobs())["logprobs"] - sampled).abs().max() > 2 * tolerance


@pytest.mark.parametrize("shape", [(48, 32), (3, 8), (9, 40), (4, 16, 32), (600, 512)])
def test_packing_keeps_what_bitsandbytes_keeps(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = nf4.quantize(weight)
    assert packed.shape == nf4.packed_shape(shape) and nf4.rows_of(packed, shape[-1]) == shape[-2]
    assert torch.equal(nf4.dequantize(packed, shape[-2:], torch.float32), through_nf4(weight.flatten()).view(shape))


@pytest.mark.parametrize("base", ["bfloat16", "nf4"])
def test_a_linear_layer_saves_only_the_stored_weight(base, monkeypatch):
    monkeypatch.setattr(frozen_linear, "_WIDENED_AT_ONCE", 7 * 32)
    draw, saved = torch.Generator().manual_seed(0), []
    x, weight, bias, slope = (torch.randn(shape, generator=draw) for shape in [(1, 5, 32), (48, 32), (48,), (1, 5, 48)])
    stored, meant = (nf4.quantize(weight), through_nf4(weight)) if base == "nf4" else (weight.bfloat16(),) * 2
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = linear(x.requires_grad_(), stored, bias)
    torch.testing.assert_close(output, x @ meant.float().T + bias)
    torch.testing.assert_close(torch.autograd.grad(output, x, slope)[0], slope @ meant.float())
    assert [tensor.data_ptr() for tensor in saved] == [stored.data_ptr()]


@pytest.mark.parametrize(("family", "base"), [("qwen2", "float32"), ("gemma3", "bfloat16"), ("llama", "nf4")])
def test_losses_and_adapters_equal_pefts(tiny_model, family, base):
    trainer, batch = trainer_of(folder := tiny_model(family), base), oracle.sample_batch()
    model = in_bitsandbytes(folder) if base == "nf4" else plain_model(folder, base)
    # In training mode, or on some CPUs bitsandbytes would repack its weights for a kernel that works in bf16.
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")).train()
    theirs = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    for name, value in oracle.gathered(trainer, "adapter").items():
        theirs[name].data = value
    optimizer = torch.optim.AdamW(theirs.values(), lr=LR)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := oracle.sft_loss(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        optimizer.step()
        assert values(trainer.train(batch, NLLLoss()))["loss"] == pytest.approx(loss.item(), rel=1e-5)
    error, name = oracle.worst_error(oracle.gathered(trainer, "adapter"), theirs)
    assert error < 1e-4, name


@pytest.mark.parametrize(("base", "recomputed"), [("bfloat16", False), ("nf4", True)])
def test_experts_are_stored_in_that_precision_too(tiny_model, base, recomputed):
    trainer = trainer_of(folder := tiny_model("qwen3_moe"), base, layout={"activation_checkpointing": recomputed})
    assert_gradients(trainer, folder, base)
    stored = oracle.gathered(trainer, "base")["model.layers.0.mlp.experts.gate_up_proj"]
    assert stored.nbytes == 4 * 32 * 32 * {"bfloat16": 2, "nf4": 0.5 + 4 / 64}[base]


def test_no_converted_experts_are_saved_for_the_backward_pass(tiny_model):
    trainer, saved = trainer_of(tiny_model("qwen3_moe"), "nf4"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        trainer.backward(oracle.sample_batch(), NLLLoss())
    assert saved and not [tensor.shape for tensor in saved if tensor.shape in [(4, 32, 32), (4, 16, 32), (4, 32, 16)]]


@pytest.mark.parametrize(
    ("files_in", "precision", "base", "expected"),
    [
        ("float32", "float32", None, "float32 float32 float32"),
        ("float32", "bfloat16", None, "bfloat16 bfloat16 bfloat16"),
        ("float32", "bfloat16", "float32", "float32 float32 bfloat16"),
        ("float32", "float32", "nf4", "uint8 float32 float32"),
        ("bfloat16", "float32", "nf4", "uint8 bfloat16 float32"),
    ],
)
def test_how_a_layer_the_embedding_and_a_norm_are_stored(tiny_model, tmp_path, files_in, precision, base, expected):
    trainer = trainer_of(rewrite(tiny_model("qwen2"), tmp_path / "m", dtype=files_in), base, precision=precision)
    assert values(trainer.train(oracle.sample_batch(), NLLLoss()))["grad_norm"] > 0
    model = trainer.weights().model
    weights = [own.weight for own in (model.model.layers[0].mlp.up_proj, model.model.embed_tokens, model.model.norm)]
    assert " ".join(str(weight.dtype).removeprefix("torch.") for weight in weights) == expected
    assert model.lm_head.weight is weights[1]
    assert {type(weight) for weight in weights} == {torch.nn.Parameter}  # FSDP would keep a second copy of a DTensor


def test_a_weight_that_a_family_reads_itself_stays_plain(tiny_model):
    trainer, model = trainer_of(folder := tiny_model("mamba"), "nf4"), tiny.plain(folder)
    packed = trainer.remote.local.packed
    assert packed and not any("dt_proj" in name for name in packed)
    for name in packed:
        model.get_parameter(name).data = through_nf4(model.get_parameter(name).data)
    ours = trainer.reference().infer(batch := oracle.sample_batch(), TokenLogprobs())["logprobs"]
    torch.testing.assert_close(ours, oracle.logprobs(model, batch).detach(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.06)])
def test_an_engine_with_weights_of_its_own_shares_the_base(tiny_model, monkeypatch, precision, tolerance):
    """A GPU's engine cannot read the trainer's model in place, and so has a replica."""
    monkeypatch.setattr("nemo_rl.generation.registry.needs_own_weights", lambda _: True)
    trainer = trainer_of(folder := tiny_model("qwen3"), "nf4", precision=precision)
    generator = build_generator(policy_of(folder, "nf4", precision=precision), LocalGroup("cpu"), tiny.tokenizer())
    assert_sampler_follows(trainer, generator, tolerance)
    replica, own = generator._remote.local._engine.replica, trainer.remote.local.own
    copied = {name for name, tensor in replica.tensors.items() if tensor.data_ptr() != own[name].data_ptr()}
    assert copied == {name for name in own if "lora_" in name}


def test_a_replica_gets_all_that_is_trained_beside_the_adapters(tiny_model, monkeypatch):
    monkeypatch.setattr("nemo_rl.generation.registry.needs_own_weights", lambda _: True)
    policy = policy_of(tiny_model("qwen3_moe"), "nf4")
    policy.dtensor_cfg.lora_cfg.target_parameters = ["experts.gate_up_proj"]
    policy.dtensor_cfg.lora_cfg.modules_to_save = ["lm_head", "norm"]
    trainer = build_trainer(policy, workers := LocalGroup("cpu"))
    assert_sampler_follows(trainer, build_generator(policy, workers, tiny.tokenizer()))


@pytest.mark.slow
def test_grpo_on_nf4_resumes_exactly_and_is_merged_into_the_original_base(tiny_model, tmp_path):
    whole, resumed = (TinyRun(tmp_path / name, "grpo", tiny_model(), steps=4) for name in ("whole", "resumed"))
    keys = [f"policy.dtensor_cfg.lora_cfg.{own}" for own in ("enabled=true", "base_precision=nf4")]
    assert whole(*keys) == 0 and resumed(*keys, steps=2) == 0 and resumed(*keys) == 0
    assert differences(resumed.outcome(), whole.outcome()) == []
    errors = [step["train/token_mult_prob_error"] for step in whole.metrics() if "train/loss" in step]
    assert errors == pytest.approx([1] * 4, abs=1e-5)
    adapter = nemo_rl.export(whole.checkpoints / "step_4", tmp_path / "adapter")
    merged = PeftModel.from_pretrained(tiny.plain(tiny_model()), adapter).merge_and_unload()
    torch.testing.assert_close(tensors_in(whole.log / "model"), merged.state_dict(), atol=1e-7, rtol=0)


def test_other_engines_get_the_quantised_values_with_the_adapter_merged(tiny_model):
    trainer, model = trainer_of(folder := tiny_model("qwen3_moe"), "nf4"), tiny.plain(folder)
    model.load_state_dict(oracle.gathered(trainer, "refit"))
    ours = trainer.infer(batch := oracle.sample_batch(), TokenLogprobs())["logprobs"]
    torch.testing.assert_close(ours, oracle.logprobs(model, batch).detach(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layout": {"tensor_parallel_size": 2}}, "tensor_parallel_size=2 cannot divide frozen weights"),
        ({"megatron_cfg": {"enabled": True, "peft": {"enabled": True}}}, "base_precision=nf4, but Megatron stores"),
    ],
)
def test_what_cannot_hold_nf4_is_refused(tiny_model, changes, cause):
    policy = policy_of(tiny_model(), "nf4", **changes)
    assert any(cause in problem for problem in layout.problems(policy, 2, load_config(policy)))


@pytest.mark.parametrize(("base", "dtype"), [("float32", "float32"), ("bfloat16", "float32"), ("nf4", "bfloat16")])
def test_the_estimate_counts_the_bytes_that_the_base_takes(tiny_model, base, dtype):
    policy = policy_of(tiny_model("qwen3_moe"), base, precision=dtype)
    own = build_trainer(policy, LocalGroup("cpu")).remote.local.own.values()
    parts = memory_estimate.estimate(policy, load_config(policy), 1, getattr(torch, dtype), 8, reference=True)
    assert parts["frozen weights"] == sum(tensor.nbytes for tensor in own if not tensor.requires_grad)
    assert parts["master weights"] == sum(tensor.nbytes for tensor in own if tensor.requires_grad)
    assert "reference model" not in parts


def test_a_base_precision_without_lora_gets_a_warning(tiny_model, tmp_path, caplog):
    assert TinyRun(tmp_path, "sft", tiny_model(), steps=1)("policy.dtensor_cfg.lora_cfg.base_precision=nf4") == 0
    assert "base_precision=nf4 has no effect, and the whole model is trained" in caplog.text


@pytest.fixture(scope="module")
def saved_by_bitsandbytes(tiny_model, tmp_path_factory):
    """Returns the folder of a quantised model, and the model."""

    @cache
    def save(**settings):
        model = in_bitsandbytes(tiny_model(), **{k: [*v] if isinstance(v, tuple) else v for k, v in settings.items()})
        model.save_pretrained(folder := tmp_path_factory.mktemp("bitsandbytes"))
        return str(folder), model.train()

    return save


DYNAMIC = {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ("lm_head", "model.layers.1.mlp")}


@pytest.mark.parametrize(
    ("settings", "dequantize", "packed"),
    [
        (DYNAMIC, False, 11),
        (DYNAMIC, True, 0),
        ({"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16}, False, 0),
    ],
)
def test_a_4_bit_checkpoint_computes_what_transformers_does(saved_by_bitsandbytes, settings, dequantize, packed):
    (folder, model), batch = saved_by_bitsandbytes(**settings), oracle.sample_batch()
    trainer = trainer_of(folder, None, dequantize_base_checkpoint=dequantize)
    assert len(trainer.remote.local.packed) == packed
    ours = trainer.reference().infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(ours, oracle.logprobs(model, batch).detach(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["model.language_model.layers.1.mlp", "language_model.model.layers.1.mlp", "1.mlp"])
def test_a_skipped_module_stays_plain_under_any_of_its_names(saved_by_bitsandbytes, tmp_path, name):
    folder, model = saved_by_bitsandbytes(**DYNAMIC)
    settings = model.config.quantization_config.to_dict() | {"llm_int8_skip_modules": [name]}
    packed = trainer_of(rewrite(folder, tmp_path / "model", quantization_config=settings), None).remote.local.packed
    assert len(packed) == 11 and not any("layers.1.mlp" in own for own in packed)


def test_an_8_bit_checkpoint_is_read_as_the_weights_that_it_stands_for(saved_by_bitsandbytes, tiny_model):
    folder, _ = saved_by_bitsandbytes(load_in_4bit=False, load_in_8bit=True)
    assert torch.int8 in {tensor.dtype for tensor in tensors_in(folder).values()}
    read = {key: tensor.read() for key, tensor in files.open_weights(Path(folder)).items()}
    assert 1e-3 < oracle.worst_error(read, tensors_in(tiny_model()))[0] < 1e-2


@pytest.mark.parametrize("part", [".absmax", ".nested_absmax", ""])
def test_a_4_bit_tensor_that_lacks_a_part_is_refused(saved_by_bitsandbytes, tmp_path, part):
    folder = rewrite(
        saved_by_bitsandbytes(**DYNAMIC)[0], tmp_path / "m", {f"model.layers.0.mlp.up_proj.weight{part}": None}
    )
    with pytest.raises(UserError, match=r"up_proj.weight is incomplete"):
        files.open_weights(Path(folder))


@pytest.mark.gpu
@pytest.mark.parametrize("base", ["bfloat16", "nf4"])
def test_on_cuda_every_fast_path_runs_on_the_one_base(tiny_model, caplog, base):
    folder = tiny_model("qwen3", **tiny.WIDE)
    assert_gradients(trainer_of(folder, base, LocalGroup("cuda")), folder, base, tolerance=1e-3)
    trainer = trainer_of(folder, base, LocalGroup("cuda"), precision="bfloat16")
    generator = build_generator(policy_of(folder, base, precision="bfloat16"), LocalGroup("cuda"), tiny.tokenizer())
    assert_sampler_follows(trainer, generator, tolerance=0.1)
    assert len(trainer.remote.local.forward.compiled) == 2 and "In a trial" not in caplog.text
    replica, own = generator._remote.local._engine.replica, trainer.remote.local.own
    assert all(own[name].data_ptr() == t.data_ptr() for name, t in replica.tensors.items() if "lora_" not in name)
