"""Vision-language models, from rows to gradients, against plain transformers and its processors."""

from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from nemo_rl.algorithms.supervised import batch_of
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.data.loading import load_data
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion, Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.rollouts.rollout import batch_of_groups
from nemo_rl.rollouts.tree import Call, batch_of_calls
from nemo_rl.training.layout import problems
from nemo_rl.training.packing import MicroBatchBudget, plan
from nemo_rl.training.trainer import build_trainer
from tests import tiny_vision
from tests.tiny_vision import picture
from tests.training import layouts, oracle

A, B, TALL = picture(0), picture(1), picture(2, (16, 40))
ROWS = [
    {"input": "<image>What?", "images": [A], "output": "A cat."},
    {"input": "<image>What?", "images": [A], "output": "Noise, mostly."},
    {"input": "<image>What?", "images": [B], "output": "A dog."},  # the same ids, and another image
    {"input": "This <image>, or\n<image>?", "images": [TALL, A], "output": "The first"},
    {"input": "This <image>, or\n<image>?", "images": [TALL, B], "output": "Neither"},
    {"input": "No picture.", "images": [], "output": "None at all"},
]
GROUPS = [0, 0, 0, 1, 1, 2]
# Whether two ranks divide the samples or each sample's tokens, one of them gets no image.
LOPSIDED = [
    {"input": "<image>" + "Words. " * 36, "images": [A], "output": "A picture"},
    {"input": "Other words. " * 16, "images": [], "output": "None"},
]
nightly = pytest.mark.nightly


@pytest.fixture(scope="module")
def two_workers():
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=120)) as cluster:
        yield cluster.training


def examples(policy, rows, tmp_path, kind="conversation"):
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    data = DataConfig.model_validate({"train": {"data_path": str(tmp_path / "rows.parquet")}})
    return load_data(data, policy, load_tokenizer(policy), kind, seed=0).train.usable()


def frozen(*parts):
    return {"automodel_kwargs": {"freeze_config": {f"freeze_{part}": True for part in parts}}}


def two_episodes(batch):
    """The first sample as one episode, and the others as the calls of a second."""
    calls = []
    for ids, sampled, images in zip(batch.rows("token_ids"), batch.trained.tolist(), batch.images, strict=True):
        calls.append(
            Call(ids[:-sampled].tolist(), Completion(ids[-sampled:].tolist(), [0.0] * sampled, "stop"), images)
        )
    return batch_of_calls([calls[:1], calls[1:]], batch.samples["group"][:2].tolist())


def assert_parity(family, folder, workers, tmp_path, cfg, trained=lambda name: True, as_trees=False):
    policy = oracle.policy_config(folder, is_vlm=True, dtensor_cfg=cfg, sequence_packing={"train_mb_tokens": 330})
    trainer, model, made = build_trainer(policy, workers), tiny_vision.plain(folder), tiny_vision.processor(family)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained(name))
    for rows, groups in [(ROWS, GROUPS), (LOPSIDED, [0, 1])]:
        batch = batch_of(examples(policy, rows, tmp_path))
        batch.samples["group"] = torch.tensor(groups)
        for ids, row in zip(batch.rows("token_ids"), rows, strict=True):
            assert ids.tolist() == tiny_vision.inputs(made, row)["input_ids"][0].tolist()
        batch = two_episodes(batch) if as_trees else batch
        expected = -torch.cat([tiny_vision.reply_logprobs(model, made, row) for row in rows]).mean()
        assert values(trainer.backward(batch, NLLLoss()))["loss"] == pytest.approx(expected.item(), rel=1e-5)
        ours, theirs = oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected)
        for name in [name for name in theirs if "vision" in name and name.endswith("k_proj.bias")]:
            # With no rotation, softmax cancels a key's bias: its gradient is zero but for rounding.
            assert max(ours.pop(name).norm(), theirs.pop(name).norm()) < 1e-6
        for name in [name for name in theirs if name.endswith(("dt_bias", "A_log"))]:
            # For Qwen3.5's decay rates, plain transformers in fp32 is itself 3e-5 from its float64 result.
            assert oracle.worst_error({name: ours.pop(name)}, {name: theirs.pop(name)})[0] < 1e-4
        error, name = oracle.worst_error(ours, theirs)
        assert error < layouts.TOLERANCE, name
    replicas = plan(
        batch, batch.units(), ParallelDims.of(policy, workers.size).dp, MicroBatchBudget.of(policy, gradient=True), True
    )
    [micro] = [micro for own in replicas for micro in own if micro.batch.images]  # so a second replica has none
    # Under CP 2, the first rank holds the packed sequence's first quarter.
    assert len(micro.batch) == 1 and micro.batch.images[0][0].places[-1] < len(micro.batch.mask) // 4


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_one_worker_equals_plain_transformers(tiny_vlm, tmp_path, family):
    assert_parity(family, tiny_vlm(family), LocalGroup("cpu"), tmp_path, {})


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])  # attention both ways, and positions on three axes
def test_a_tree_with_images_equals_its_separate_calls(tiny_vlm, tmp_path, family):
    assert_parity(family, tiny_vlm(family), LocalGroup("cpu"), tmp_path, {}, as_trees=True)


