"""The default adapters all learn, and PEFT loads them."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import nemo_rl
from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.models import lora
from tests import tiny
from tests.checkpoints.runs import TinyRun, tensors_in
from tests.training import oracle

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
STATE = dict(mamba_d_state=4, mamba_chunk_size=8, mamba_n_heads=8, mamba_d_head=8)
FAMILIES = {
    "mamba": {},
    "falcon_mamba": dict(state_size=4),
    "mamba2": dict(state_size=4, num_heads=8, n_groups=1, chunk_size=8),
    "falcon_h1": STATE | dict(mamba_d_ssm=64),
    "jamba": dict(mamba_d_state=4, attn_layer_period=2, attn_layer_offset=1, num_experts=2),
    "laguna": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16),
    "bloom": dict(slow_but_exact=True, pretraining_tp=2),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_takes_every_default_target_and_the_model_calls_it(tiny_model, family):
    from peft import LoraConfig, get_peft_model

    model = tiny.plain(tiny_model(family, **FAMILIES[family]))
    names = list(lora.targets(model, LoRAConfig()))
    get_peft_model(model, LoraConfig(target_modules=names))(input_ids=torch.arange(9)[None]).logits.sum().backward()
    assert [name for name in names if model.get_submodule(name).lora_B.default.weight.grad is None] == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["falcon_h1", "laguna"])
def test_the_default_adapter_gives_the_merged_models_numbers_in_peft(tiny_model, tmp_path, family):
    run = TinyRun(tmp_path, "sft", base := tiny_model(family, **FAMILIES[family]), steps=2)
    assert run(LORA) == 0
    adapter = nemo_rl.export(run.checkpoints / "step_2", tmp_path / "adapter")
    models = PeftModel.from_pretrained(tiny.plain(base), adapter), tiny.plain(run.log / "model"), tiny.plain(base)
    adapted, merged, before = (oracle.logprobs(model, oracle.sample_batch()) for model in models)
    torch.testing.assert_close(adapted, merged, atol=1e-5, rtol=0)
    assert (merged - before).abs().max() > 1e-3


def test_an_unfit_layer_that_is_asked_for_is_adapted_with_a_warning(tiny_model, caplog):
    model = AutoModelForCausalLM.from_pretrained(tiny_model("mamba"))
    lora.check_targets(model, LoRAConfig(), "key")
    assert not caplog.text
    lora.check_targets(model, config := LoRAConfig(target_modules=["*_proj"]), "key")
    assert "PEFT refuses to load an adapter on the out_proj" in caplog.text
    assert "reads the weight of dt_proj without calling it" in caplog.text
    assert "backbone.layers.0.mixer.out_proj" in lora.targets(model, config)


@pytest.mark.slow
def test_a_checkpoint_with_other_default_adapters_resumes_with_all_of_them(tiny_model, tmp_path, monkeypatch, caplog):
    """The first release adapted Mamba's `out_proj` by default."""
    whole, resumed = (TinyRun(tmp_path / name, "sft", tiny_model("mamba"), steps=4) for name in ("whole", "resumed"))
    with monkeypatch.context() as earlier:
        earlier.setattr(lora, "why_unfit", lambda *_: None)
        assert whole(LORA) == 0 and resumed(LORA, steps=2) == 0
    assert resumed(LORA) == 0
    torch.testing.assert_close(*(tensors_in(run.log / "model") for run in (whole, resumed)), atol=0, rtol=0)
    nemo_rl.export(resumed.checkpoints / "step_4", tmp_path / "adapter")
    assert "only a merged export is of use" in caplog.text


def test_a_weight_that_several_layers_share_is_not_adapted(tmp_path):
    kinds = ["linear_attention", "hybrid"] * 2
    model = tiny.plain(tiny.save(tmp_path, "zamba", num_hidden_layers=4, layers_block_type=kinds))
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    assert len(set(uses)) < len(uses) - 1
    assert {uses.count(id(layer.weight)) for layer in lora.targets(model, LoRAConfig()).values()} == {1}
