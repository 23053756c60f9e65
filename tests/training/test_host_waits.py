"""The host reads nothing from the device inside a step. The meta device stands in: it has no values to read."""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.distillation import CrossTokenizerLossConfig, DistillationLossConfig
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.objectives.distillation import CrossTokenizerLoss, DistillationLoss, TeacherOutputs, TopK
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.process import ProcessLoss
from nemo_rl.objectives.value import ValueLoss
from nemo_rl.training import worker
from nemo_rl.training.compiled import flex_attention
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import fast, oracle

META = torch.device("meta")


class Copies(TorchDispatchMode):
    """Counts the copies to the host that make it wait, and refuses such copies from it. Any other read raises."""

    waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            if args[0].is_meta:
                self.waits += not kwargs.get("non_blocking")
                return torch.zeros_like(args[0], device="cpu")
            assert kwargs.get("non_blocking"), "a blocking copy to the device"
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()]
        assert len({x.device for x in tensors}) <= 1, f"{name} would copy a tensor between the host and the device"
        if name in ("index", "index_put", "index_put_") and args[0].is_meta:
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask decides a shape"
        return function(*args, **kwargs)


class Lists(TorchFunctionMode):
    """A tensor that is made on the device from a list is a blocking copy too, which no dispatch mode sees."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            assert not result.is_meta, "a blocking copy to the device"
        return result


def task(name, folder):
    model = tiny.plain(folder)
    if name in ("grpo", "sft", "dpo", "rm"):
        return oracle.task(name, model)[:2]
    batch = oracle.grpo_batch(model)
    batch.tokens |= dict.fromkeys(["returns", "prev_values", "step_labels"], torch.ones(len(batch.mask)))
    if name in ("value", "process"):
        return batch, ValueLoss(ValueLossConfig()) if name == "value" else ProcessLoss()
    if name == "gspo, top-k":
        config = PolicyLossConfig(sequence_level_importance_ratios=True, token_level_loss=False, entropy_bonus=0.1)
        return batch, PolicyGradientLoss(config, TokenLogprobs(0.8, top_k=5, top_p=0.9))
    classes = torch.arange(tiny.VOCABULARY) // 2 if name == "cross-tokenizer" else None
    head = TopK(4, tiny.VOCABULARY, classes=classes)
    teacher = build_trainer(oracle.policy_config(folder), LocalGroup("cpu"), frozen=True)
    teacher_outputs = TeacherOutputs(head, teacher.infer_sharded(batch, head), classes)
    batch.samples["teacher_index"] = torch.arange(len(batch))
    batch.tokens["teacher_positions"] = torch.cat([torch.arange(length) for length in batch.lengths])[:, None]
    if classes is None:
        return batch, DistillationLoss(DistillationLossConfig(), teacher_outputs)
    return batch, CrossTokenizerLoss(CrossTokenizerLossConfig(), [teacher_outputs], [1.0])


def on_meta(folder, monkeypatch, *, fast_paths=True, **settings):
    """A compiled graph reads nothing, or it would not be one graph. Here all that surrounds the graphs is run."""
    policy = oracle.policy_config(folder, sequence_packing={"train_mb_tokens": 30})
    trainer = build_trainer(policy, LocalGroup("cpu"), **settings)
    own, _ = trainer.remote.local, trainer._cost  # which builds a model on the meta device, so it must come first
    own.module.to(META)
    own.device = own.forward.device = META
    own.forward.flex = own.forward.fused_head = fast_paths
    for module in own.module.modules():
        vars(module).update({"sparse": False} if isinstance(module, torch.nn.Embedding) else {})
    monkeypatch.setattr(own, "clear_gradients", lambda: None, raising=False)
    monkeypatch.setattr(own, "finish_gradients", lambda: None, raising=False)
    monkeypatch.setattr(
        flex_attention, "run_compiled", lambda _, __, query, key, value: query + key.sum() + value.sum()
    )
    return trainer


TASKS = ["grpo", "sft", "dpo", "rm", "value", "process", "gspo, top-k", "distillation", "cross-tokenizer"]


@pytest.mark.parametrize(("name", "fast_paths"), [*((name, True) for name in TASKS), ("grpo", False)])
def test_the_host_waits_once_after_the_last_micro_batch(tiny_model, monkeypatch, name, fast_paths):
    batch, loss = task(name, folder := tiny_model("gemma3"))
    trainer = on_meta(folder, monkeypatch, fast_paths=fast_paths, scalar_head=name in ("rm", "value", "process"))
    passes = []
    trainer.remote.local.module.model.norm.register_forward_hook(lambda *_: passes.append(copies.waits))
    with fast.OnCpu() if fast_paths else nullcontext(), Lists(), Copies() as copies:
        trainer.backward(batch, loss)
    assert len(passes) > 2 and not any(passes)
    assert copies.waits == 1


def test_a_pass_with_no_gradient_reads_its_outputs_after_one_wait(tiny_model, monkeypatch):
    trainer, waits = on_meta(tiny_model("gemma3"), monkeypatch), []
    monkeypatch.setattr(worker.torch.accelerator, "synchronize", waits.append)
    with fast.OnCpu(), Lists(), Copies() as copies:
        trainer.infer(oracle.sample_batch(), TokenLogprobs())
    assert (waits, copies.waits) == ([META], 0)


def test_a_loss_that_reads_the_device_would_be_caught(tiny_model, monkeypatch):
    trainer = on_meta(tiny_model("gemma3"), monkeypatch)
    with fast.OnCpu(), Copies(), pytest.raises(AssertionError, match="a mask decides a shape"):
        trainer.backward(oracle.sample_batch(), oracle.Given())
    with Lists(), pytest.raises(AssertionError, match="blocking copy"):
        torch.tensor([1], device=META)


def test_pairs_are_checked_before_they_reach_the_device(tiny_model, monkeypatch):
    _, loss = task("dpo", tiny_model("gemma3"))
    with pytest.raises(ValueError, match="units of two adjacent samples"):
        on_meta(tiny_model("gemma3"), monkeypatch).backward(oracle.sample_batch(), loss)
