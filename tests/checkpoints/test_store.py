"""What happens to a run's checkpoints when disks fill, files rot and old ones are pruned."""

import errno
import json
import os
import shutil
import subprocess
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from nemo_rl import durable
from nemo_rl.checkpoints.format import open_checkpoint
from nemo_rl.checkpoints.store import CheckpointStore, ranking_metric
from nemo_rl.cli.main import main
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.run import loop
from nemo_rl.training.state import shards
from tests.checkpoints.runs import differences

KEEP_ONE = "checkpointing.keep_top_k=1"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def small_disk():
    """Mounts a file system of 2 MB on a folder."""
    mounted = []

    def mount(folder):
        folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True, timeout=60).returncode:
            pytest.skip("this user cannot mount a tmpfs")
        mounted.append(folder)

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True, timeout=60)


def fill(folder, leaving):
    (filler := folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - leaving))
    return filler


def test_a_full_disk_keeps_the_only_checkpoint_and_says_so(run, unbroken, small_disk, capsys):
    small_disk(run.checkpoints)
    assert run(KEEP_ONE, steps=2) == 0
    before = contents(run.checkpoints / "step_2")
    pages = sum(-(-len(data) // 4096) for data in before.values())
    for leaving in (0, 5, pages // 4, pages // 2, pages - 1):  # from the first file to the manifest
        filler = fill(run.checkpoints, leaving * 4096)
        assert run(KEEP_ONE) == 1
        error = capsys.readouterr().err
        assert "step_4 could not be saved" in error and "No space left" in error and "step_2, which is intact" in error
        filler.unlink()
        assert sorted(os.listdir(run.checkpoints)) == [".lock", "step_2"]
        assert contents(run.checkpoints / "step_2") == before
    assert run(KEEP_ONE) == 0
    assert differences(run.outcome(), unbroken) == []


def test_a_full_disk_under_the_logs_or_an_export_is_named(run, unbroken, small_disk, capsys):
    small_disk(run.logs)
    assert run(steps=2) == 0
    for leaving, named in [(0, "the logs in logs/exp_001"), (12 * 4096, "the model could not be written to logs/")]:
        filler = fill(run.logs, leaving)
        assert run() == 1
        error = capsys.readouterr().err
        assert named in error and "No space left" in error
        filler.unlink()
    assert run() == 0
    assert differences(run.outcome(), unbroken) == []


def test_a_folder_that_turns_read_only_keeps_its_checkpoint(run, small_disk, monkeypatch, capsys):
    small_disk(run.checkpoints)
    assert run(KEEP_ONE, steps=2) == 0
    save = CheckpointStore.save

    def remount_and_save(store, *args):
        store._lock.close()  # a file that is open for writing would prevent it
        subprocess.run(["mount", "-o", "remount,ro", run.checkpoints], check=True, timeout=60)
        save(store, *args)

    monkeypatch.setattr(CheckpointStore, "save", remount_and_save)
    assert run(KEEP_ONE) == 1
    error = capsys.readouterr().err
    assert "Read-only file system" in error and "step_2, which is intact" in error
    assert open_checkpoint(run.checkpoints / "step_2").step == 2
    assert run(KEEP_ONE) == 2
    assert "checkpoint_dir=checkpoints cannot be written (Read-only file system)" in capsys.readouterr().err


def test_a_folder_that_takes_no_new_entry_is_refused_though_its_old_lock_opens(run, monkeypatch, capsys):
    def refusing(path, *args, real=os.mkdir):  # as mode 555 does for anyone but root
        if Path(path).absolute().parent == run.checkpoints:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        real(path, *args)

    run.checkpoints.mkdir()
    (run.checkpoints / ".lock").touch()
    monkeypatch.setattr(os, "mkdir", refusing)
    monkeypatch.chdir(run.folder)
    for command in ("check", "sft"):
        assert main([command, "--config", "recipe.yaml"]) == 2
        assert "checkpoint_dir=checkpoints cannot be written (Permission denied)" in capsys.readouterr().err
    assert not run.logs.exists()


def test_check_refuses_a_folder_that_cannot_be_made_and_makes_none(run, monkeypatch, capsys):
    monkeypatch.chdir(run.folder)
    before, command = set(run.folder.iterdir()), ["check", "--config", "recipe.yaml"]
    assert main([*command, "checkpointing.checkpoint_dir=train.jsonl/a/b"]) == 2
    assert "train.jsonl/a/b cannot be written (Not a directory)" in capsys.readouterr().err
    assert main([*command, "checkpointing.checkpoint_dir=new/a/b"]) == 0 and set(run.folder.iterdir()) == before


@pytest.mark.parametrize(("share", "warned"), [(0.9, True), (1.1, False)])
def test_too_little_room_for_a_checkpoint_is_named_at_the_start(run, unbroken, monkeypatch, capsys, share, warned):
    size = sum(len(data) for name, data in unbroken.items() if name.startswith(("weights/", "optimizer/")))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=share * size))
    assert run(steps=1) == 0
    assert ("make room before the next save" in capsys.readouterr().out.partition("step 1/1")[0]) == warned


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_keeping_one_checkpoint_keeps_the_old_one_when_the_next_save_fails(run, monkeypatch, capsys, code):
    write = shards.write

    def failing(tensors, folder, rank):
        if folder.parts[-3:] == ("tmp_step_4", "policy", "optimizer"):
            raise OSError(code, os.strerror(code))
        return write(tensors, folder, rank)

    monkeypatch.setattr(shards, "write", failing)
    assert run(KEEP_ONE) == 1
    assert os.strerror(code) in capsys.readouterr().err
    assert sorted(os.listdir(run.checkpoints)) == [".lock", "step_2"]
    assert open_checkpoint(run.checkpoints / "step_2").step == 2


def test_every_file_is_flushed_before_the_folder_gets_its_name_and_pruning_comes_last(run, monkeypatch):
    events = []
    for owner, name in [(durable, "sync"), (durable, "remove"), (Path, "replace")]:

        def noting(path, *rest, name=name, original=getattr(owner, name)):  # noqa: B008
            events.append((name, path))
            return original(path, *rest)

        monkeypatch.setattr(owner, name, noting)
    assert run(KEEP_ONE, steps=4) == 0
    partial = run.checkpoints / "tmp_step_4"
    commit = events.index(("replace", partial))
    assert {("sync", partial / name) for name in contents(run.checkpoints / "step_4")} <= set(events[:commit])
    assert events[commit + 1 : commit + 3] == [("sync", run.checkpoints), ("remove", run.checkpoints / "step_2")]


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    ("pattern", "change", "said"),
    [
        ("policy/weights/*.safetensors", lambda data: data[:-1], "bytes, not the"),
        ("policy/optimizer/*.safetensors", flip, "has been altered"),
        ("training_info.json", lambda data: data.replace(b'"step": 4', b'"step": 5'), "has been altered"),
        ("policy/optimizer/scalars-*.json", None, "is missing"),
        ("manifest.json", lambda data: data[:50], "is not a checkpoint's manifest"),
        ("manifest.json", lambda data: b'{"format_version": 1, "files": {"training_info.json": 1}}', "is not a"),
    ],
)
def test_a_damaged_file_is_named_and_the_run_falls_back_deleting_nothing(run, unbroken, capsys, pattern, change, said):
    assert run(steps=4) == 0
    (file,) = (run.checkpoints / "step_4").glob(pattern)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    damaged = contents(run.checkpoints / "step_4")
    capsys.readouterr()
    assert run() == 0
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if str(file) in line]
    assert said in warning and "goes back to step_2" in warning
    assert contents(run.checkpoints / "damaged_step_4") == damaged
    assert differences(run.outcome(), unbroken) == []


