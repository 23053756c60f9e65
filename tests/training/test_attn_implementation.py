"""Which of torch's attention operators a step runs for each `attn_implementation`, and that its gradients are right."""

from types import SimpleNamespace

import pytest
import torch
from pydantic import ValidationError
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.errors import UserError
from nemo_rl.kernels.attention import blockwise
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.models.loading import load_config, skeleton
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle

FLASH = {"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"}
SOFTMAX = {"_softmax"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if args and getattr(args[0], "ndim", 0) > 3:  # with an axis for heads
            self.seen |= {operator.overloadpacket.__name__.replace("_safe", "")} & (FLASH | SOFTMAX)
        return operator(*args, **kwargs or {})


def policy(folder, attention, **others):
    return oracle.policy_config(folder, dtensor_cfg={"automodel_kwargs": {"attn_implementation": attention, **others}})


def operators_of_a_step(folder, attention, **others):
    blockwise._warn_once.cache_clear()
    trainer, model = build_trainer(policy(folder, attention, **others), LocalGroup("cpu")), tiny.plain(folder)
    batch = oracle.grpo_batch(model)
    with Operators() as operators:
        trainer.backward(batch, oracle.grpo_loss())
    expected = oracle.gradients(model, oracle.loss(model, batch))
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < 1e-5, name
    return operators.seen


@pytest.mark.parametrize(
    ("family", "attention", "expected", "warning"),
    [
        ("qwen3", "eager", SOFTMAX, None),
        ("qwen3", "sdpa", FLASH, None),
        ("qwen3", "flash_attention_2", FLASH, "float32 on cpu"),
        ("gemma2", "sdpa", SOFTMAX, "a soft cap"),
    ],
)
def test_each_value_runs_its_kernel_or_says_why_not(tiny_model, caplog, family, attention, expected, warning):
    assert operators_of_a_step(tiny_model(family, head_dim=32), attention) == expected  # a size for our own kernel
    said = [message for message in caplog.messages if "attn_implementation" in message]
    assert [warning in message for message in said] == [True] * bool(warning)


@pytest.mark.parametrize(("patched", "expected"), [(True, FLASH), (False, SOFTMAX)])
def test_without_patching_torchs_own_settings_choose_sdpas_kernel(tiny_model, patched, expected):
    with sdpa_kernel(SDPBackend.MATH):
        assert operators_of_a_step(tiny_model("qwen3"), "sdpa", use_sdpa_patching=patched) == expected


def test_flex_attention_needs_cuda_and_the_others_turn_it_off(tiny_model, caplog):
    build_trainer(flex := policy(tiny_model("qwen3"), "flex_attention"), LocalGroup("cpu"))
    assert "flex_attention needs CUDA" in caplog.text
    assert flex.dtensor_cfg.use_flex_attention and not policy("any", "sdpa").dtensor_cfg.use_flex_attention
    with pytest.raises(ValidationError, match="needs use_flex_attention=true"):
        oracle.policy_config("any", dtensor_cfg=flex.dtensor_cfg.model_dump() | {"use_flex_attention": False})


def test_a_model_with_its_own_attention_and_a_tower_get_those_of_transformers(tiny_model, tiny_vlm):
    folder = tiny_model("nemotron")
    assert [operators_of_a_step(folder, attention) for attention in ("eager", "sdpa")] == [SOFTMAX, FLASH]
    with pytest.raises(UserError, match="use eager or sdpa, or null"):
        build_trainer(policy(folder, "flash_attention_2"), LocalGroup("cpu"))
    config = load_config(oracle.policy_config(tiny_vlm("gemma3"), is_vlm=True))
    towers = [skeleton(config, attention=attention).model.vision_tower for attention in (None, "eager")]
    assert [tower.config._attn_implementation for tower in towers] == ["sdpa", "eager"]


@pytest.mark.parametrize(
    ("attention", "dtype", "enabled", "expected"),
    [
        ("flash_attention_2", torch.bfloat16, SDPBackend.MATH, "varlen"),
        ("flash_attention_2", torch.float32, SDPBackend.MATH, "efficient"),
        ("sdpa", torch.bfloat16, SDPBackend.FLASH_ATTENTION, "varlen"),
        ("sdpa", torch.bfloat16, SDPBackend.EFFICIENT_ATTENTION, "efficient"),
        ("sdpa", torch.float32, SDPBackend.FLASH_ATTENTION, "tiles"),
        ("eager", torch.bfloat16, SDPBackend.FLASH_ATTENTION, "tiles"),
    ],
)
def test_the_choice_on_a_made_up_gpu(monkeypatch, attention, dtype, enabled, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    query = SimpleNamespace(shape=(128,), is_cuda=True, dtype=dtype, device=torch.device("cuda"))
    with sdpa_kernel(enabled):
        assert blockwise.choose(query, query, AttentionSpec(0, 1.0), attention) == expected
