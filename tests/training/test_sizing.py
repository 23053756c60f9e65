"""Micro-batches that size themselves from a device's free memory, and steps that run out of it. A CPU plays the GPU."""

import logging
import re
import weakref
from types import SimpleNamespace

import pytest
import torch

from nemo_rl.cli.main import main
from nemo_rl.cluster import sizes
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training import sizing, worker
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle

GIB = 1 << 30


@pytest.fixture
def gpu(monkeypatch, caplog):
    """The device that the workers see, with no model on it from an earlier test."""
    device = SimpleNamespace(kind="H100, 79 GiB", free=GIB // 24)
    monkeypatch.setattr(sizes, "free_bytes", lambda _: device.free)
    monkeypatch.setattr(sizes, "device_kind", lambda _: device.kind)
    monkeypatch.setattr(worker, "_IN_THIS_PROCESS", weakref.WeakSet())
    caplog.set_level(logging.INFO)
    return device


def trainer_of(folder, device_type="cuda", **changes):
    workers = LocalGroup("cpu")
    workers.device_type = device_type
    return build_trainer(oracle.policy_config(folder, **{"logprob_chunk_size": 64} | changes), workers)


def budgets(trainer):
    return [trainer._sizing.budget(gradient).tokens for gradient in (True, False)]


def test_the_budgets_follow_the_free_memory_and_are_printed_once(tiny_model, gpu, caplog):
    trainer = trainer_of(tiny_model(), max_total_sequence_length=32)
    batch, passes = oracle.sample_batch(), []
    trainer.weights().model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    for _ in range(2):
        trainer.train(batch, NLLLoss())
    assert len(passes) == 2
    (printed,) = re.findall(r"with a gradient hold up to (\d+) tokens, from the free memory", caplog.text)
    with_gradient, without = budgets(trainer)
    assert int(printed) == with_gradient < without < sizing.MOST_TOKENS

    gpu.free //= 2
    assert budgets(trainer_of(tiny_model()))[0] == pytest.approx(with_gradient / 2, abs=1024)
    gpu.free = 70 * GIB
    assert budgets(trainer_of(tiny_model())) == [sizing.MOST_TOKENS] * 2
    gpu.free = 0
    assert budgets(trainer_of(tiny_model())) == [1024] * 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train_micro_batch_size": 1}, [2048, 2048]),  # the default's value, but set
        ({"sequence_packing": {"train_mb_tokens": 77}}, [77, 77]),
        ({"dynamic_batching": {"enabled": True, "logprob_mb_tokens": 99}}, [sizing.MOST_TOKENS, 99]),
        ({"logprob_batch_size": 3}, [sizing.MOST_TOKENS, 3 * 2048]),
        ({"sequence_packing": {"enabled": False}}, [float("inf")] * 2),
        ({"device_type": "cpu"}, [2048, 2048]),
    ],
)
def test_a_size_that_the_recipe_sets_is_kept_and_so_are_a_cpus(tiny_model, gpu, changes, expected):
    gpu.free = 70 * GIB
    assert budgets(trainer_of(tiny_model(), **changes)) == expected


def test_a_model_with_recurrent_state_is_not_sized_by_its_tokens(tiny_model, gpu):
    assert budgets(trainer_of(tiny_model("qwen3_5"))) == [2048, 2048]


def test_room_is_left_for_what_each_model_on_the_device_has_yet_to_allocate(tiny_model, gpu):
    trainer = trainer_of(tiny_model())
    own, weights = trainer.remote.local, 4 * tiny.plain(tiny_model()).num_parameters()

    def room():
        """In bytes."""
        return own.tokens_that_fit(True, 1000) * own._estimate(1000, True)["activations"] / 1000

    at_first = room()
    trainer.train(oracle.sample_batch(), NLLLoss())  # one CPU worker then holds gradients and AdamW's two moments
    assert (stepped := room()) - at_first == pytest.approx(3 * weights, rel=0.01)
    value = trainer.colocate(oracle.policy_config(tiny_model()))
    assert stepped - room() == pytest.approx(3 * weights, rel=0.01)
    del value
    reference = trainer.reference()
    before, held = room(), sum(weight.nbytes for weight in reference.remote.local.module.parameters())
    reference.remote.call("offload", False)
    assert before - room() == pytest.approx(held, rel=0.01)


