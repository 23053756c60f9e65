"""What every Trainer promises, asked only through its verbs. To add a back end, add a line to `SUBJECTS`."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from nemo_rl.batch import Batch
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.cluster.stored_batch import StoredBatch
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs, Values
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.rollouts.rollout import batch_of_groups
from nemo_rl.training.trainer import MAX_SKIPPED_IN_A_ROW, build_trainer, training_extra
from tests import tiny
from tests.cluster.transfers import assert_refitted
from tests.training import oracle
from tests.training.oracle import TITAN, Given, sgd

ONE_AT_A_TIME = {"sequence_packing": {"enabled": False}}
FAST = {"optimizer": {"kwargs": {"lr": 1e-2}}}


@dataclass(frozen=True)
class Subject:
    """`policy` chooses the back end and its layout. What it `lacks`, it must refuse."""

    workers: int
    policy: dict
    lacks: tuple = ()
    device: str = "cpu"


def megatron(workers, device="cpu", **cfg):
    return Subject(workers, {"megatron_cfg": {"enabled": True, **cfg}}, device=device)


def titan(workers, **cfg):
    return Subject(workers, {"trainer": TITAN, "dtensor_cfg": cfg}, lacks=("lora", "bfloat16"))


mcore, nightly, gpu = pytest.mark.mcore, pytest.mark.nightly, pytest.mark.gpu
SUBJECTS = [
    pytest.param(Subject(1, {}), id="automodel"),
    pytest.param(titan(1), id="titan"),
    pytest.param(titan(4, tensor_parallel_size=2, pipeline_parallel_size=2), id="titan-TP×PP", marks=nightly),
    pytest.param(titan(2), id="titan-DP", marks=nightly),
    pytest.param(megatron(2), id="megatron-DP", marks=mcore),
    pytest.param(
        megatron(2, tensor_model_parallel_size=2, sequence_parallel=True), id="megatron-TP", marks=[mcore, nightly]
    ),
    pytest.param(megatron(2, pipeline_model_parallel_size=2), id="megatron-PP", marks=[mcore, nightly]),
    pytest.param(megatron(2, context_parallel_size=2), id="megatron-CP", marks=[mcore, nightly]),
    pytest.param(megatron(1), id="megatron", marks=[mcore, nightly]),
    pytest.param(megatron(1, "cuda"), id="megatron-cuda", marks=[mcore, gpu]),
]


@pytest.fixture(scope="module")
def groups():
    """`groups(size, extra, device)` are workers, which are kept until others are asked for."""
    held = {}
    with ExitStack() as stack:

        def group(size, extra, device):
            if (size, extra, device) not in held:
                held.clear()
                stack.close()
                config = ClusterConfig(device=device, gpus_per_node=size, hang_timeout_s=300)
                held[size, extra, device] = stack.enter_context(start_cluster(config, None, extra)).training
            return held[size, extra, device]

        yield group


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request):
    return request.param


@pytest.fixture
def make(subject, groups):
    """`make(folder, **policy)` is the subject's trainer, or None where it has rightly refused."""

    def make(folder, scalar_head=False, lora=False, **changes):
        policy = oracle.policy_config(folder, **subject.policy | changes)
        policy.dtensor_cfg.lora_cfg.enabled = lora and not policy.megatron_cfg.enabled
        policy.megatron_cfg.peft.enabled = lora
        workers = groups(subject.workers, training_extra(policy), subject.device)
        if {"lora" * lora, policy.precision} & set(subject.lacks):
            with pytest.raises(UserError, match=r"lora_cfg|policy\.precision"):
                build_trainer(policy, workers)
            return None
        make.policy = policy
        return build_trainer(policy, workers, scalar_head=scalar_head)

    return make


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def logprobs(trainer, batch):
    return trainer.infer(batch, TokenLogprobs())["logprobs"]


@pytest.mark.parametrize(("family", "algorithm"), [("llama", "sft"), ("qwen2", "dpo"), ("qwen3", "grpo")])
def test_loss_and_gradients_are_those_of_plain_transformers(make, tiny_model, family, algorithm):
    model, trainer = tiny.plain(tiny_model(family)), make(tiny_model(family), sequence_packing={"train_mb_tokens": 31})
    batch, loss, expected_loss = oracle.task(algorithm, model)
    expected = expected_loss(model, batch)
    assert values(trainer.backward(batch, loss))["loss"] == pytest.approx(expected.item(), rel=1e-5)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < 1e-5, name


