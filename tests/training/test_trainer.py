"""What the Automodel Trainer promises beyond parity and the contract, on one worker."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl.batch import Batch
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import UserError
from nemo_rl.kernels import cpu, matmul
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training import optimizer
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle
from tests.training.oracle import sgd

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def trainer_of(folder, device="cpu", scalar_head=False, **changes):
    return build_trainer(oracle.policy_config(folder, **changes), LocalGroup(device), scalar_head=scalar_head)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_bfloat16_computes_in_bf16_over_fp32_masters(tiny_model, family, device):
    folder, seen = tiny_model(family), set()
    trainer = trainer_of(folder, device, precision="bfloat16")
    for module in trainer.weights().model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda m, x, y: seen.update({m.weight.dtype, x[0].dtype, y.dtype}))
    model = tiny.plain(folder)
    batch = oracle.sample_batch()
    trainer.backward(batch, NLLLoss())
    assert seen == {torch.bfloat16}
    error, _ = oracle.worst_error(
        oracle.gathered(trainer, "gradients"), oracle.gradients(model, oracle.sft_loss(model, batch))
    )
    assert 1e-3 < error < 0.1  # bf16 has 8 bits
    torch.testing.assert_close(oracle.gathered(trainer, "masters"), dict(model.named_parameters()), atol=0, rtol=0)


def test_a_thousand_steps_of_a_millionth_move_a_weight_under_bfloat16(tiny_model):
    trainer = trainer_of(tiny_model(), precision="bfloat16", optimizer=sgd(1e-6), max_grad_norm=None)
    weight = trainer.weights().model.model.norm.weight
    weight.data.fill_(1.0)
    for _ in range(1000):
        weight.grad = torch.ones_like(weight)
        trainer.remote.call("step")
    assert oracle.gathered(trainer, "masters")["model.norm.weight"].tolist() == pytest.approx([0.999] * 32, abs=2e-5)


def test_an_update_reaches_the_next_pass_under_bfloat16(tiny_model):
    trainer, batch = trainer_of(tiny_model(), precision="bfloat16", optimizer=sgd(0.5)), oracle.sample_batch()
    with torch.no_grad():  # as the engine does, which leaves FSDP's gathered copies in place
        trainer.weights().model(input_ids=torch.tensor([[1, 2]]))
    first, second = (values(trainer.train(batch, NLLLoss()))["loss"] for _ in range(2))
    assert values(trainer.evaluate(batch, NLLLoss()))["loss"] < second - 0.05 < first - 0.1


@pytest.mark.parametrize("flat_groups", [[1], [0, 1, 2, 3]])
def test_groups_with_no_advantage_skip_the_backward_pass_and_still_count(tiny_model, flat_groups):
    model, trainer = tiny.plain(tiny_model()), trainer_of(tiny_model(), share_prefixes=False)
    batch = oracle.grpo_batch(model)
    flat = torch.isin(batch.samples["group"], torch.tensor(flat_groups))
    batch.samples["advantages"][flat] = 0
    tokens = {True: 0, False: 0}

    def count(module, inputs, output):
        tokens[torch.is_grad_enabled()] += output.shape[1]

    trainer.weights().model.model.norm.register_forward_hook(count)
    expected = oracle.loss(model, batch, kl=0)
    assert values(trainer.backward(batch, oracle.grpo_loss(kl=0)))["loss"] == pytest.approx(expected.item(), abs=1e-6)
    assert tokens == {False: batch.lengths[flat].sum(), True: batch.lengths[~flat].sum()}
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))[0] < 1e-5


@pytest.mark.parametrize(("share", "expected"), [(True, 9 + 18), (False, 3 * 9 + 18)])
def test_a_shared_prompt_goes_through_the_model_once(tiny_model, share, expected):
    trainer, seen = trainer_of(tiny_model(), share_prefixes=share), []
    trainer.weights().model.model.norm.register_forward_hook(lambda m, x, y: seen.append(y.shape[1]))
    trainer.train(oracle.sample_batch([(9, [5, 12, 1])]), NLLLoss())
    assert seen == [expected]


def test_changing_a_sample_leaves_its_neighbours_in_a_recurrent_model_as_they_were(tiny_model):
    trainer, batch = trainer_of(tiny_model("qwen3_5")), oracle.sample_batch()
    before = trainer.infer(batch, TokenLogprobs())["logprobs"]
    changed = batch.token_indices([1])[9:]
    batch.tokens["token_ids"][changed] = 77
    moved = (trainer.infer(batch, TokenLogprobs())["logprobs"] != before).nonzero().squeeze(1)
    assert moved.tolist() == changed.tolist()


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ("llama", "qwen3")])
def test_an_export_gives_the_trained_logprobs_in_plain_transformers(tiny_model, tmp_path, family):
    trainer = trainer_of(tiny_model(family), optimizer={"kwargs": {"lr": 1e-2}}, refit_buffer_size_gb=2e-5)
    oracle.assert_exports(trainer, tiny_model(family), tmp_path)


@pytest.mark.parametrize("family", ["mamba", "qwen3_5"])
def test_a_pairs_two_samples_stay_apart_in_a_recurrent_model(tiny_model, family):
    model = tiny.plain(tiny_model(family))
    batch, loss, expected = oracle.task("dpo", model)
    ours = values(trainer_of(tiny_model(family)).evaluate(batch, loss))["loss"]
    assert ours == pytest.approx(expected(model, batch).item(), rel=1e-5)


def test_large_products_run_on_our_kernel_and_give_the_same_gradients(tiny_model, monkeypatch):
    if not cpu.kernels():
        pytest.skip("needs AVX2 and a C compiler")
    for name, value in {"SMALLEST_WEIGHT": 1, "ALL_SHAPES": True, "FEW_ROWS": ()}.items():
        monkeypatch.setattr(matmul, name, value)
    shapes, kernel = set(), matmul._multiply
    monkeypatch.setattr(matmul, "_multiply", lambda *a, **k: shapes.add(a[1].shape) or kernel(*a, **k))
    model, batch = tiny.plain(tiny_model("qwen2")), oracle.sample_batch()
    trainer = trainer_of(tiny_model("qwen2"), dtensor_cfg={"activation_checkpointing": True})
    trainer.backward(batch, NLLLoss())
    expected = oracle.gradients(model, oracle.sft_loss(model, batch))
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)[0] < 1e-5
    assert {(48, 32), (32, 48), (tiny.VOCABULARY, 32), (32, tiny.VOCABULARY)} <= shapes


def test_the_driver_allocates_an_output_once_however_many_micro_batches_fill_it(tiny_model, monkeypatch):
    trainer, batch = trainer_of(tiny_model(), sequence_packing={"enabled": False}), oracle.sample_batch()
    sizes, zeros = [], torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *a, **k: sizes.append(a) or zeros(*a, **k))
    assert len(trainer.infer(batch, TokenLogprobs())) == sizes.count((len(batch.mask),))


def test_a_model_whose_files_lack_a_weight_or_are_cut_short_is_refused(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model(), tmp_path / "model") / "model.safetensors"
    save_file({name: t for name, t in load_file(file).items() if name != "model.norm.weight"}, tmp_path / "less")
    (tmp_path / "less").replace(file)
    with pytest.raises(UserError, match=r"lack model\.norm\.weight"):
        trainer_of(str(file.parent))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        trainer_of(str(file.parent))


def test_files_that_differ_where_the_config_ties_are_refused_until_it_unties(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('embeddings": false', 'embeddings": true')
    )
    with pytest.raises(UserError, match="tie_word_embeddings=false"):
        trainer_of(str(folder))
    trainer, batch = trainer_of(str(folder), hf_config_overrides={"tie_word_embeddings": False}), oracle.sample_batch()
    torch.testing.assert_close(
        trainer.infer(batch, TokenLogprobs())["logprobs"], oracle.logprobs(tiny.plain(folder), batch)
    )


def test_a_group_limited_router_is_replayed_and_its_fp32_bias_is_refitted_unrounded(tiny_model):
    folder = tiny_model("glm4_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    trainer, batch = trainer_of(folder, precision="bfloat16", router_replay={"enabled": True}), oracle.sample_batch()
    trainer.infer(batch, TokenLogprobs())
    assert batch.tokens["routed_experts"].shape == (len(batch.mask), 2, 2)
    kinds = {name.rpartition(".")[2]: tensor.dtype for name, tensor in oracle.gathered(trainer, "refit").items()}
    assert (kinds["weight"], kinds["e_score_correction_bias"]) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": {"name": "torch.optim.SparseAdam"}}, "cannot take a step"),
        ({"scheduler": {"name": "torch.optim.lr_scheduler.ReduceLROnPlateau"}}, "must take no arguments"),
        (
            {"scheduler": {"name": "torch.optim.lr_scheduler.OneCycleLR", "kwargs": {"max_lr": 1, "total_steps": 4}}},
            "as long as the run",
        ),
        ({"scheduler": [{"name": "torch.optim.lr_scheduler.ConstantLR"}] * 2}, "must be `milestones` with 1"),
    ],
)
def test_an_optimizer_or_scheduler_that_would_fail_later_is_found_first(changes, message):
    (problem,) = optimizer.problems(oracle.policy_config("any", **changes), steps=9)
    assert message in problem


def test_a_token_outside_the_vocabulary_is_refused(tiny_model):
    with pytest.raises(UserError, match="token id 300 is outside the model's 259 embeddings"):
        trainer_of(tiny_model()).infer(Batch.from_lists([[1, 300]], [[0, 1]]), TokenLogprobs())