def layout_cases():
    usual = {(family, name) for family in ("gemma3", "qwen3_vl") for name in ("DP 2", "TP 2", "CP 2 ring")}
    for family in tiny_vision.FAMILIES:
        names = layouts.ANY_MODEL[1:] + ["TP 2+SP"] * (family not in ("gemma4", "qwen3_5"))
        for name in names + ["PP 2"] * (family not in ("gemma4", "qwen3_vl")):
            marks = [] if (family, name) in usual else [nightly]
            if (family, name) == ("gemma4", "TP 2"):
                marks.append(pytest.mark.xfail(reason="3.6e-5 on a batch where plain fp32 is 4.3e-5 from float64"))
            yield pytest.param(family, name, marks=marks)


@pytest.mark.parametrize(("family", "layout"), list(layout_cases()))
def test_a_layout_equals_plain_transformers(tiny_vlm, two_workers, tmp_path, family, layout):
    assert_parity(family, tiny_vlm(family), two_workers, tmp_path, layouts.LAYOUTS[layout][1])


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_cuda_equals_plain_transformers(tiny_vlm, tmp_path, family):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_parity(family, tiny_vlm(family), LocalGroup("cuda"), tmp_path, {})


@pytest.mark.parametrize(
    ("part", "trained"),
    [
        ("vision_tower", lambda name: "vision_tower" not in name),
        ("language_model", lambda name: "language_model" not in name),
    ],
)
def test_a_frozen_part_gets_no_gradient(tiny_vlm, two_workers, tmp_path, part, trained):
    assert_parity("gemma3", tiny_vlm("gemma3"), two_workers, tmp_path, frozen(part), trained)


def test_a_groups_image_is_encoded_once_and_its_prompt_stands_once(tiny_vlm, tmp_path):
    policy = oracle.policy_config(tiny_vlm("gemma3"), is_vlm=True)
    trainer, (first, _, other, *_) = (
        build_trainer(policy, LocalGroup("cpu")),
        examples(policy, ROWS, tmp_path, "prompt"),
    )
    model, encoded, rows = trainer.weights().model.model, [], []
    model.vision_tower.register_forward_hook(lambda *call: encoded.append(len(call[2].last_hidden_state)))
    model.language_model.register_forward_hook(lambda *call: rows.append(call[2].last_hidden_state.shape[1]))
    requests = [Request(prompt.token_ids, range(8), 3, prompt.images) for prompt in (first, other)]
    with closing(build_generator(policy, trainer.workers, load_tokenizer(policy))) as engine:
        engine.load_weights(trainer.weights())
        batch = batch_of_groups(requests, engine.generate(requests, Sampling()))
    trainer.train(batch, NLLLoss())
    assert encoded == [2, 2]
    assert rows[-1] == 2 * len(first.token_ids) + batch.mask.sum()


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_the_built_in_engine_samples_from_the_trainers_policy(tiny_vlm, tmp_path, family):
    policy = oracle.policy_config(tiny_vlm(family), is_vlm=True, generation={"ignore_eos": True})
    trainer, prompts = build_trainer(policy, LocalGroup("cpu")), examples(policy, ROWS[1:], tmp_path, "prompt")
    requests = [Request(p.token_ids, range(at * 9, at * 9 + 4), 24, p.images) for at, p in enumerate(prompts)]
    with closing(build_generator(policy, trainer.workers, load_tokenizer(policy))) as engine:
        engine.load_weights(trainer.weights())
        batch = batch_of_groups(requests, engine.generate(requests, Sampling()))
    sampled = batch.tokens["token_ids"][batch.mask]
    assert (sampled >= tiny_vision.tiny.VOCABULARY).any()  # a placeholder that is sampled is a token like any other
    ours = trainer.infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(batch.tokens["generation_logprobs"], ours, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"megatron_cfg": {"enabled": True}}, "images are not passed to Megatron"),
        ({"dtensor_cfg": frozen("language_model") | {"lora_cfg": {"enabled": True}}}, "cannot go with LoRA or PP"),
    ],
)
def test_what_cannot_take_images_is_refused_by_name(changes, message):
    assert any(message in line for line in problems(oracle.policy_config("x", is_vlm=True, **changes), 1, None))


def test_a_model_that_was_built_for_text_refuses_images(tiny_vlm, tiny_model, tmp_path):
    batch = batch_of(examples(oracle.policy_config(tiny_vlm("idefics3"), is_vlm=True), ROWS, tmp_path))
    with pytest.raises(UserError, match="was built for text"):
        build_trainer(oracle.policy_config(tiny_vlm("idefics3")), LocalGroup("cpu")).evaluate(batch, NLLLoss())
    with pytest.raises(UserError, match="is a `llama`; images need a model with a vision tower"):
        build_trainer(oracle.policy_config(tiny_model("llama"), is_vlm=True), LocalGroup("cpu"))
