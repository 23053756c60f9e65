"""DeepSeek-V3, Moonlight, GLM and multi-token prediction on Megatron workers, against plain transformers.

`test_megatron.py` runs one of these cases outside the nightly tests.
"""

import functools
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl.cli.main import main
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.checkpoints.runs import TinyRun
from tests.training import deepseek, megatron, oracle, trees
from tests.training.backends.test_megatron import KEY, assert_gradients, clusters, make, on_two, stored  # noqa: F401
from tests.training.deepseek import SMALL, assert_equals_transformers, assert_trains_mtp

# ruff: noqa: F811
pytestmark = [pytest.mark.mcore, pytest.mark.nightly]
PUBLISHED = ["deepseek", "moonlight", "glm-4.5", "glm-4.7-flash"]
PAIRS = ["TP 2+SP", "PP 2, recomputed", "EP 2", "CP 2"]
SELECTIVE = megatron.RECOMPUTED | {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "moe"]}
REPEATED, DETACHED = {"mtp_use_repeated_layer": True}, {"mtp_detach_heads": True}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name, mtp=0: deepseek.save(tmp_path_factory.mktemp("model"), name, mtp))


@pytest.mark.parametrize("name", deepseek.MODELS)
def test_one_worker_equals_transformers(make, saved, name):
    assert_equals_transformers(make(saved(name), "one worker"), saved(name))


def test_one_worker_trains_mtp_layers(make, saved):
    assert_trains_mtp(make, saved("deepseek", 2), "one worker", {"mtp_num_layers": 2}, {"share_prefixes": False})


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("layout", PAIRS)
def test_a_layout_equals_transformers(make, saved, name, layout):
    assert_equals_transformers(make(saved(name), layout, **SMALL), saved(name))


