"""What one layout saves, any other resumes."""

import functools

import pytest
import torch

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import values
from nemo_rl.training.state import shards
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle
from tests.training.layouts import LAYOUTS, TOLERANCE

BEFORE, AFTER = 2, 3
ONE = "one worker"


def group(workers, device="cpu"):
    with start_cluster(ClusterConfig(device=device, gpus_per_node=workers)) as cluster:
        yield cluster.training


@pytest.fixture(scope="module")
def two():
    yield from group(2)


@pytest.fixture(scope="module")
def four():
    yield from group(4)


def assert_resumes(folder, model, groups, saved, resumed, lora=False):
    batch, loss, _ = oracle.task("grpo", tiny.plain(model))

    def build(layout):
        workers, sizes = LAYOUTS[layout]
        config = oracle.policy_config(
            model,
            optimizer={"kwargs": {"lr": 1e-3}},
            scheduler={"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.8}},
            dtensor_cfg=sizes | {"lora_cfg": {"enabled": lora}},
        )
        return build_trainer(config, groups[workers])

    def train(trainer, steps):
        metrics = [values(trainer.train(batch, loss)) for _ in range(steps)]
        return [step[name] for step in metrics for name in ("loss", "grad_norm", "lr")]

    original = build(saved)
    train(original, BEFORE)
    weights = oracle.gathered(original, "masters")
    written = original.save(folder)
    expected = train(original, AFTER)
    assert all((folder / name).stat().st_size == entry["size"] for name, entry in written().items())
    # Nothing is stored twice, whether it is tied or replicated.
    stored = shards.stored(folder / "weights")
    payload = sum(len(data := file.read_bytes()) - 8 - int.from_bytes(data[:8], "little") for file in files(folder))
    assert payload == sum(tensor.nbytes for tensor in stored.values())
    assert stored.keys() == {name for name in weights if "lora_" in name or not lora}
    for layout in resumed:
        trainer = build(layout)
        trainer.load(folder, BEFORE)
        torch.testing.assert_close(oracle.gathered(trainer, "masters"), weights, atol=0, rtol=0, msg=layout)
        # A head that had come apart from its embedding would show from the second step on.
        assert train(trainer, AFTER) == pytest.approx(expected, rel=TOLERANCE), layout


def files(folder):
    return sorted(folder.glob("weights/*.safetensors"))


nightly = functools.partial(pytest.param, marks=pytest.mark.nightly)


@pytest.mark.parametrize(
    ("family", "lora", "saved", "resumed"),
    [
        ("gemma3", False, "TP 2", ["DP 2", "CP 2 ring", "PP 2", ONE]),
        ("qwen3", False, "PP 2", ["TP 2", ONE]),
        nightly("qwen3", True, "TP 2", ["DP 2", ONE]),
        nightly("qwen3_moe", False, "EP 2", ["DP 2", ONE]),
        nightly("llama", False, "TP 2+SP", ["DP 2", "CP 2 Ulysses", "PP 2", "DP 2, offloaded, recomputed", ONE]),
        nightly("qwen2", False, ONE, ["TP 2", "DP 2", "PP 2"]),
        nightly("qwen3", False, "CP 2 ring", ["TP 2", ONE]),
        nightly("gemma3", True, "PP 2", ["TP 2", "PP 2", ONE]),
        nightly("gemma3", True, ONE, ["TP 2", "PP 2"]),
        nightly("qwen3_moe", False, ONE, ["EP 2"]),
        nightly("qwen3_5", False, "TP 2", ["DP 2", ONE]),
        nightly("gemma4", False, "DP 2, offloaded, recomputed", ["TP 2", ONE]),
    ],
    ids=str,
)
def test_the_next_losses_agree_in_another_layout(tmp_path, tiny_model, two, family, lora, saved, resumed):
    assert_resumes(tmp_path, tiny_model(family), {1: LocalGroup("cpu"), 2: two}, saved, resumed, lora)


def test_a_missing_shard_is_not_read_as_a_gap(tmp_path, tiny_model, two):
    build_trainer(oracle.policy_config(tiny_model("qwen3")), two).save(tmp_path)()
    files(tmp_path)[0].unlink()
    with pytest.raises(UserError, match="do not make up the whole"):
        build_trainer(oracle.policy_config(tiny_model("qwen3")), LocalGroup("cpu")).load(tmp_path, 0)


def test_one_ranks_failure_to_write_fails_the_save_and_spares_the_workers(tmp_path, tiny_model, two):
    trainer = build_trainer(oracle.policy_config(tiny_model("qwen3")), two)
    trainer.save(tmp_path / "first")()
    (tmp_path / "second/weights" / files(tmp_path / "first")[1].name).mkdir(parents=True)
    with pytest.raises(IsADirectoryError, match="shard-00002"):
        trainer.save(tmp_path / "second")()
    assert trainer.save(tmp_path / "third")()


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "lora", "saved", "resumed"),
    [
        ("qwen3", False, "DP×TP", ["HSDP 2×2", "TP×PP", ONE]),
        ("llama", False, "HSDP 2×2", ["DP×TP", "TP×CP", ONE]),
        ("gemma3", True, "DP×TP", ["DP×PP", ONE]),
        ("gemma3", False, "TP×PP", ["DP×TP", ONE]),
        ("qwen3_moe", False, "DP×TP, EP 2", ["DP 4, EP 2", "PP×EP", ONE]),
    ],
    ids=str,
)
def test_the_next_losses_agree_on_four_workers(tmp_path, tiny_model, four, family, lora, saved, resumed):
    assert_resumes(tmp_path, tiny_model(family), {1: LocalGroup("cpu"), 4: four}, saved, resumed, lora)


@pytest.mark.gpu
def test_a_gpu_resumes_what_it_saved(tmp_path, tiny_model):
    assert_resumes(tmp_path, tiny_model("gemma3"), {1: LocalGroup("cuda")}, ONE, [ONE])