def test_with_no_whole_checkpoint_or_a_later_format_the_run_is_refused_and_nothing_moves(run, capsys):
    assert run(steps=2) == 0
    weights, manifest = run.checkpoints / "step_2/policy/weights", run.checkpoints / "step_2/manifest.json"
    shutil.copy(next(weights.glob("*.safetensors")), weights / "stray.safetensors")
    before = contents(run.checkpoints)
    assert run() == 2
    assert "stray.safetensors is not in the manifest" in capsys.readouterr().err
    assert contents(run.checkpoints) == before
    manifest.write_text(json.dumps({"format_version": 99}))
    assert run() == 2
    assert "has format 99" in capsys.readouterr().err and run.saved() == [2]


@pytest.mark.parametrize("higher", [True, False])
def test_the_best_checkpoint_survives_pruning_and_resumes(run, unbroken, higher):
    losses = {line["step"]: line["train/loss"] for line in unbroken["metrics"][1:]}
    ranked = ["checkpointing.metric_name=train:loss", f"checkpointing.higher_is_better={higher}"]
    for steps in (3, 5, 6):
        assert run(KEEP_ONE, "checkpointing.save_period=1", *ranked, steps=steps) == 0
        assert set(run.saved()) == {(max if higher else min)(range(1, steps + 1), key=losses.get), steps}
    assert not higher or run.saved()[0] <= 3


