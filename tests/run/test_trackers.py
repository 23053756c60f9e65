"""The real libraries, writing to files. Nothing here reaches another host."""

import json
import math
import struct
import sys
import threading
from contextlib import closing

import pytest

from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.reporting.folder import RunFolder
from nemo_rl.run import trackers
from nemo_rl.run.logs import RunLog

RECIPE = "policy: {model_name: m}\nlogger: {mlflow: {tracking_uri: secret}}"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def run(steps, resumed=None, crash=False, **keys):
    config = LoggerConfig.model_validate({"tensorboard_enabled": False, **keys})
    with closing(RunLog(config, RECIPE, resumed and resumed.run_id, steps[0] - 1)) as log:
        for step in steps:
            log.metrics(step, {"train/loss": step / 4, "train/reward/f(x)": math.nan})
        if crash:
            raise KeyError(log)
    return log


def wandb_records(folder):
    """The records of each session. A .wandb file is a 7-byte header and then a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at = file.read_bytes(), 7
        while at < len(content):
            _, length, kind = struct.unpack_from("<IHB", content, at)
            assert kind == 1  # a whole record
            yield Record.FromString(content[at + 7 : (at := at + 7 + length)])


def wandb_losses(records):
    rows = [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in r.history.item} for r in records]
    return {row["_step"]: row["train/loss"] for row in rows if row}


def test_wandb_gets_each_step_and_a_resumed_run_keeps_its_id(caplog):
    keys = {"wandb_enabled": True, "wandb": {"project": "sums", "name": "first"}}
    first = run([1, 2], **keys)
    sys.modules["wandb"].teardown()
    run([3], first, **keys)
    records = list(wandb_records(first.folder))
    started = [record.run for record in records if record.HasField("run")]
    assert {(own.run_id, own.project, own.display_name) for own in started} == {(first.run_id, "sums", "first")}
    assert {item.key for item in started[0].config.update} - {"_wandb"} == {"policy"}
    assert wandb_losses(records) == {1: 0.25, 2: 0.5, 3: 0.75}
    assert not [record for record in caplog.records if record.name.startswith("nemo_rl")]


def test_wandb_with_no_key_asks_for_none_and_logs_offline(monkeypatch, caplog):
    import wandb

    def init(real=wandb.init, **keys):
        assert keys["mode"] == "offline"  # before the library could go online
        return real(**keys)

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "init", init)
    assert wandb_losses(wandb_records(run([1], wandb_enabled=True).folder)) == {1: 0.25}
    assert "run `wandb login`" in caplog.text


def test_mlflow_gets_each_step_and_a_resumed_run_goes_on_in_the_same_one(tmp_path):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/runs.db"
    keys = {"mlflow_enabled": True, "mlflow": {"tracking_uri": uri, "experiment_name": "it's", "run_name": "first"}}
    with pytest.raises(KeyError) as crash:
        run([1, 2], crash=True, **keys)
    client = MlflowClient(uri)
    experiment = [client.get_experiment_by_name("it's").experiment_id]
    assert [own.info.status for own in client.search_runs(experiment)] == ["FAILED"]
    run([3], crash.value.args[0], **keys)
    (only,) = client.search_runs(experiment)
    assert (only.info.status, only.info.run_name, only.data.params) == ("FINISHED", "first", {"policy.model_name": "m"})
    history = client.get_metric_history(only.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert math.isnan(only.data.metrics["train/reward/f_x_"])
    run([1], **keys)
    assert len(client.search_runs(experiment)) == 2


def test_a_logger_that_cannot_start_or_is_not_installed_is_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    log = run([1, 2], wandb_enabled=True, mlflow_enabled=True, mlflow={"tracking_uri": "nonsense://"})
    assert RunFolder(log.folder).metrics["train/loss"] == {1: 0.25, 2: 0.5}
    assert "install nemo-rl's `loggers` extra" in caplog.text and "The mlflow logger could not start" in caplog.text


def test_a_service_that_fails_warns_once_and_gets_the_steps_after_it_recovers(monkeypatch, caplog):
    got = []

    class Flaky:
        def __init__(self, *_): ...

        def log(self, step, values):
            if step in (2, 3):
                raise ConnectionError("down")
            got.append(step)

        def finish(self, failed):
            got.append("end")

    monkeypatch.setattr(trackers, "MLflow", Flaky)
    run([1, 2, 3, 4], mlflow_enabled=True)
    assert got == [1, 4, "end"] and caplog.text.count("down") == 1


def test_a_service_that_hangs_holds_neither_a_step_nor_the_end(monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(trackers, "MLflow", lambda *_: released.wait())
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_S", 0)
    try:
        assert RunFolder(run([1, 2], mlflow_enabled=True).folder).last_step == 2
        assert "has not finished" in caplog.text
    finally:
        released.set()