def test_a_resume_reuses_the_sizes_on_the_same_kind_of_device_alone(tiny_model, gpu, tmp_path, caplog):
    first = trainer_of(tiny_model())
    chosen = budgets(first), budgets(first.reference())[1]
    first.save(tmp_path)()
    gpu.free //= 4

    def resumed(**changes):
        trainer = trainer_of(tiny_model(), **changes)
        trainer.load(tmp_path, 0)
        return budgets(trainer), budgets(trainer.reference())[1]

    assert resumed() == chosen
    assert "as in the checkpoint" in caplog.text
    assert resumed(sequence_packing={"train_mb_tokens": 77}) == ([77, 77], 77)
    assert resumed(precision="bfloat16")[0][0] < chosen[0][0]
    assert resumed(dtensor_cfg={"enable_compile": False})[0][0] < chosen[0][0]
    assert resumed(device_type="cpu") == ([2048, 2048], 2048)
    gpu.kind = "A100, 40 GiB"
    assert (smaller := resumed())[0][0] < chosen[0][0] and smaller[1] < chosen[1]
    assert "were sized for H100, 79 GiB" in caplog.text
    gpu.kind = "H100, 79 GiB"
    (tmp_path / "sizes.json").unlink()  # as in a checkpoint from a CPU, or from an older release
    assert resumed() == smaller


@pytest.mark.parametrize("key", ["expert_parallel_size", "dp_replicate_size"])
def test_a_size_is_not_reused_when_the_same_workers_shard_the_weights_differently(tiny_model, key):
    def entry(**cfg):
        spec = SimpleNamespace(policy=oracle.policy_config(tiny_model(), dtensor_cfg=cfg))
        return sizing.Sizing(spec, SimpleNamespace(size=4), None, "model", None)._entry(True)

    assert entry(**{key: 2}) != entry()


def test_a_size_is_not_reused_when_more_of_the_optimizer_is_on_the_device(tiny_model):
    def entry(**optimizer):
        policy = oracle.policy_config(tiny_model(), megatron_cfg={"enabled": True, "optimizer": optimizer})
        return sizing.Sizing(SimpleNamespace(policy=policy), SimpleNamespace(size=1), None, "model", None)._entry(True)

    offloaded = [entry(optimizer_cpu_offload=True, optimizer_offload_fraction=share) for share in (0.5, 1)]
    assert len({entry(), *offloaded}) == 3


def test_a_cpus_checkpoint_has_no_sizes(tiny_model, tmp_path):
    trainer = trainer_of(tiny_model(), "cpu")
    trainer.train(oracle.sample_batch(), NLLLoss())
    trainer.save(tmp_path)()
    assert sizes.Sizes.read(tmp_path) is None


def run_out(trainer, where, fails):
    """Have the first layer's MLP run out of memory in the passes for which `fails(tokens)`."""

    def fail(tensor):
        if fails(tensor.shape[1]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def hook(_, inputs, output):
        return fail(output) if where == "forward" else inputs[0].register_hook(fail) and None

    trainer.remote.local.module.model.layers[0].mlp.register_forward_hook(hook)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"precision": "bfloat16"}, {"precision": "bfloat16", "dtensor_cfg": {"activation_checkpointing": True}}],
    ids=["plain", "FSDP", "FSDP, recomputed"],
)
def test_a_step_that_runs_out_of_memory_is_done_again_with_the_same_result(tiny_model, gpu, caplog, where, changes):
    """The second micro-batch fails, so that the first one's gradient and a part of its own have to be discarded."""
    folder, batch, seen = tiny_model("qwen3"), oracle.sample_batch(), []
    trainer = trainer_of(folder, sequence_packing={"train_mb_tokens": 50}, **changes)
    run_out(trainer, where, lambda tokens: seen.append(tokens) or len(seen) == 2)
    loss = values(trainer.backward(batch, NLLLoss()))["loss"]
    (smaller,) = map(int, re.findall(r"ran out of memory .* at most (\d+) in each", caplog.text))
    assert smaller < 25 and trainer.work.tokens == len(batch.mask)

    undisturbed = trainer_of(folder, sequence_packing={"train_mb_tokens": smaller}, **changes)
    assert loss == values(undisturbed.backward(batch, NLLLoss()))["loss"]
    gradients = oracle.gathered(trainer, "gradients")
    torch.testing.assert_close(gradients, oracle.gathered(undisturbed, "gradients"), rtol=0, atol=0)
    if not changes:
        model = tiny.plain(folder)
        assert oracle.worst_error(gradients, oracle.gradients(model, oracle.sft_loss(model, batch)))[0] < 1e-5


