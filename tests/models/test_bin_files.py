"""Weights that `torch.save` wrote, in `pytorch_model.bin` or its shards."""

import json
import os
import shutil

import pytest
import torch

from nemo_rl.cli.main import main
from nemo_rl.errors import UserError
from nemo_rl.models.tensor_files import list_tensors, model_digest
from tests import tiny
from tests.checkpoints.runs import TinyRun

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


def save_bin(state, folder, shards=1, **options):
    if shards == 1:
        return torch.save(state, folder / "pytorch_model.bin", **options)
    index = {key: f"pytorch_model-{number % shards}.bin" for number, key in enumerate(state)}
    for file in set(index.values()):
        torch.save({key: state[key] for key in state if index[key] == file}, folder / file, **options)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_tensor_is_read_as_it_was_saved(tmp_path, shards, zipped):
    whole = torch.arange(24.0).view(4, 6)
    state = {"whole": whole, "tied": whole, "view": whole[1:, 2:].T, "half": whole.bfloat16(), "id": torch.tensor(3)}
    state |= {"empty": torch.empty(0, 2), "parameter": torch.nn.Parameter(whole + 1)}
    save_bin(state | {"_extra_state": None}, tmp_path, shards, _use_new_zipfile_serialization=zipped)
    stored = list_tensors(tmp_path)
    stored["whole"].read().zero_()
    torch.testing.assert_close({key: tensor.read() for key, tensor in stored.items()}, state, atol=0, rtol=0)
    assert (stored["half"].dtype, stored["view"].shape) == ("BF16", (4, 3))


def test_a_file_that_would_run_code_or_is_cut_short_is_refused(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_bin({"weight": Runs()}, tmp_path)
    with pytest.raises(UserError, match="could run code"):
        list_tensors(tmp_path)
    assert not (tmp_path / "ran").exists()
    save_bin({"weight": torch.ones(4096)}, tmp_path)
    for size in (9000, 0):
        os.truncate(tmp_path / "pytorch_model.bin", size)
        with pytest.raises(UserError, match=r"pytorch_model\.bin cannot be read"):
            list_tensors(tmp_path)


def test_the_digest_of_a_large_file_changes_with_one_value_anywhere(tmp_path):
    weight, digests = torch.zeros(1 << 22), set()
    for place in (None, None, 20_000, 1_000_000):
        weight[place or slice(0)] = 1
        save_bin({"weight": weight}, tmp_path)
        digests.add(model_digest(tmp_path))
    assert len(digests) == 3


def test_a_run_is_that_on_safetensors_and_notices_when_its_base_changes(tmp_path, tiny_model, capsys):
    base = shutil.copytree(tiny_model("qwen3"), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    save_bin(state := tiny.plain(tiny_model("qwen3")).state_dict(), base, shards=2)
    ours, expected = (
        TinyRun(tmp_path / name, "sft", own, 1) for name, own in [("a", base), ("b", tiny_model("qwen3"))]
    )
    assert ours(LORA) == expected(LORA) == 0 and ours.metrics() == expected.metrics()
    torch.testing.assert_close(
        *(tiny.plain(run.log / "model").state_dict() for run in (ours, expected)), atol=0, rtol=0
    )

    state["model.norm.weight"] += 1
    save_bin(state, base, shards=2)
    assert ours(LORA, steps=2) == 2 and "has other weights" in capsys.readouterr().err
    assert main(["export", str(ours.checkpoints / "step_1"), str(tmp_path / "out"), "--merge"]) == 2
    assert "no longer has the weights" in capsys.readouterr().err
