"""gpt-oss and Nemotron-H on Megatron workers, against plain transformers.

`test_megatron.py` runs two of these cases outside the nightly tests.
"""

import functools
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.gpt_oss.modeling_gpt_oss import load_balancing_loss_func

from nemo_rl.cli.main import main
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import TinyRun
from tests.models.test_stored_weights import in_mxfp4, rewrite
from tests.training import hybrid, megatron, oracle, trees
from tests.training.backends.test_megatron import KEY, assert_gradients, clusters, make, on_two, stored  # noqa: F401
from tests.training.deepseek import SMALL, assert_equals_transformers, assert_trains_mtp

# ruff: noqa: F811
pytestmark = [pytest.mark.mcore, pytest.mark.nightly]
LARGE = {"sequence_packing": {"train_mb_tokens": 2048}}  # one micro-batch
SPARSE = ["gpt-oss", "nano", "super"]
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp", "moe"]}
ROUTERS = {"gpt-oss": "model.layers.1.mlp.router", "nano": "model.layers.1.mixer.gate"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: hybrid.save(tmp_path_factory.mktemp("model"), name))


@pytest.mark.parametrize("name", hybrid.MODELS)
def test_one_worker_equals_transformers(make, saved, name):
    assert_equals_transformers(make(saved(name), "one worker", **LARGE), saved(name))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, layout) for name in SPARSE for layout in ("TP 2+SP", "PP 2, recomputed", "EP 2", "CP 2")),
        *(("nemotron-h", layout) for layout in ("TP 2", "TP 2+SP", "PP 2", "CP 2")),
        ("one group", "CP 2"),
        ("one KV head", "TP 2+SP"),
    ],
)
def test_a_layout_equals_transformers(make, saved, name, layout):
    assert_equals_transformers(make(saved(name), layout, **SMALL), saved(name))


def test_sinks_count_once_in_ring_attention(make, tmp_path):
    """CP exchanges heads unless it does not divide them."""
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    folder = tiny.save(tmp_path, "gpt_oss", **hybrid.MODELS["gpt-oss"] | heads)
    assert_equals_transformers(make(folder, "CP 2", **SMALL), folder)


@pytest.mark.parametrize("name", ["gpt-oss", "nano"])
def test_selective_recomputation_and_trees_equal_transformers(make, saved, name):
    trainer = make(saved(name), "CP 2", cfg=megatron.RECOMPUTED | SELECTIVE)
    trees.assert_equals_separate_calls(trainer, tiny.plain(saved(name)))


@pytest.mark.parametrize("name", SPARSE)
def test_overlapped_collectives_equal_transformers_after_a_step(make, saved, tmp_path, name):
    cfg = {"distributed_data_parallel_config": {"overlap_grad_reduce": True, "overlap_param_gather": True}}
    trainer = make(saved(name), "EP 2", cfg=cfg, optimizer={"kwargs": {"lr": 1e-3}}, **SMALL)
    trainer.train(oracle.sample_batch(), NLLLoss())
    trainer.export(tmp_path)
    assert_equals_transformers(trainer, tmp_path)


def test_no_state_passes_from_one_packed_sample_to_the_next(make, saved):
    trainer = make(saved("nemotron-h"), "TP 2", share_prefixes=False, **LARGE)
    batch = oracle.sample_batch()
    before = trainer.infer(batch, TokenLogprobs())["logprobs"].split(batch.lengths.tolist())
    for ids in batch.rows("token_ids")[::2]:
        ids.add_(1).remainder_(tiny.VOCABULARY)
    after = trainer.infer(batch, TokenLogprobs())["logprobs"].split(batch.lengths.tolist())
    assert list(map(torch.equal, before, after)) == [False, True] * 5


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize(("layout", "precision"), [("TP 2+SP", "float32"), ("EP 2", "bfloat16")])
def test_a_refit_and_an_export_give_the_original_tensors(make, saved, tmp_path, name, layout, precision):
    trainer, model = make(saved(name), layout, precision=precision), tiny.plain(saved(name))
    trainer.export(tmp_path)
    torch.testing.assert_close(stored(tmp_path), stored(Path(saved(name))), atol=0, rtol=0)
    rounded = {key: own.detach().to(getattr(torch, precision)) for key, own in model.named_parameters()}
    torch.testing.assert_close(oracle.gathered(trainer, "refit"), model.state_dict() | rounded, atol=0, rtol=0)
    batch = oracle.sample_batch()
    metrics = values(trainer.train(batch, NLLLoss()))
    assert metrics["loss"] == pytest.approx(oracle.sft_loss(model, batch).item(), rel=2e-2)
    assert not metrics["skipped_updates"]