def test_a_gradient_that_is_added_up_in_parts_is_that_of_the_whole_batch(make, subject, tiny_model):
    model, trainer = tiny.plain(tiny_model("qwen3")), make(tiny_model("qwen3"))
    if subject.policy.get("trainer"):
        assert trainer.most_parts(1000) == 1  # nothing says where another back end keeps its gradients
        return
    batch = oracle.grpo_batch(model)
    batch.mask_out(torch.arange(len(batch)) == 0)
    gradient = trainer.gradient_sum(oracle.grpo_loss())
    for part in ([0], range(1, 3), range(3, len(batch))):  # the first has no trained token
        gradient.add(StoredBatch.of(batch).select(part))
        logprobs(trainer, batch.select([1]))
    expected = oracle.loss(model, batch)
    assert values(gradient.finish())["loss"] == pytest.approx(expected.item(), rel=1e-5)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < 1e-5, name


def test_one_token_of_loss_four_and_three_of_none_in_another_micro_batch_give_one(make, tiny_model):
    batch = Batch.from_lists([[1, 5], [1, 5, 6, 7]], [[0, 1], [0, 1, 1, 1]], given=[[0, 4], [0, 0, 0, 0]])
    metrics = values(make(tiny_model(), **ONE_AT_A_TIME).train(batch, Given()))
    assert metrics["loss"] == metrics["again"] == 1.0


def test_a_fully_masked_sample_changes_neither_loss_nor_gradient(make, tiny_model):
    trainer, batch = make(tiny_model(), **ONE_AT_A_TIME), oracle.sample_batch()
    expected = values(trainer.backward(batch, NLLLoss())), oracle.gathered(trainer, "gradients")
    longer = Batch.concatenate([batch, Batch.from_lists([[1, 2, 3]], [[False] * 3])])
    assert values(trainer.backward(longer, NLLLoss())) == pytest.approx(expected[0])
    torch.testing.assert_close(oracle.gathered(trainer, "gradients"), expected[1])


def test_one_sample_is_enough_and_so_is_no_backward_pass_at_all(make, tiny_model):
    model, trainer = tiny.plain(tiny_model()), make(tiny_model())
    batch = oracle.grpo_batch(model, [(4, [5])])
    for advantage in (1.0, 0.0):
        batch.samples["advantages"].fill_(advantage)
        expected = oracle.loss(model, batch, kl=0)
        assert values(trainer.backward(batch, oracle.grpo_loss(kl=0)))["loss"] == pytest.approx(expected.item(), 1e-5)
        assert oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))[0] < 1e-5


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_update_after_clipping_has_the_maximum_norm(make, tiny_model, precision):
    if trainer := make(tiny_model(), precision=precision, max_grad_norm=0.25, optimizer=sgd(1.0)):
        before = oracle.gathered(trainer, "masters")
        assert values(trainer.train(oracle.sample_batch(), Given(100)))["grad_norm"] > 10
        moved = [value - before[name] for name, value in oracle.gathered(trainer, "masters").items()]
        assert float(torch.nn.utils.get_total_norm(moved)) == pytest.approx(0.25, rel=1e-5)


def test_under_bfloat16_the_masters_keep_the_files_bits_and_an_update_of_a_millionth(make, tiny_model):
    adam = {"kwargs": {"lr": 1e-6, "weight_decay": 0}}
    if trainer := make(tiny_model("qwen3"), precision="bfloat16", optimizer=adam):
        model, batch = tiny.plain(tiny_model("qwen3")), oracle.sample_batch()
        assert_same(oracle.gathered(trainer, "masters"), dict(model.named_parameters()))
        assert 1e-4 < (logprobs(trainer, batch) - oracle.logprobs(model, batch)).abs().max() < 0.1
        trainer.train(batch, NLLLoss())
        moved = oracle.gathered(trainer, "masters")["model.norm.weight"] - model.model.norm.weight
        assert moved.abs().tolist() == pytest.approx([1e-6] * 32, rel=0.1)  # Adam's first step is the rate