def test_parts_are_computed_again_if_any_pass_between_them_runs_out_of_memory(tiny_model, gpu):
    """Under FSDP, the abandoned pass takes the gradients with it, even though it had none of its own."""
    batch, found = oracle.sample_batch(), []
    for disturbed in (False, True):
        trainer, failures = trainer_of(tiny_model(), precision="bfloat16"), []
        run_out(trainer, "forward", lambda tokens, failures=failures: failures and failures.pop())
        gradient = trainer.gradient_sum(NLLLoss())
        for part in batch.split(len(batch) // 2 + 1):
            failures.append(disturbed)
            trainer.infer(batch, TokenLogprobs())
            gradient.add(part)
        found.append((values(gradient.finish()), oracle.gathered(trainer, "gradients"), trainer.work.tokens))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_pass_with_no_gradient_is_halved_too_and_a_resume_knows(tiny_model, gpu, caplog, tmp_path):
    trainer, batch = trainer_of(tiny_model()), oracle.sample_batch()
    run_out(trainer, "forward", lambda tokens: tokens > 43)
    expected = oracle.logprobs(tiny.plain(tiny_model()), batch).detach()
    for _ in range(2):
        torch.testing.assert_close(trainer.infer(batch, TokenLogprobs())["logprobs"], expected, atol=1e-5, rtol=0)
    assert re.findall(r"micro-batch of (\d+) tokens", caplog.text) == ["86"]
    trainer.save(tmp_path)()
    (resumed := trainer_of(tiny_model())).load(tmp_path, 0)
    assert budgets(resumed)[1] == 43


def test_one_sample_that_does_not_fit_is_an_error_that_names_the_fix(tiny_model, gpu):
    trainer = trainer_of(tiny_model())
    run_out(trainer, "forward", lambda tokens: True)
    with pytest.raises(RunError, match=r"holds one sample or pair; set policy.dtensor_cfg.activation_checkpointing"):
        trainer.train(oracle.sample_batch(), NLLLoss())


class _RunsOutOnOneRank:
    def __init__(self, rank):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        for own in worker._IN_THIS_PROCESS if rank.index else ():
            own.module.model.layers[1].register_forward_pre_hook(fail, prepend=True)


@pytest.mark.nightly
def test_among_several_workers_it_is_an_error_that_names_a_smaller_size(tiny_model):
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=120)) as cluster:
        trainer = build_trainer(oracle.policy_config(tiny_model()), cluster.training)
        cluster.training.create(_RunsOutOnOneRank)
        with pytest.raises(RunError, match=r"waiting in a collective.* sequence_packing.train_mb_tokens=\d+"):
            trainer.train(oracle.sample_batch(), NLLLoss())


@pytest.mark.gpu
def test_on_cuda_a_step_that_really_runs_out_of_memory_is_done_again(tiny_model, caplog):
    if not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP")
    policy = oracle.policy_config(tiny_model("qwen3", **tiny.WIDE | {"intermediate_size": 8192}), precision="bfloat16")
    trainer, batch = build_trainer(policy, LocalGroup("cuda")), oracle.sample_batch([(10, [490])] * 64)
    expected = values(trainer.backward(batch, NLLLoss()))["loss"], oracle.gathered(trainer, "gradients")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + GIB) / torch.cuda.mem_get_info()[1])
    try:
        assert values(trainer.backward(batch, NLLLoss()))["loss"] == pytest.approx(expected[0], rel=1e-2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text
    assert oracle.worst_error(oracle.gathered(trainer, "gradients"), expected[1])[0] < 0.1


def test_check_says_when_the_gpu_will_decide_and_what_its_estimate_is_for(tiny_model, capsys):
    def report(*overrides):
        main(["check", "--config", "examples/configs/quickstart.yaml", f"policy.model_name={tiny_model()}", *overrides])
        return " ".join(capsys.readouterr().out.split())

    unset = "policy.sequence_packing.train_mb_tokens=null"
    assert "at most 32768 tokens, on one worker Size them from the GPU's free" in report("cluster.device=cuda", unset)
    for fixed in (report("cluster.device=cuda"), report("cluster.device=cpu", unset)):
        assert "in micro-batches of at most" in fixed and "free memory" not in fixed
