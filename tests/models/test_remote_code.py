"""A model whose repository has its own config, model and tokenizer classes."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

import nemo_rl
from nemo_rl.cli.main import main
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.recipe import DistillationRecipe, PPORecipe
from nemo_rl.models.loading import load_config, skeleton
from tests import tiny
from tests.checkpoints.runs import TinyRun

TRUST = "policy.trust_remote_code=true"
CODE = {
    "marks.py": "import os, pathlib\npathlib.Path(os.environ.get('MARK', os.devnull)).write_text('')\nGAIN = 3\n",
    "configuration.py": """
from transformers import LlamaConfig
from .marks import GAIN

class MineConfig(LlamaConfig):
    model_type = "mine"
""",
    "modeling.py": """
from transformers import LlamaForCausalLM
from .configuration import GAIN, MineConfig

class MineForCausalLM(LlamaForCausalLM):
    config_class = MineConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: GAIN * output)
""",
    "tokenization.py": """
from transformers import PreTrainedTokenizerFast
from .marks import GAIN

class MineTokenizer(PreTrainedTokenizerFast):
    pass
""",
}


def amend(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.fixture
def own(tmp_path, tiny_model, monkeypatch):
    """Makes the model. Its code, which triples one layer's output, leaves the file `ran` when it is imported."""
    monkeypatch.setenv("MARK", str(tmp_path / "ran"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("the user was asked"))

    def make(model_type="mine"):
        folder = shutil.copytree(tiny_model("llama"), tmp_path / "base")
        for name, text in CODE.items():
            (folder / name).write_text(text)
        classes = {"AutoModelForCausalLM": "modeling.MineForCausalLM"}
        if model_type == "mine":
            classes["AutoConfig"] = "configuration.MineConfig"
            named = {"AutoTokenizer": [None, "tokenization.MineTokenizer"]}
            amend(folder / "tokenizer_config.json", tokenizer_class="MineTokenizer", auto_map=named)
        amend(folder / "config.json", model_type=model_type, auto_map=classes)
        return folder

    yield make
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def first_loss(run):
    return run.metrics()[0]["validation/val_loss"]


def test_no_code_runs_unless_the_recipe_opts_in(own, tmp_path, capsys):
    run = TinyRun(tmp_path / "run", "sft", base := own(), steps=1)
    assert run() == 2 and "set policy.trust_remote_code=true" in capsys.readouterr().err
    with pytest.raises(nemo_rl.UserError, match=r"set generation\.trust_remote_code=true"):
        nemo_rl.check("quickstart_eval", f"generation.model_name={base}")
    assert not (tmp_path / "ran").exists()


def test_trust_in_one_load_does_not_carry_over_to_the_next(own, tmp_path):
    base = str(own("llama"))
    assert type(skeleton(load_config(PolicyConfig(model_name=base)))).__name__ == "LlamaForCausalLM"
    assert not (tmp_path / "ran").exists()
    for trusted, name in [(True, "MineForCausalLM"), (False, "LlamaForCausalLM")]:
        assert type(skeleton(load_config(PolicyConfig(model_name=base, trust_remote_code=trusted)))).__name__ == name
    assert (tmp_path / "ran").exists()


def test_another_model_does_not_inherit_the_policys_trust():
    for name, trusted in [("same", True), ("other", False)]:
        policy, other = {"model_name": "same", "trust_remote_code": True}, {"model_name": name}
        teacher = DistillationRecipe(policy=policy, teacher=other).teacher_models["teacher"]
        assert (
            teacher.trust_remote_code == PPORecipe(policy=policy, value=other).value_model.trust_remote_code == trusted
        )


def test_the_models_own_code_is_trained_and_goes_into_its_exports(own, tmp_path, tiny_model, capsys):
    tripled = shutil.copytree(tiny_model("llama"), tmp_path / "tripled")
    (model := tiny.plain(tripled)).model.layers[0].mlp.down_proj.weight.data *= 3
    model.save_pretrained(tripled)
    run, same = (TinyRun(tmp_path / f"run_{base.name}", "sft", base, steps=1) for base in (own(), tripled))
    assert run(TRUST) == same() == 0 and first_loss(run) == pytest.approx(first_loss(same), abs=1e-5)

    shutil.rmtree(tmp_path / "base")
    checkpoint = run.checkpoints / "step_1"
    assert main(["export", str(checkpoint), str(tmp_path / "out")]) == 0
    for folder in (tmp_path / "out", run.log / "model"):
        assert {file.name: file.read_text() for file in folder.glob("*.py")} == CODE
        assert type(AutoTokenizer.from_pretrained(folder, trust_remote_code=True)).__name__ == "MineTokenizer"
    models = [AutoModelForCausalLM.from_pretrained(f, trust_remote_code=True) for f in (folder, tmp_path / "out")]
    assert type(models[0]).__name__ == "MineForCausalLM"
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)

    scoring = ["check", "--config", "quickstart_eval", f"generation.model_name={checkpoint}"]
    assert main(scoring) == 2 and "needs the code beside its weights" in capsys.readouterr().err
    assert main([*scoring, "++generation.trust_remote_code=true"]) == 0


def test_megatron_is_refused(own, tmp_path, capsys):
    run = TinyRun(tmp_path / "run", "sft", own("llama"), steps=1)
    assert run(TRUST, "policy.megatron_cfg.enabled=true") == 2
    assert "not the model's own code" in capsys.readouterr().err


@pytest.mark.nightly
def test_workers_sample_and_train_with_the_models_own_code(own, tmp_path):
    base = own()
    one, two = (TinyRun(tmp_path / f"run_{workers}", "grpo", base, steps=1, workers=workers) for workers in (1, 2))
    assert one(TRUST) == two(TRUST) == 0
    for name in ("train/reward", "train/grad_norm"):
        assert two.metrics()[-1][name] == pytest.approx(one.metrics()[-1][name], rel=1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(one.folder)
        assert main([*one.arguments([TRUST]), "--rehearse"]) == 0


def test_a_model_in_memory_brings_its_own_code(own, tmp_path):
    folder, rows = own(), [{"prompt": "a", "completion": "b"}]
    config = {"sft": {}, "policy": {"train_global_batch_size": 1}, "logger": {"log_dir": tmp_path / "logs"}}
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    expected = nemo_rl.train(config, TRUST, model=folder, train_dataset=rows)
    assert (
        nemo_rl.train(config, model=model, train_dataset=rows).metrics["train/loss"] == expected.metrics["train/loss"]
    )


def test_a_tokenizer_in_memory_does_not_vouch_for_a_models_code(own, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder := own(), trust_remote_code=True)
    config, rows = {"sft": {}, "logger": {"log_dir": tmp_path / "logs"}}, [{"prompt": "a", "completion": "b"}]
    with pytest.raises(nemo_rl.UserError, match=r"if you trust them all, set policy\.trust_remote_code=true"):
        nemo_rl.train(config, model=folder, tokenizer=tokenizer, train_dataset=rows)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    with pytest.raises(nemo_rl.UserError, match=r"a model has code of its own.*generation\.trust_remote_code=true"):
        nemo_rl.evaluate({}, model=[model, folder], eval_dataset=rows)