def test_an_mxfp4_checkpoint_computes_what_transformers_does(make, saved, tmp_path):
    settings = {"quant_method": "mxfp4", "dequantize": True}
    folder = rewrite(saved("gpt-oss"), tmp_path / "in", in_mxfp4(saved("gpt-oss")), quantization_config=settings)
    trainer, model, batch = make(folder, "EP 2"), tiny.plain(folder).float(), oracle.sample_batch()
    torch.testing.assert_close(oracle.gathered(trainer, "refit"), model.state_dict(), atol=0, rtol=0)
    for own in (trainer, trainer.reference()):
        logprobs = own.infer(batch, TokenLogprobs())["logprobs"]
        torch.testing.assert_close(logprobs, oracle.logprobs(model, batch), atol=megatron.TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", ["gpt-oss", "nano"])
def test_each_layout_or_back_end_goes_on_from_the_one_before(make, saved, tmp_path, name):
    batch, settings = oracle.sample_batch(), {"optimizer": {"kwargs": {"lr": 1e-3}}}
    layouts = ["EP 2", "EP 2", "TP 2+SP", "Automodel", "PP 2"]

    def build(layout):
        if layout == "Automodel":
            return build_trainer(oracle.policy_config(saved(name), **settings), LocalGroup("cpu"))
        return make(saved(name), layout, **settings)

    def two_steps(trainer):
        return [values(trainer.train(batch, NLLLoss()))[metric] for metric in ("loss", "grad_norm")]

    unbroken = build(layouts[0])
    expected = [two_steps(unbroken) for _ in layouts]
    for index, layout in enumerate(layouts):
        trainer = build(layout)
        if index:
            trainer.load(tmp_path / str(index - 1), 2 * index)
        tolerance = 0 if layout == layouts[0] else megatron.TOLERANCE
        assert two_steps(trainer) == pytest.approx(expected[index], rel=tolerance, abs=0), layout
        trainer.save(tmp_path / str(index))()


@pytest.mark.parametrize(("name", "layout"), [*((name, "TP 2+SP") for name in SPARSE), ("nemotron-h", "TP 2")])
def test_adapters_are_trained(clusters, saved, name, layout):
    peft = {"enabled": True, "target_modules": ["*_proj"]}
    policy = megatron.policy_of(saved(name), layout, megatron_cfg={"peft": peft})
    trainer, model = build_trainer(policy, clusters(2).training, random_adapters=True), tiny.plain(saved(name))
    oracle.add_lora(model, oracle.gathered(trainer, "masters"), 4)
    assert all(hasattr(layer, "lora_A") for layer in model.model.modules() if type(layer) is torch.nn.Linear)
    assert_gradients(trainer, model, oracle.sample_batch())


def test_gpt_oss_takes_a_scalar_head(clusters, saved):
    trainer = build_trainer(megatron.policy_of(saved("gpt-oss"), "PP 2"), clusters(2).training, scalar_head=True)
    model = AutoModelForSequenceClassification.from_pretrained(saved("gpt-oss"), num_labels=1)
    model.score.weight.data = oracle.gathered(trainer, "masters")["score.weight"]
    batch, loss, plain = oracle.task("rm", tiny.plain(saved("gpt-oss")))
    trainer.backward(batch, loss)
    expected = oracle.gradients(model, plain(model, batch))
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < megatron.TOLERANCE, name


@pytest.mark.parametrize("name", ROUTERS)
def test_router_replay_trains_with_the_experts_that_were_first_chosen(make, saved, name):
    model, batch = tiny.plain(saved(name)), oracle.sample_batch()
    trainer = make(saved(name), "PP 2, recomputed", router_replay={"enabled": True}, **SMALL)
    trainer.infer(batch, TokenLogprobs())
    routes, real = batch.tokens["routed_experts"], oracle.padded(batch)[1].flatten()
    recorded = routes.clone()
    routes.add_(1).remainder_(4)  # not what they would choose
    routers = {key: own for key, own in model.named_modules() if key.endswith(("gate", "router"))}
    seen = {}
    hooks = [own.register_forward_hook(lambda *call: seen.update({call[0]: call[2][2]})) for own in routers.values()]
    oracle.logprobs(model, batch)

    def replay(chosen, router, inputs, outputs):
        logits = outputs[0].gather(1, chosen)
        weights = logits.softmax(1) if name == "gpt-oss" else 2.5 * logits.sigmoid() / logits.sigmoid().sum(1, True)
        return outputs[0], weights, chosen

    for (key, router), hook in zip(routers.items(), hooks, strict=True):
        hook.remove()
        index = int(key.split(".")[2])
        assert torch.equal(recorded[:, index].long().sort().values, seen[router][real].sort().values)
        chosen = seen[router].index_put((real,), routes[:, index].long())
        router.register_forward_hook(functools.partial(replay, chosen))
    assert_gradients(trainer, model, batch)


def test_gpt_oss_has_the_balancing_loss_of_transformers(make, saved):
    cfg = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.3}
    trainer, model = make(saved("gpt-oss"), "TP 2+SP", cfg=cfg, **SMALL), tiny.plain(saved("gpt-oss"))
    batch = oracle.sample_batch()
    layers = [model(ids[None], output_router_logits=True).router_logits for ids in batch.rows("token_ids")]
    losses = torch.stack([torch.stack([load_balancing_loss_func((x,), 4, 2) / 2 for x in own]) for own in layers])
    assert values(trainer.backward(batch, NLLLoss()))["load_balancing_loss"] == pytest.approx(losses.mean().item())
    expected = oracle.gradients(model, oracle.sft_loss(model, batch) + 0.3 * losses.sum(1).mean())
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < megatron.TOLERANCE, name


