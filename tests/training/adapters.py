"""LoRA's options against PEFT. Adapters pass between the two in PEFT's files."""

import json
import warnings

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file

from nemo_rl.metrics import values
from nemo_rl.models import peft
from nemo_rl.models.loading import load_config, skeleton
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle

LR = 1e-2
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
EMBEDDINGS = {"modules_to_save": ["embed_tokens", "lm_head"]}
GPT_OSS = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=24)


def policy_of(folder, adapters, layout=None, **changes):
    cfg = (layout or {}) | {"lora_cfg": {"enabled": True, "dim": 3, "alpha": 6} | adapters}
    changes = {"optimizer": {"kwargs": {"lr": LR, "eps": 1e-4}}, "sequence_packing": {"train_mb_tokens": 40}} | changes
    return oracle.policy_config(str(folder), dtensor_cfg=cfg, **changes)


def stored(trainer, policy):
    masters, trained = (
        oracle.gathered(trainer, "masters"),
        {n for _, names in trainer.buckets("gradients") for n in names},
    )
    model, config = skeleton(load_config(policy)), policy.dtensor_cfg.lora_cfg
    return peft.as_stored(model, {name: masters[name] for name in trained}, config, may_have_tower=False)


def in_peft(base, adapter, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(tiny.plain(base), adapter, **options).eval()


def assert_same_steps(trainer, model, steps=3):
    batch, trained = oracle.sample_batch(), [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, eps=1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := oracle.sft_loss(model, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        metrics = values(trainer.train(batch, NLLLoss()))
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def assert_logprobs(trainer, model):
    batch = oracle.sample_batch()
    ours = trainer.infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(ours, oracle.logprobs(model, batch).detach(), atol=3e-5, rtol=0)


def assert_equals_peft(folder, adapters, workers, scratch, layout=None):
    """From the same start, three steps give PEFT's losses and adapter, and the reference is still the base."""
    trainer = build_trainer(policy := policy_of(folder, adapters, layout), workers)
    tensors, config = stored(trainer, policy)
    save_file(tensors, scratch / "adapter_model.safetensors")
    (scratch / "adapter_config.json").write_text(json.dumps(config | {"task_type": "CAUSAL_LM"}))
    assert_same_steps(trainer, model := in_peft(folder, scratch, is_trainable=True))
    ours = stored(trainer, policy)[0]
    torch.testing.assert_close(ours, get_peft_model_state_dict(model), atol=2e-5, rtol=0)
    assert all(not torch.equal(value, tensors[name]) for name, value in ours.items())
    assert_logprobs(trainer.reference(), tiny.plain(folder))
    assert_logprobs(trainer, model)
    refitted = tiny.plain(folder)
    assert not refitted.load_state_dict(oracle.gathered(trainer, "export"), strict=False).unexpected_keys
    assert_logprobs(trainer, refitted)