def test_selective_recomputation_and_trees_equal_transformers(make, saved):
    trees.assert_equals_separate_calls(make(saved("deepseek"), "CP 2", cfg=SELECTIVE), tiny.plain(saved("deepseek")))


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize(("layout", "precision"), [("TP 2+SP", "float32"), ("EP 2", "bfloat16")])
def test_a_refit_and_an_export_give_the_original_tensors(make, saved, tmp_path, name, layout, precision):
    """The MTP layer is left out of training, and copied."""
    trainer = make(folder := saved(name, 1), layout, precision=precision)
    trainer.export(tmp_path)
    torch.testing.assert_close(stored(tmp_path), stored(Path(folder)), atol=0, rtol=0)
    expected = tiny.plain(folder).state_dict()
    expected = {key: own if key == BIAS else own.to(getattr(torch, precision)) for key, own in expected.items()}
    torch.testing.assert_close(oracle.gathered(trainer, "refit"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", PUBLISHED[:3])
def test_adapters_are_trained_on_every_linear_layer(clusters, saved, name):
    policy = megatron.policy_of(saved(name), "TP 2+SP", lora=True)
    trainer, model = build_trainer(policy, clusters(2).training, random_adapters=True), tiny.plain(saved(name))
    oracle.add_lora(model, oracle.gathered(trainer, "masters"), 4)
    assert all(hasattr(layer, "lora_A") for layer in model.model.modules() if type(layer) is torch.nn.Linear)
    assert_gradients(trainer, model, oracle.sample_batch())


def test_a_scalar_head_is_trained(clusters, saved):
    trainer = build_trainer(megatron.policy_of(saved("deepseek"), "PP 2"), clusters(2).training, scalar_head=True)
    model = AutoModelForSequenceClassification.from_pretrained(saved("deepseek"), num_labels=1)
    model.score.weight.data = oracle.gathered(trainer, "masters")["score.weight"]
    batch, loss, plain = oracle.task("rm", tiny.plain(saved("deepseek")))
    trainer.backward(batch, loss)
    error, name = oracle.worst_error(
        oracle.gathered(trainer, "gradients"), oracle.gradients(model, plain(model, batch))
    )
    assert error < megatron.TOLERANCE, name


def routed(model, ids):
    """The logits and the choices of the last layer's router, for one sample."""
    seen = []
    with model.model.layers[1].mlp.gate.register_forward_hook(lambda *call: seen.append(call[2])):
        model(ids[None])
    return seen[0][0], seen[0][2]


def test_router_replay_trains_with_the_experts_that_were_first_chosen(make, saved):
    model, batch = tiny.plain(saved("deepseek")), oracle.sample_batch()
    trainer = make(saved("deepseek"), "TP 2+SP", router_replay={"enabled": True}, **SMALL)
    trainer.infer(batch, TokenLogprobs())
    first = torch.cat([routed(model, ids)[1] for ids in batch.rows("token_ids")])
    assert torch.equal(batch.tokens["routed_experts"][:, 1].long().sort().values, first.sort().values)

    routes = batch.tokens["routed_experts"] = (batch.tokens["routed_experts"] + 1) % 8  # not what they would choose
    real = oracle.padded(batch)[1].flatten()
    chosen = torch.zeros(len(real), 3, dtype=torch.long).index_put((real,), routes[:, 1].long())

    def replay(gate, inputs, outputs):
        scores = outputs[0].sigmoid().gather(1, chosen)
        return outputs[0], 2.5 * scores / scores.sum(1, keepdim=True), chosen

    model.model.layers[1].mlp.gate.register_forward_hook(replay)
    assert_gradients(trainer, model, batch)


@pytest.mark.parametrize(
    ("layout", "cfg"), [("TP 2+SP", {}), ("CP 2", SELECTIVE), ("PP 2, recomputed", {}), ("EP 2", {})]
)
def test_the_bias_and_the_balancing_loss_follow_each_samples_tokens(make, saved, layout, cfg):
    cfg = cfg | {"moe_router_bias_update_rate": 0.01}
    cfg |= {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.3}
    trainer, model = make(saved("deepseek"), layout, cfg=cfg, **SMALL), tiny.plain(saved("deepseek"))
    batch = oracle.grpo_batch(model)
    batch.samples["advantages"][:3] = 0  # a group that would otherwise skip the backward pass
    logits, chosen = zip(*(routed(model, ids) for ids in batch.rows("token_ids")), strict=True)
    losses = []
    for scores in (own.sigmoid() for own in logits):  # equations 17 to 20 of DeepSeek-V3's report
        shares = scores.topk(3).indices.flatten().bincount(minlength=8) * 8 / (3 * len(scores))
        losses.append((shares * (scores / scores.sum(1, keepdim=True)).mean(0)).sum())
    balance, loads = torch.stack(losses).mean(), torch.cat(chosen).flatten().bincount(minlength=8).float()

    trainer.evaluate(oracle.sample_batch(seed=1), NLLLoss())  # validation counts for nothing
    metrics = values(trainer.backward(batch, oracle.grpo_loss(kl=0)))
    assert metrics["load_balancing_loss"] == pytest.approx(balance.item(), rel=1e-5)
    expected = oracle.gradients(model, oracle.loss(model, batch, kl=0) + 0.3 * balance)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < megatron.TOLERANCE, name
    moved = model.get_buffer(BIAS) + 0.01 * (loads.mean() - loads).sign()
    torch.testing.assert_close(oracle.gathered(trainer, "refit")[BIAS], moved)


@pytest.mark.parametrize(
    ("name", "layout", "cfg"),
    [
        ("deepseek", "TP 2+SP", {"mtp_num_layers": 2}),
        ("deepseek", "CP 2", {"mtp_num_layers": 3} | REPEATED),
        ("deepseek", "PP 2, recomputed", {"mtp_num_layers": 2} | REPEATED),
        ("glm-4.5", "PP 2", {"mtp_num_layers": 2} | DETACHED),
        ("glm-4.5", "TP 2+SP", {"mtp_num_layers": 1} | SELECTIVE),
        ("glm-4.7-flash", "EP 2", {"mtp_num_layers": 5} | REPEATED | DETACHED),
        ("unusual", "PP 2", {"mtp_num_layers": 1}),
    ],
    ids=str,
)
def test_mtp_layers_are_trained_as_on_each_sample_alone(make, saved, name, layout, cfg):
    assert_trains_mtp(make, saved(name, 2), layout, cfg, SMALL)


def test_mtp_on_a_tree_is_that_of_its_separate_calls(make, saved):
    episodes, groups = trees.episodes_of(trees.EXAMPLE)
    trainer = make(saved("deepseek", 2), "CP 2", cfg={"mtp_num_layers": 2})
    metrics = values(trainer.evaluate(trees.batch_of_calls(episodes, groups), NLLLoss()))
    apart = trees.separate([call for calls in episodes for call in calls])
    expected = deepseek.Predictor(saved("deepseek", 2), 2).losses(apart, 2)
    assert [metrics["mtp_1_loss"], metrics["mtp_2_loss"]] == pytest.approx(expected.tolist(), rel=1e-5)


def test_detached_mtp_layers_are_clipped_apart_and_change_no_update_of_the_model(make, saved):
    settings = {"max_grad_norm": 0.05, "optimizer": oracle.sgd(1.0)}
    cfg = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0} | DETACHED
    trainers = [make(saved("deepseek", 1), "PP 2", cfg=own, **settings) for own in (cfg, {})]
    before = oracle.gathered(trainers[0], "masters")
    norms = [values(trainer.train(oracle.sample_batch(), NLLLoss()))["grad_norm"] for trainer in trainers]
    assert norms[0] == pytest.approx(norms[1], rel=1e-6)
    after, without = (oracle.gathered(trainer, "masters") for trainer in trainers)
    torch.testing.assert_close({name: after[name] for name in without}, without)
    steps = torch.cat([(after[name] - before[name]).flatten() for name in after.keys() - without.keys()])
    assert steps.norm().item() == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_checkpoint_resumes_in_another_layout_and_the_export_has_what_was_trained(make, saved, tmp_path, name):
    folder, batch = saved(name, 2), oracle.sample_batch()
    settings = {
        "cfg": {"mtp_num_layers": 1, "moe_router_bias_update_rate": 0.05},
        "optimizer": {"kwargs": {"lr": 1e-2}},
    }
    unbroken = make(folder, "PP 2", **settings)
    unbroken.train(batch, NLLLoss())
    unbroken.save(tmp_path / "step")()
    expected = [values(unbroken.train(batch, NLLLoss())) for _ in range(2)]
    resumed = make(folder, "TP 2+SP", **settings)
    resumed.load(tmp_path / "step", 1)
    for metrics in expected:
        assert values(resumed.train(batch, NLLLoss())) == pytest.approx(metrics, rel=megatron.TOLERANCE)

    resumed.export(out := tmp_path / "out")
    assert oracle.gathered(resumed, "refit").keys() == tiny.plain(folder).state_dict().keys()
    ours = resumed.infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(oracle.logprobs(tiny.plain(out), batch), ours, atol=megatron.TOLERANCE, rtol=0)
    assert_has_trained_mtp_layer(stored(out), stored(Path(folder)))
    losses = values(resumed.evaluate(batch, NLLLoss()))
    assert values(make(str(out), "EP 2", **settings).evaluate(batch, NLLLoss())) == pytest.approx(losses, rel=1e-5)


def assert_has_trained_mtp_layer(after, before):
    """The first MTP layer has changed and repeats the new embedding and head, and the second is as it was."""
    assert after.keys() == before.keys()
    same = {key for key in before if torch.equal(after[key], before[key]) and ".experts." not in key}
    assert same == {key for key in before if key.startswith("model.layers.3.") and ".experts." not in key}
    assert torch.equal(after["model.layers.2.embed_tokens.weight"], after["model.embed_tokens.weight"])
    assert torch.equal(after["model.layers.2.shared_head.head.weight"], after["lm_head.weight"])


def test_a_run_trains_mtp_layers_and_its_checkpoint_is_exported(on_two, saved, tmp_path, capsys):
    """As Moonlight's does, the config names code of its own, and the recipe trusts it for the tokenizer's sake."""
    config = Path(folder := deepseek.save(tmp_path / "model", "moonlight", 2), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoConfig": "absent.Config"}}))
    run = TinyRun(tmp_path, "grpo", folder, steps=2, workers=2)
    keys = ["pipeline_model_parallel_size=2", "mtp_num_layers=1", "moe_router_bias_update_rate=1e-3"]
    overrides = [*on_two, "policy.trust_remote_code=true", *(f"{KEY}.{key}" for key in keys)]
    assert run(*overrides) == 0
    assert all(line["train/token_mult_prob_error"] < 1.0001 < line["train/mtp_1_loss"] for line in run.metrics()[1:])
    assert main(["export", str(run.checkpoints / "step_2"), str(tmp_path / "out")]) == 0
    assert_has_trained_mtp_layer(stored(tmp_path / "out"), stored(Path(folder)))
    torch.testing.assert_close(stored(tmp_path / "out"), stored(run.log / "model"), atol=0, rtol=0)
    assert run(*overrides, "grpo.max_num_steps=3", f"{KEY}.mtp_num_layers=0") == 2
    assert "was trained with 1; change it back" in capsys.readouterr().err
    assert run(*overrides, "grpo.max_num_steps=3") == 0


def test_a_checkpoint_without_mtp_layers_gets_them_from_its_base(on_two, make, saved, tmp_path):
    run = TinyRun(tmp_path, "sft", folder := saved("deepseek", 1), steps=2, workers=2)
    assert run(*on_two[:1]) == 0
    trainer = make(str(run.checkpoints / "step_2"), "PP 2", cfg={"mtp_num_layers": 1})
    expected = tiny.plain(f"{folder}/deeper").model.layers[2].state_dict(prefix="model.layers.2.")
    masters = oracle.gathered(trainer, "masters")
    torch.testing.assert_close({name: masters[name] for name in expected}, expected, atol=0, rtol=0)


def test_verify_compares_latent_attention_with_automodel(on_two, saved, tmp_path, capsys):
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"policy: {{model_name: {saved('deepseek', 1)}}}\nlogger: {{log_dir: {tmp_path}}}\n"
        "cluster: {gpus_per_node: 2}\ndata: {train: {dataset_name: arithmetic}}"
    )
    keys = ["tensor_model_parallel_size=2", "sequence_parallel=true", "mtp_num_layers=1"]
    assert main(["verify", "--config", str(recipe), *on_two, *(f"{KEY}.{key}" for key in keys)]) == 0
    assert capsys.readouterr().out.count("agrees") == 5


@pytest.mark.parametrize("layout", ["TP+SP×CP, recomputed", "TP+SP×PP, EP 2", "DP×PP"])
def test_four_workers_train_mtp_layers(make, saved, layout):
    assert_trains_mtp(make, saved("deepseek", 2), layout, {"mtp_num_layers": 2}, SMALL)
