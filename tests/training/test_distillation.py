"""Each distillation loss and its gradient against whole logits, with teacher and student in layouts of their own."""

import json
from contextlib import ExitStack
from functools import cache, partial

import pytest
import ray
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.algorithms.xtoken_off_policy_distillation import run_teachers
from nemo_rl.cluster.actors import serialization
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.distillation import DistillationLossConfig
from nemo_rl.config.schema.recipe import CrossTokenizerRecipe
from nemo_rl.metrics import values
from nemo_rl.objectives.distillation import DistillationLoss, TeacherOutputs, TopK
from nemo_rl.preflight.recipe import preflight
from nemo_rl.training.trainer import build_trainer
from tests import teaching, tiny
from tests.cluster.two_nodes import two_nodes
from tests.training import megatron, oracle
from tests.training.layouts import LAYOUTS, TOLERANCE

K, TEMPERATURE, FORWARD_SHARE = 9, 0.8, 0.3
SMALL = {"sequence_packing": {"train_mb_tokens": 47}, "logprob_chunk_size": 7, "max_total_sequence_length": 128}
nightly = partial(pytest.param, marks=pytest.mark.nightly)
# (the student's, the teacher's)
PAIRS = [
    nightly("one worker", "one worker"),
    ("CP 2 ring", "TP 2"),
    ("TP 2", "CP 2 Ulysses"),
    nightly("DP 2", "PP 2"),
    nightly("PP 2", "DP 2"),
    nightly("TP 2+SP", "TP 2+SP"),
    nightly("DP×TP", "DP×CP"),
    nightly("TP×CP", "DP×TP"),
]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Sharper than a new model, so that the top-k matters. The first has the student's tokenizer and more rows."""
    folder, sharp = tmp_path_factory.mktemp, {"seed": 1, "initializer_range": 0.3}
    return [
        tiny.save(folder("same"), "qwen3", vocab_size=tiny.VOCABULARY + 40, hidden_size=48, **sharp),
        teaching.save(folder("bytes"), "llama", teaching.byte_level(teaching.MIXED, 300), **sharp),
        teaching.save(folder("pieces"), "gemma2", teaching.sentence_piece(), **sharp),
    ]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return teaching.save(tmp_path_factory.mktemp("student"), "qwen2", teaching.byte_level(teaching.ENGLISH, 290))


def on_automodel(folder, layout, **changes):
    return oracle.policy_config(folder, dtensor_cfg=LAYOUTS[layout][1], **changes)


def on_policy(folder, teacher, workers, layouts, configure=on_automodel, groups=oracle.GROUPS):
    """The student's trainer, a batch and what the teacher made of it."""
    ours, theirs = (configure(name, layout, **SMALL) for name, layout in zip((folder, teacher), layouts, strict=True))
    trainer, batch, head = (
        build_trainer(ours, workers),
        oracle.sample_batch(groups),
        TopK(K, tiny.VOCABULARY, TEMPERATURE),
    )
    top_k = TeacherOutputs(head, trainer.colocate(theirs, frozen=True).infer_sharded(batch, head))
    batch.samples["teacher_index"] = torch.arange(len(batch))
    batch.tokens["teacher_positions"] = torch.cat([torch.arange(length) for length in batch.lengths])[:, None]
    return trainer, batch, top_k


def assert_matches(trainer, batch, loss, model, expected, tolerance=TOLERANCE):
    assert values(trainer.backward(batch, loss))["loss"] == pytest.approx(expected.item(), rel=tolerance)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < tolerance, name


def check_on_policy(folder, teacher, workers, layouts, tolerance=TOLERANCE, **options):
    trainer, batch, top_k = on_policy(folder, teacher, workers, layouts, **options)
    models, rows = (tiny.plain(folder), tiny.plain(teacher)), (batch.rows("token_ids"), batch.rows("token_loss_mask"))
    for kl_type in ("forward", "reverse", "mixed"):
        for zero in (False, True):
            config = DistillationLossConfig(kl_type=kl_type, zero_outside_topk=zero, mixed_kl_weight=FORWARD_SHARE)
            expected = teaching.dense_kl(*models, *rows, K, kl_type, zero, TEMPERATURE, FORWARD_SHARE)
            assert_matches(trainer, batch, DistillationLoss(config, top_k, TEMPERATURE), models[0], expected, tolerance)


def check_cross_tokenizer(folder, teachers, workers, layouts, tmp_path, samples=5):
    rows, weights = teaching.replies(5)[-samples:], (0.7, 1.9)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours, theirs = ({"dtensor_cfg": LAYOUTS[layout][1]} for layout in layouts)
    recipe = CrossTokenizerRecipe.model_validate(
        {
            "policy": {"model_name": folder, "precision": "float32"} | SMALL | ours,
            "teachers": [{"model_name": own, "weight": w} | theirs for own, w in zip(teachers, weights, strict=True)],
            "distillation": {"num_prompts_per_step": len(rows)},
            "data": {"train": {"data_path": str(tmp_path / "rows.jsonl")}},
        }
    )
    trainer, model = build_trainer(recipe.policy, workers), tiny.plain(folder)
    frozen = [trainer.colocate(config, frozen=True) for config in recipe.teacher_models.values()]
    for settings in (
        {"ce_loss_scale": 0.0},
        {"reverse_kl": True, "temperature": 1.7, "exact_token_match_only": True, "kl_loss_weight": 0.6},
    ):
        cfg = recipe.loss_fn = type(recipe.loss_fn)(vocab_topk=40, **settings)
        data = preflight(recipe).data
        batch, loss = run_teachers(recipe, list(zip(frozen, data.projections, strict=True)), data.train.usable())
        assert 0.3 < (batch.tokens["teacher_positions"][batch.mask] > 0).float().mean() < 1
        kl, nll = teaching.dense_cross_tokenizer(
            folder, model, list(zip(teachers, weights, data.projections, strict=True)), rows, cfg
        )
        assert_matches(trainer, batch, loss, model, cfg.kl_loss_weight * kl + cfg.ce_loss_scale * nll)