def test_validation_changes_nothing(make, tiny_model):
    def losses_and_weights(validate):
        trainer, losses = make(tiny_model(), **FAST), []
        for _ in range(3):
            if validate:
                trainer.evaluate(oracle.sample_batch(seed=1), NLLLoss())
            losses.append(values(trainer.train(oracle.sample_batch(), NLLLoss()))["loss"])
        return losses, oracle.gathered(trainer, "masters")

    assert_same(losses_and_weights(True), losses_and_weights(False))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights_or_the_optimizer(make, tiny_model, poison, caplog):
    batch = oracle.sample_batch()
    poisoned, healthy = (make(tiny_model(), **FAST) for _ in range(2))
    metrics = values(poisoned.train(batch, Given(poison)))
    assert metrics["skipped_updates"] == 1 and "grad_norm" not in metrics and "skipped" in caplog.text
    for trainer in (poisoned, healthy):
        trainer.train(batch, NLLLoss())
    assert_same(oracle.gathered(poisoned, "masters"), oracle.gathered(healthy, "masters"))
    with pytest.raises(RunError, match=f"not finite in {MAX_SKIPPED_IN_A_ROW} optimizer steps in a row"):
        for _ in range(MAX_SKIPPED_IN_A_ROW):
            poisoned.train(batch, Given(poison))


def test_changing_a_sample_leaves_its_packed_neighbours_logprobs_as_they_were(make, tiny_model):
    trainer, batch = make(tiny_model()), oracle.sample_batch()
    before = logprobs(trainer, batch)
    changed = batch.token_indices([1])[9:]
    batch.tokens["token_ids"][changed] = 77
    assert (logprobs(trainer, batch) != before).nonzero().squeeze(1).tolist() == changed.tolist()


def test_a_rollout_is_cut_into_optimizer_steps_and_the_scheduler_steps_once(make, tiny_model):
    scheduler = [
        {"name": "torch.optim.lr_scheduler.LinearLR", "kwargs": {"start_factor": 0.5, "total_iters": 2}},
        {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.1}},
        {"milestones": [2]},
    ]
    trainer = make(tiny_model(), train_global_batch_size=5, optimizer=sgd(0.1), scheduler=scheduler, max_grad_norm=None)
    model, batch = tiny.plain(tiny_model()), oracle.sample_batch()
    for lr in (0.05, 0.075, 0.1, 0.01):
        assert values(trainer.train(batch, NLLLoss()))["lr"] == pytest.approx(lr)
        for half in (batch.select(range(5)), batch.select(range(5, 10))):
            for name, gradient in oracle.gradients(model, oracle.sft_loss(model, half)).items():
                model.get_parameter(name).data -= lr * gradient
    assert oracle.worst_error(oracle.gathered(trainer, "masters"), dict(model.named_parameters()))[0] < 1e-5


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_stays_the_original_model(make, tiny_model, lora, precision):
    if trainer := make(tiny_model(), lora=lora, precision=precision, **FAST):
        batch, reference = oracle.sample_batch(), trainer.reference()
        original = logprobs(trainer, batch)
        trainer.train(batch, NLLLoss())
        assert torch.equal(logprobs(reference, batch), original)
        assert (logprobs(trainer, batch) - original).abs().max() > 0.1
        assert (reference.remote is trainer.remote) == lora


@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("qwen3", False), ("qwen2", True)])
def test_an_export_gives_the_trained_logprobs_in_plain_transformers(make, tiny_model, tmp_path, family, lora):
    if trainer := make(tiny_model(family), lora=lora, refit_buffer_size_gb=2e-5, **FAST):
        oracle.assert_exports(trainer, tiny_model(family), tmp_path)


def test_a_reward_model_exports_as_a_classifier_and_is_read_back(make, tiny_model, tmp_path):
    trainer = make(tiny_model("qwen3"), scalar_head=True, **FAST)
    batch, loss, _ = oracle.task("rm", tiny.plain(tiny_model("qwen3")))
    trainer.train(batch, loss)
    trainer.export(tmp_path)
    ours = trainer.infer(batch, Values())["values"]
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = [
        model(ids[None], attention_mask=torch.ones(1, len(ids))).logits.item() for ids in batch.rows("token_ids")
    ]
    ends_in_padding = [ids[-1] == 0 for ids in batch.rows("token_ids")]  # where transformers looks one token earlier
    for value, wanted, skipped in zip(ours[batch.mask].tolist(), expected, ends_in_padding, strict=True):
        assert skipped or value == pytest.approx(wanted, abs=1e-5)
    assert torch.equal(make(str(tmp_path), scalar_head=True).infer(batch, Values())["values"], ours)