@pytest.mark.parametrize("name", ROUTERS)
def test_a_frozen_router_stays_and_only_a_correction_bias_follows_the_loads(make, saved, name):
    cfg = {"freeze_moe_router": True, "moe_router_bias_update_rate": 0.01, "moe_router_load_balancing_type": "aux_loss"}
    trainer, model, batch = make(saved(name), "PP 2", cfg=cfg, **SMALL), tiny.plain(saved(name)), oracle.sample_batch()
    trainer.train(batch, NLLLoss())
    router, masters, chosen = model.get_submodule(ROUTERS[name]), oracle.gathered(trainer, "masters"), []
    with router.register_forward_hook(lambda *call: chosen.append(call[2][2])):
        oracle.logprobs(model, batch)
    loads = chosen[0][oracle.padded(batch)[1].flatten()].flatten().bincount(minlength=4).float()
    if name == "nano":
        router.e_score_correction_bias += 0.01 * (loads.mean() - loads).sign()
    for key, expected in router.state_dict().items():
        torch.testing.assert_close(masters[f"{ROUTERS[name]}.{key}"], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("name", "layers"), [("gpt-oss", 2), ("nano", 4)])
def test_verify_compares_megatron_with_automodel(on_two, saved, tmp_path, capsys, name, layers):
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"policy: {{model_name: {saved(name)}}}\nlogger: {{log_dir: {tmp_path}}}\n"
        "cluster: {gpus_per_node: 2}\ndata: {train: {dataset_name: arithmetic}}"
    )
    layout = [f"{KEY}.tensor_model_parallel_size=2", f"{KEY}.sequence_parallel=true"]
    assert main(["verify", "--config", str(recipe), "--layers", str(layers), *on_two, *layout]) == 0
    assert capsys.readouterr().out.count("agrees") == 5


@pytest.mark.parametrize("name", ["gpt-oss", "nano"])
def test_a_run_samples_from_the_trainers_weights_and_is_exported(on_two, saved, tmp_path, name):
    run = TinyRun(tmp_path, "grpo", saved(name), steps=2, workers=2)
    assert run(*on_two, f"{KEY}.expert_model_parallel_size=2") == 0
    assert all(line["train/token_mult_prob_error"] < 1.0001 for line in run.metrics()[1:])
    assert main(["export", str(run.checkpoints / "step_2"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(stored(tmp_path / "out"), stored(run.log / "model"), atol=0, rtol=0)
    batch = oracle.sample_batch()
    before, after = (oracle.logprobs(tiny.plain(folder), batch) for folder in (saved(name), tmp_path / "out"))
    assert (after - before).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "layout", "cfg"),
    [
        ("super", "TP 2+SP", {"mtp_num_layers": 2}),
        ("super", "PP 2, recomputed", {"mtp_num_layers": 2}),
        ("nano", "CP 2", {"mtp_num_layers": 1}),
        ("super", "EP 2", {"mtp_num_layers": 5, "mtp_use_repeated_layer": True, "mtp_detach_heads": True}),
    ],
    ids=str,
)
def test_mtp_layers_are_trained_as_on_each_sample_alone(make, tmp_path, name, layout, cfg):
    assert_trains_mtp(make, hybrid.save_with_mtp(tmp_path, name, 2), layout, cfg, SMALL, hybrid.Predictor)


def test_a_run_trains_mtp_layers_resumes_and_is_exported(on_two, tmp_path):
    folder = hybrid.save_with_mtp(tmp_path / "model", "super", 2)
    run = TinyRun(tmp_path, "grpo", folder, steps=2, workers=2)
    keys = ["pipeline_model_parallel_size=2", "mtp_num_layers=1", "moe_router_bias_update_rate=1e-3"]
    assert run(*(overrides := [*on_two, *(f"{KEY}.{key}" for key in keys)])) == 0
    assert all(line["train/token_mult_prob_error"] < 1.0001 < line["train/mtp_1_loss"] for line in run.metrics()[1:])
    assert main(["export", str(run.checkpoints / "step_2"), str(tmp_path / "out")]) == 0
    after, before = stored(tmp_path / "out"), stored(Path(folder))
    torch.testing.assert_close(after, stored(run.log / "model"), atol=0, rtol=0)
    assert after.keys() == before.keys()
    changed = {key: not torch.equal(after[key], own) for key, own in before.items() if key.startswith("mtp.")}
    assert changed == {key: key.startswith(("mtp.layers.0.", "mtp.layers.1.")) for key in changed}
    assert run(*overrides, "grpo.max_num_steps=3") == 0


@pytest.mark.parametrize("name", ["gpt-oss", "nano"])
@pytest.mark.parametrize("layout", ["TP+SP×CP, recomputed", "TP+SP×PP, EP 2"])
def test_a_layout_of_four_workers_equals_transformers(make, saved, name, layout):
    assert_equals_transformers(make(saved(name), layout, **SMALL), saved(name))