@pytest.fixture(scope="class")
def clusters():
    with ExitStack() as stack:
        config = partial(ClusterConfig, device="cpu", hang_timeout_s=120)
        yield cache(lambda size: stack.enter_context(start_cluster(config(gpus_per_node=size))).training)


class TestOnOneNode:
    @pytest.mark.parametrize(("ours", "theirs"), PAIRS)
    def test_each_kl_on_the_top_k_matches_whole_logits(self, clusters, tiny_model, teachers, ours, theirs):
        check_on_policy(tiny_model("gemma2"), teachers[0], clusters(LAYOUTS[ours][0]), (ours, theirs))

    @pytest.mark.parametrize(("ours", "theirs"), PAIRS)
    def test_two_teachers_with_other_tokenizers_match_whole_logits(
        self, clusters, student, teachers, ours, theirs, tmp_path
    ):
        check_cross_tokenizer(student, teachers[1:], clusters(LAYOUTS[ours][0]), (ours, theirs), tmp_path)

    def test_a_rank_that_gets_no_sample_adds_nothing(self, clusters, tiny_model, student, teachers, tmp_path):
        check_on_policy(tiny_model("gemma2"), teachers[0], clusters(2), ["DP 2"] * 2, groups=[(9, [5])])
        check_cross_tokenizer(student, teachers[1:], clusters(2), ["DP 2"] * 2, tmp_path, samples=1)

    def test_the_driver_carries_no_tensor_of_the_teachers_and_dropping_the_loss_frees_them(
        self, clusters, tiny_model, teachers, monkeypatch
    ):
        workers, arrived, unpack = clusters(2), [], serialization._tensor
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts
        monkeypatch.setattr(serialization, "_tensor", lambda *parts: arrived.append(parts) or unpack(*parts))
        config = oracle.policy_config(teachers[0], dtensor_cfg=LAYOUTS["CP 2 ring"][1])
        teacher, batch = build_trainer(config, workers, frozen=True), oracle.sample_batch()
        parts = teacher.infer_sharded(batch, TopK(K, tiny.VOCABULARY))
        assert not arrived
        assert max(map(len, parts)) == 2  # each rank has kept its own tokens of a sample
        assert sum(len(part()["ids"]) for own in parts for part in own) == batch.mask.sum() and arrived
        stored = {part.fetch.reference.hex().encode() for own in parts for part in own}
        assert stored <= references().keys()
        del parts
        teacher.remote.call("describe", "refit")  # the group remembers its last call's results
        assert not stored & references().keys()

    def test_no_tensor_holds_more_logits_than_a_chunk(self, clusters, tiny_model, teachers):
        class Widest(TorchDispatchMode):
            rows = 0

            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                wide = isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] >= tiny.VOCABULARY
                if wide and result.shape[-2] not in (32, 48):  # which a head's weight has, transposed
                    self.rows = max(self.rows, result.shape[:-1].numel())
                return result

        trainer, batch, top_k = on_policy(tiny_model(), teachers[0], clusters(1), ["one worker"] * 2)
        teacher = trainer.colocate(oracle.policy_config(teachers[0], **SMALL), frozen=True)
        with Widest() as widest:
            teacher.infer_sharded(batch, top_k.head)
            trainer.backward(batch, DistillationLoss(DistillationLossConfig(zero_outside_topk=True), top_k))
        assert widest.rows == SMALL["logprob_chunk_size"]


@pytest.mark.nightly
def test_a_sample_reaches_a_student_on_another_node(tiny_model, teachers):
    with two_nodes(), start_cluster(ClusterConfig(device="cpu", num_nodes=2)) as cluster:
        check_on_policy(tiny_model("gemma2"), teachers[0], cluster.training, ("DP 2", "TP 2"))


@pytest.mark.nightly
@pytest.mark.mcore
def test_on_policy_distillation_on_megatron_matches_whole_logits(tiny_model, teachers):
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=300), None, "mcore") as cluster:
        layouts = ["TP 2"] * 2
        check_on_policy(
            tiny_model(), teachers[0], cluster.training, layouts, megatron.TOLERANCE, configure=megatron.policy_of
        )


@pytest.mark.gpu
def test_both_distillations_match_whole_logits_on_cuda(tiny_model, student, teachers, tmp_path):
    with start_cluster(ClusterConfig(device="cuda")) as cluster:
        check_on_policy(tiny_model("gemma2"), teachers[0], cluster.training, ["one worker"] * 2)
        check_cross_tokenizer(student, teachers[1:], cluster.training, ["one worker"] * 2, tmp_path)