@pytest.mark.parametrize("lora", [False, True])
def test_an_engine_on_other_workers_or_the_same_is_refitted(make, subject, tiny_model, lora):
    settings = {"refit_buffer_size_gb": 40_000 / 2**30, "generation": {"backend": "builtin"}}
    if trainer := make(tiny_model("qwen3"), lora=lora, **settings, **FAST):
        trainer.train(oracle.sample_batch(), NLLLoss())
        for workers in [LocalGroup("cpu"), trainer.workers] if subject.workers > 1 else [trainer.workers]:
            generator = build_generator(make.policy, workers, tiny.tokenizer())
            generator.load_weights(trainer.weights())
            assert_refitted(generator, trainer)
        requests = [Request([1, 9 + at, 30], [at, 10 + at], 9) for at in range(3)]
        batch = batch_of_groups(requests, generator.generate(requests, Sampling()))
        sampled = batch.tokens["generation_logprobs"]
        torch.testing.assert_close(logprobs(trainer, batch), sampled, atol=2e-5, rtol=0)
        assert (oracle.logprobs(tiny.plain(tiny_model("qwen3")), batch) - sampled).abs().max() > 0.1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_making_room_for_an_engine_changes_nothing(make, tiny_model, precision):
    def outcome(offload):
        if not (trainer := make(tiny_model("qwen3"), precision=precision, **FAST)):
            return {}
        batch, reference, seen = oracle.sample_batch(), trainer.reference(), []
        for keep_weights in (True, False, False):
            for ask in (
                lambda: trainer.train(batch, NLLLoss())["loss"].total,
                lambda: oracle.gathered(trainer, "refit"),
                lambda: oracle.gathered(trainer, "masters"),
                lambda: logprobs(reference, batch),
            ):
                seen.append(ask())
                if offload:
                    trainer.weights().offload(keep_weights=keep_weights)
        return seen

    assert_same(outcome(True), outcome(False))


@pytest.mark.parametrize(("precision", "lora"), [("float32", False), ("bfloat16", False), ("float32", True)])
def test_training_goes_on_from_a_save_bit_for_bit(make, tiny_model, tmp_path, precision, lora):
    schedule = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.8}}
    settings = {"lora": lora, "precision": precision, "scheduler": schedule} | FAST
    if not (trainer := make(tiny_model("qwen3"), **settings)):
        return

    def train(trainer, steps):
        metrics = [values(trainer.train(oracle.sample_batch(seed=step), NLLLoss())) for step in steps]
        return metrics, oracle.gathered(trainer, "masters")

    _, weights = train(trainer, [1, 2])
    written = trainer.save(tmp_path)
    expected = train(trainer, [3, 4, 5])  # while it is being written
    assert all((tmp_path / name).stat().st_size == entry["size"] for name, entry in written().items())
    stored = [key for file in tmp_path.glob("weights/*.safetensors") for key in load_file(file)]
    assert sorted(stored) == sorted(name for name in weights if "lora_" in name or not lora)
    resumed = make(tiny_model("qwen3"), **settings)
    resumed.load(tmp_path, 2)
    assert_same(train(resumed, [3, 4, 5]), expected)


def test_automodel_on_one_worker_takes_the_same_next_steps_from_a_save(make, tiny_model, tmp_path, subject):
    trainer, batch = make(tiny_model("qwen3"), **FAST), oracle.sample_batch()
    trainer.train(batch, NLLLoss())
    trainer.save(tmp_path)()
    other = build_trainer(oracle.policy_config(tiny_model("qwen3"), **FAST), LocalGroup(subject.device))
    other.load(tmp_path, 1)
    for _ in range(3):
        assert values(other.train(batch, NLLLoss())) == pytest.approx(values(trainer.train(batch, NLLLoss())), rel=1e-4)
