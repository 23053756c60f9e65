"""A base model's EOS is <eos>, and its template ends turns with <pad>, at which what it becomes has to stop."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, GenerationConfig

import nemo_rl
from nemo_rl.checkpoints.export import write_companions
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.stopping import StopRule
from tests import tiny
from tests.checkpoints.runs import TinyRun

TEMPLATE = tiny.TEMPLATE.replace("{{ eos_token }}", "{{ end or '<pad>' }}")
PAD, BOS, EOS = range(3)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {EOS, PAD}),
        ({"tokenizer": {"chat_template_kwargs": {"end": "<bos>"}}}, {EOS, BOS}),
        ({"generation": {"ignore_eos": True}}, set()),
    ],
)
def test_sampling_stops_at_the_templates_end_of_turn(tiny_model, keys, expected):
    tokenizer, policy = tiny.tokenizer(), PolicyConfig.model_validate({"model_name": tiny_model()} | keys)
    tokenizer.chat_template = TEMPLATE
    assert StopRule(policy, AutoConfig.from_pretrained(tiny_model()), tokenizer).token_ids == expected


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ({"eos_token_id": 7}, [7, EOS, PAD]),
        ({"eos_token_id": [PAD, EOS]}, [PAD, EOS]),
        ({}, [EOS, PAD]),
        (None, [EOS, PAD]),
    ],
)
def test_the_bases_own_end_tokens_and_settings_are_kept(tiny_model, tmp_path, listed, expected):
    file = shutil.copytree(tiny_model(), tmp_path / "base") / "generation_config.json"
    file.unlink() if listed is None else file.write_text(json.dumps(listed | {"bos_token_id": BOS}))
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    write_companions(tmp_path / "out", tokenizer, file.parent, None)
    written = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (written.eos_token_id, written.bos_token_id) == (expected, BOS)


@pytest.mark.parametrize("earlier", [False, True], ids=["this version", "a checkpoint that lacks the token"])
def test_every_export_stops_at_the_trained_end_of_turn(tiny_model, tmp_path, monkeypatch, earlier):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    run = TinyRun(tmp_path / "run", "sft", Path(tiny_model()), steps=1)
    with monkeypatch.context() as patch:
        if earlier:
            patch.setattr("nemo_rl.checkpoints.export.add_end_tokens", lambda *_: None)
        assert run(f"policy.tokenizer={{chat_template:{tmp_path}/own.jinja,chat_template_kwargs:{{end:'<bos>'}}}}") == 0
    exported = nemo_rl.export(run.checkpoints / "step_1", tmp_path / "out")
    assert tiny.plain(exported).generation_config.eos_token_id == [EOS, BOS]
    assert tiny.plain(run.log / "model").generation_config.eos_token_id == (EOS if earlier else [EOS, BOS])
