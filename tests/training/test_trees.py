"""Samples that branch, on one worker. `test_layouts.py`, `test_vision.py` and `test_compiled.py` have further cases."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.distillation import DistillationLossConfig
from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.objectives.advantages import gae, token_rewards
from nemo_rl.objectives.distillation import DistillationLoss, TeacherOutputs, TopK
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.objectives.value import ValueLoss, value_batch
from nemo_rl.rollouts.tree import batch_of_calls
from nemo_rl.training.packed_sequence import PackedSequence
from nemo_rl.training.packing import MicroBatchBudget, plan, segments
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.models.test_tree_mask import SIDE, assert_computes, masks
from tests.rollouts.test_tree import call
from tests.training import oracle, trees


def trainer_of(folder, scalar_head=False, **changes):
    return build_trainer(oracle.policy_config(folder, **changes), LocalGroup("cpu"), scalar_head=scalar_head)


@pytest.mark.parametrize(
    ("family", "model", "policy"),
    [
        ("llama", {}, {"share_prefixes": False}),
        ("qwen3", tiny.WIDE, {"sequence_packing": {"train_mb_tokens": 20}}),  # every tree is over the budget
        ("qwen3_5", {}, {}),  # linear attention
        ("qwen3_moe", {}, {"router_replay": {"enabled": True}}),
        ("gpt_oss", {"num_local_experts": 4}, {}),  # its own attention
    ],
)
def test_a_tree_trains_as_its_separate_calls(tiny_model, family, model, policy):
    folder = tiny_model(family, **model)
    trees.assert_equals_separate_calls(trainer_of(folder, **policy), tiny.plain(folder))


def test_so_do_random_trees_under_a_sliding_window(tiny_model):
    trainer, model = trainer_of(tiny_model("gemma3")), tiny.plain(tiny_model("gemma3"))

    @settings(max_examples=15)
    @given(trees.SHAPES)
    def check(shapes):
        trees.assert_equals_separate_calls(trainer, model, [*shapes, (3, [[(0, trees.ALL, 0, 6)]])])

    check()


@given(trees.SHAPES, st.none() | st.integers(1, 12), st.sampled_from([0, trees.SYSTEM]))
def test_a_packed_token_sees_its_ancestors_and_nothing_else(shapes, window, system):
    batch = batch_of_calls(*trees.episodes_of(shapes, system))
    ((micro,),) = plan(batch, batch.units(), 1, MicroBatchBudget(), True)
    packed = PackedSequence.of(micro.batch, micro.trees, SIDE)
    length, path = len(packed.token_ids), []
    assume(length > SIDE)
    assert torch.equal(packed.token_ids[packed.offsets], micro.batch.tokens["token_ids"])
    assert micro.tokens == packed.offsets.max() + 1 == sum(end - first for first, end in segments(batch, batch.units()))
    expected = torch.zeros(length, length, dtype=torch.bool)
    padding = [(offset, offset - micro.tokens) for offset in range(micro.tokens, length)]
    for offset, position in [*zip(packed.offsets.tolist(), micro.batch.positions.tolist(), strict=True), *padding]:
        path[position:] = [offset]
        expected[offset, path[-(window or length) :]] = True
    offsets = torch.arange(length)
    assert_computes(expected, *masks(packed.attention_spans, packed.positions, offsets, offsets, window))


def test_a_group_shares_its_prompt_although_an_episode_leaves_it_midway():
    episodes = [[call([1, 2, 3], [4]), call([1, 8], [9])], [call([1, 2, 3], [5])]]
    batch = batch_of_calls(episodes, [0, 0])
    ((micro,),) = plan(batch, batch.units(), 1, MicroBatchBudget(), True)
    assert PackedSequence.of(micro.batch, micro.trees).token_ids.tolist() == [1, 2, 3, 4, 5, 8, 9]


def test_a_trees_flops_are_those_of_its_paths_with_their_prefix_shared(tiny_model):
    calls = [call([1, 2, 3], [4, 5]), call([1, 2, 3, 6], [7])]
    tree, group = (trainer_of(tiny_model("gemma3")) for _ in range(2))
    tree.backward(batch_of_calls([calls], [0]), NLLLoss())
    group.backward(batch_of_calls([[own] for own in calls], [0, 0]), NLLLoss())
    assert tree.work.flops == group.work.flops


def test_a_value_is_that_of_the_state_in_which_the_token_was_drawn(tiny_model):
    trainer = trainer_of(tiny_model(), scalar_head=True)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1)
    model.load_state_dict(oracle.gathered(trainer, "masters"))
    batch = batch_of_calls([[call([1, 2], [3, 4]), call([1, 2], [5])]], [0])
    found = trainer.infer(value_batch(batch), ValueLoss(ValueLossConfig()).head)["values"]
    states = model.score(model.model(torch.tensor([[1, 2, 3]])).last_hidden_state)[0, :, 0].detach()
    torch.testing.assert_close(found[batch.mask], states[[1, 2, 1]])


def test_returns_follow_the_order_in_which_the_calls_were_made():
    there_and_back = [call([1], [2]), call([7], [8]), call([1, 2], [3])]
    batch = batch_of_calls([[call([1], [4, 5])], [call([1], [])], there_and_back], [0, 0, 0])
    assert batch.tokens["token_ids"].tolist() == [1, 4, 5, 1, 1, 2, 3, 7, 8]
    rewards = token_rewards(batch, torch.tensor([2.0, 9.0, 8.0]))
    assert rewards.tolist() == [0, 0, 2, 0, 0, 0, 8, 0, 0]
    assert gae(batch, rewards, torch.zeros(9), 0.5, 1.0).tolist() == [0, 1, 2, 0, 0, 2, 8, 0, 4]


def test_distillation_on_a_tree_equals_that_on_its_separate_calls(tiny_model):
    episodes, groups = trees.episodes_of(trees.EXAMPLE)
    student, head = trainer_of(tiny_model()), TopK(4, tiny.VOCABULARY)
    teacher, found = student.colocate(oracle.policy_config(tiny_model("qwen3")), frozen=True), []
    for batch in (batch_of_calls(episodes, groups), trees.separate([own for calls in episodes for own in calls])):
        batch.samples["teacher_index"] = torch.arange(len(batch))
        batch.tokens["teacher_positions"] = torch.cat([torch.arange(length) for length in batch.lengths])[:, None]
        student.backward(
            batch, DistillationLoss(DistillationLossConfig(), TeacherOutputs(head, teacher.infer_sharded(batch, head)))
        )
        found.append(oracle.gathered(student, "gradients"))
    assert oracle.worst_error(*found)[0] < 1e-5