def test_a_checkpoint_without_the_metric_ranks_last_with_a_warning(run, capsys):
    assert run(KEEP_ONE, "checkpointing.save_period=1", "checkpointing.metric_name=val:val_loss", steps=3) == 0
    assert run.saved() == [2, 3]
    assert "Step 1 has no value for checkpointing.metric_name=val:val_loss" in capsys.readouterr().out


def test_metric_names_are_nemo_rls():
    metrics = {"train/loss": 1, "validation/accuracy": 2, "validation-default/loss": 3, "validation-hard/loss": 4}
    names = ["train:loss", "val:accuracy", "val:validation-default_loss", "val:validation-hard_loss", "val:reward"]
    assert [ranking_metric(name, metrics) for name in names] == [1, 2, 3, 4, None]
    assert ranking_metric("val:total_reward/mean", metrics) == 2


def test_two_runs_cannot_share_a_folder(run, capsys):
    with closing(CheckpointStore(CheckpointingConfig(checkpoint_dir=str(run.checkpoints)))):
        (run.checkpoints / "tmp_step_1").mkdir()
        assert run() == 2
        assert "is in use by another run" in capsys.readouterr().err
        assert (run.checkpoints / "tmp_step_1").exists() and not run.logs.exists()
    assert run(steps=1) == 0


def once_logged(run, step):
    """Waits, on any thread, until training has got so far. Says whether it did."""
    pause = threading.Event()
    return any(f'"step": {step},' in (run.log / "metrics.jsonl").read_text() or pause.wait(0.02) for _ in range(3000))


def test_training_goes_on_during_a_save_which_holds_its_own_steps_weights(run, unbroken, monkeypatch):
    write, overtaken = shards.write, []

    def slow(*args):
        overtaken.append(once_logged(run, 4))
        return write(*args)

    monkeypatch.setattr(shards, "write", slow)
    assert run(steps=4) == 0
    assert all(overtaken)
    shutil.rmtree(run.checkpoints / "step_4")
    assert run() == 0
    assert differences(run.outcome(), unbroken) == []


def test_slow_consolidation_neither_holds_up_training_nor_piles_up_checkpoints(run, monkeypatch):
    export, seen = loop.export_checkpoint, []

    def slow(checkpoint, *args, **options):
        seen.append((checkpoint.name, once_logged(run, 6), run.saved()))
        export(checkpoint, *args, **options)

    monkeypatch.setattr(loop, "export_checkpoint", slow)
    assert run(KEEP_ONE, "checkpointing.save_period=1", "checkpointing.save_consolidated=true") == 0
    name, overtaken, present = seen[0]
    assert name == "step_1" and overtaken and present[0] == 1 and not {2, 3} & set(present)
    assert run.saved() == [6] and (run.checkpoints / "step_6/policy/consolidated/config.json").exists()


def test_a_consolidation_that_a_kill_cut_short_is_done_on_resume(run):
    assert run("checkpointing.save_consolidated=true", steps=2) == 0
    whole = contents(folder := run.checkpoints / "step_2/policy/consolidated")
    folder.rename(folder.with_name(".tmp_consolidated"))
    assert run("checkpointing.save_consolidated=true", steps=2) == 0
    assert contents(folder) == whole and not folder.with_name(".tmp_consolidated").exists()
