"""The grid, the folder and the ranking. In place of a process that trains, each run logs values worked out here."""

import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import nemo_rl
from nemo_rl.cli.main import main
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.multirun import alternatives
from nemo_rl.config.schema.recipe import RECIPES
from nemo_rl.run.logs import RunLog
from nemo_rl.sweeps import loop
from nemo_rl.sweeps.folder import SweepFolder
from nemo_rl.sweeps.process import STOPPED
from tests.reporting.test_report import Page

LR = "policy.optimizer.kwargs.lr"
RECIPE = {"sft": {"max_num_steps": 2}, "policy": {"model_name": "m", "max_grad_norm": 1}}


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    """`sweep(*arguments)` runs the command. A run's validation loss is its learning rate times its seed."""
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(yaml.safe_dump(RECIPE))
    trained = []

    def logged(recipe, lr):
        return [{"train/loss": 9}, {"train/loss": -lr, "validation/val_loss": lr * recipe.loop.seed}]

    def run(*arguments, train=lambda lr, seed: None, check=lambda lr, seed: None, metrics=logged):
        def call(method, algorithm, config, overrides, timeout):
            loaded = load_recipe(config, overrides, RECIPES[algorithm])
            recipe, lr = loaded.recipe, loaded.recipe.policy.optimizer.kwargs.get("lr", 1)
            if method == "check":
                return check(lr, recipe.loop.seed)
            trained.append(recipe)
            recipe.logger.tensorboard_enabled = recipe.logger.wandb_enabled = False
            log = RunLog(recipe.logger, loaded.to_yaml())
            for step, values in enumerate(metrics(recipe, lr), 1):
                log.metrics(step, values)
            return train(lr, recipe.loop.seed)

        child = SimpleNamespace(call=call, popen=SimpleNamespace(terminate=None), disconnect=int, kill=int)
        monkeypatch.setattr(loop, "ChildProcess", lambda *_, **__: child)
        trained.clear()
        status = main(["sweep", "--config", "r.yaml", *arguments])
        found = SimpleNamespace(status=status, recipes=list(trained), **capsys.readouterr()._asdict())
        found.trained = [(own.policy.optimizer.kwargs.get("lr"), own.loop.seed) for own in trained]
        if (file := Path("logs/sweep-r/sweep.json")).exists():
            found.results, found.page = json.loads(file.read_text()), Page(file.with_name("report.html").read_text())
            found.points = found.results["points"]
        return found

    return run


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2,3", ["1", "2", "3"]),
        ("[a,b]", ["[a,b]"]),
        ("[a,[b,c]],{d:1,e:']'}", ["[a,[b,c]]", "{d:1,e:']'}"]),
        (r"""'a,\',b',"c,d",e\,f""", [r"'a,\',b'", '"c,d"', r"e\,f"]),
        ("it's,that's", ["it's", "that's"]),
        ("${mul:2,3},${oc.env:A,b}", ["${mul:2,3}", "${oc.env:A,b}"]),
        ("", [""]),
        ("choice(a,[b,c])", ["a", "[b,c]"]),
        ("range(3)", ["0", "1", "2"]),
        ("range(5,1,-2)", ["5", "3"]),
        ("range(0.1,0.4,0.1)", ["0.1", "0.2", "0.3"]),
    ],
)
def test_commas_make_a_grid_as_in_hydra(text, values):
    assert alternatives(f"+k={text}") == [f"+k={value}" for value in values]


@pytest.mark.parametrize("seeds", [["--seeds", "1", "3"], ["--seeds", "1,3"], ["sft.seed=1,3"]])
def test_points_are_ranked_by_their_mean_over_the_seeds(sweep, seeds):
    found = sweep(*seeds, f"{LR}=2,1,3", "sft.val_period=7")
    assert (found.status, found.trained) == (0, [(2, 1), (1, 1), (3, 1), (2, 3), (1, 3), (3, 3)])
    assert {(own.sft.val_period, own.sft.val_at_end) for own in found.recipes} == {(7, True)}
    assert len({own.logger.log_dir for own in found.recipes}) == 6
    assert len({own.checkpointing.checkpoint_dir for own in found.recipes}) == 6
    assert found.results | {"points": 0} == {
        **{"format_version": 1, "report": "logs/sweep-r/report.html", "metric": "validation/val_loss", "mode": "min"},
        **{"failed": 0, "unfinished": 0, "points": 0},
    }
    runs = [
        {"seed": n, "status": "finished", "value": n, "cause": None, "folder": f"logs/sweep-r/lr-1/seed-{n}"}
        for n in (1, 3)
    ]
    assert found.points[0] == {"rank": 1, "overrides": [f"{LR}=1"], "mean": 2, "std": math.sqrt(2), "runs": runs}
    assert [point["mean"] for point in found.points] == [2, 4, 6]
    assert re.search(rf"2 +{LR}=2 +4 +2.828 +2 of 2", found.out) and "4.243" in found.page.texts("td")


def test_another_metric_ranks_again_without_training(sweep):
    grid = f"{LR}=1,2"
    typo = sweep(grid, "--metric", "train/los", "--mode", "min")
    assert typo.status == 2 and "such as train/loss" in typo.err and "no run has logged" in typo.out
    for flags, best in [(["--metric", "train/loss"], -2), (["--metric", "train/loss", "--mode", "max"], -1)]:
        found = sweep(grid, *flags)
        assert (found.status, found.trained, found.points[0]["mean"], found.points[0]["std"]) == (0, [], best, None)


@pytest.mark.parametrize(
    ("names", "metric", "means"),
    [
        ("train/loss train/reward validation/accuracy validation-a/accuracy", "validation/accuracy", [40, 20]),
        (
            "validation-default/loss validation-default/accuracy validation-a/accuracy",
            "validation-default/accuracy",
            [40, 20],
        ),
        ("train/loss validation-b/val_loss", "validation-b/val_loss", [20, 40]),
        ("train/loss train/reward", "train/reward", [39, 19.5]),
        ("train/loss", "train/loss", [19.5, 39]),
    ],
)
def test_the_default_metric_and_its_direction(sweep, names, metric, means):
    found = sweep(f"{LR}=1,2", metrics=lambda _, lr: [dict.fromkeys(names.split(), lr * n) for n in range(1, 21)])
    assert (found.results["metric"], [point["mean"] for point in found.points]) == (metric, means)


def test_a_value_that_is_old_or_not_finite_is_marked(sweep):
    found = sweep(f"{LR}=1,2", metrics=lambda _, lr: [{"validation/loss": [math.nan, 5][lr - 1]}, {"train/loss": 1}])
    assert [(point["rank"], point["mean"]) for point in found.points] == [(1, 5), (None, None)]
    assert {"seed 42: value from step 1 of 2", "seed 42: not finite"} <= set(found.page.texts("small"))


def test_failures_are_reported_and_tried_again_and_do_not_end_the_others(sweep):
    grid, cause = [f"{LR}=1,2,3", "--seeds", "1", "2"], "<script>out of memory</script>"
    found = sweep(*grid, train=lambda *run: cause if run == (1, 1) else None, check=lambda lr, _: "absent" * (lr == 3))
    assert (found.status, found.results["failed"], found.trained) == (1, 3, [(1, 1), (2, 1), (1, 2), (2, 2)])
    assert [(point["rank"], point["mean"]) for point in found.points] == [(1, 3), (2, 2), (None, None)]
    assert found.page.texts("pre") == [cause, "absent", "absent"] and not found.page.texts("script")
    assert "1 of 2" in found.out and found.out.index("cannot start") < found.out.index("is training")
    again = sweep(*grid)
    assert (again.status, again.trained) == (0, [(1, 1), (3, 1), (3, 2)])


def test_a_sweep_of_which_no_run_can_start_is_refused(sweep):
    found = sweep(f"{LR}=1,2", check=lambda *_: "no data")
    assert (found.status, found.trained) == (2, []) and "no run of the sweep can start: no data" in found.err


def test_a_grid_that_has_grown_reuses_its_runs(sweep):
    sweep(f"{LR}=1", "--seeds", "1")
    assert sweep(f"{LR}=2,1.0", "--seeds", "1", "2", "logger.num_val_samples_to_print=0").trained == [
        (2, 1),
        (2, 2),
        (1, 2),
    ]
    found = sweep("policy.max_grad_norm=1,5", f"{LR}=1,2", "--seeds", "1")
    assert [own.policy.max_grad_norm for own in found.recipes] == [5, 5]
    assert [point["rank"] for point in found.points] == [1, 1, 3, 3] and "2 earlier run(s)" in found.out


def test_a_changed_recipe_is_refused_unless_nothing_came_of_the_old_one(sweep):
    assert sweep(f"{LR}=1,2", "sft.max_num_steps=9", train=lambda *_: "out of memory").status == 1

    def edit(*_):
        Path("r.yaml").write_text(yaml.safe_dump(RECIPE | {"sft": {"max_num_steps": 3}}))

    assert [own.sft.max_num_steps for own in sweep(f"{LR}=1,2", train=edit).recipes] == [2, 2]
    found = sweep(f"{LR}=1,2")
    assert (found.status, found.trained) == (2, []) and "sft.max_num_steps was 2 and is 3" in found.err
    assert len(sweep(f"{LR}=1,2", "--out", "other").trained) == 2


def test_the_time_limit_is_the_whole_sweeps(sweep):
    keys = [f"{LR}=1,2", "checkpointing.enabled=true", "checkpointing.checkpoint_must_save_by=1:0:0:0"]
    found = sweep(*keys, train=lambda *_: STOPPED)
    assert (found.status, found.results["unfinished"], len(found.trained)) == (0, 2, 1)
    assert 0 < found.recipes[0].checkpointing.time_limit < 86400
    assert sweep(*keys[:2], "checkpointing.checkpoint_must_save_by=0:0:0:0").trained == [(1, 42)]


def test_names_are_safe_and_no_file_holds_a_secret(sweep):
    secret, models = "s3cr3t-Value-91xQ", ["../../up", "a/up", "a b/${x}'", "x" * 300]
    values = ",".join("'" + name.replace("'", "\\'").replace("$", "\\$") + "'" for name in models)
    keys = [f"policy.optimizer.kwargs.api_key={secret}", "logger.wandb_enabled=true", "logger.wandb.name=mine"]
    found = sweep(f"policy.model_name={values}", *keys, train=lambda *_: None)
    assert [own.policy.model_name for own in found.recipes] == models
    names = [path.parents[1].name for path in Path().glob("logs/sweep-r/*/seed-42/status.json")]
    assert len(names) == 4 and all(re.fullmatch(r"model_name-[\w.+-]{1,60}", name) for name in names)
    assert {own.logger.wandb.name for own in found.recipes} == {f"mine/{name}/seed-42" for name in names}
    assert [file for file in Path("logs").rglob("*") if file.is_file() and secret in file.read_text()] == []
    swept = sweep(f"policy.optimizer.kwargs.api_key={secret},an0ther-Secret-77")
    assert swept.status == 2 and not re.search("s3cr3t|an0ther", swept.out + swept.err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sft.val_period=1,x"], "with sft.val_period=x: sft.val_period=x should be"),
        (["sft.sede=1,2"], "did you mean sft.seed"),
        ([f"{LR}=1,"], "has an empty value"),
        ([f"{LR}=1,1.0"], "have the same recipe"),
        ([f"{LR}=1,2", f"{LR}=3"], "do not set a swept key again"),
        ([f"{LR}=range(1e19)"], "must have 1 to 1,000 values"),
        ([f"{LR}=range(0,1,0)"], "must have 1 to 1,000 values"),
        ([f"{LR}=interval(0,1)"], "interval() is not built"),
        ([f"k{n}=range(100)" for n in range(9)], "at most 1,000"),
        (["--seeds", "1", "sft.seed=2"], "the seeds are given twice"),
        (["--seeds", "1.5"], "whole numbers"),
        (["--seeds", "1", "1"], "each seed once"),
        (["logger.log_dir=a,b"], "cannot be swept"),
        (["--metric", "train/grad_norm"], "add --mode max or --mode min"),
        (["--mode", "max"], "goes with a --metric"),
        (["--out", "r.yaml"], "cannot be written"),
        (["--config", "quickstart_eval"], "trains nothing"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(sweep, arguments, message):
    found = sweep(*arguments)
    assert found.status == 2 and message in found.err and not Path("logs").exists()


def test_a_folder_that_is_in_use_or_of_another_format_is_refused(sweep):
    sweep()
    other = SweepFolder(Path("logs/sweep-r"))
    assert "is in use by another sweep" in sweep().err
    other.close()
    file = Path("logs/sweep-r/base/seed-42/status.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    assert "is not in format 1" in sweep().err
    Path("report.html").write_text("mine")
    assert "is not a sweep's" in sweep("--out", ".").err


def test_one_page_has_the_curves_of_many_runs(sweep):
    found = sweep(f"{LR}=range(1,13)", "--seeds", "1", "2")
    captions = found.page.texts("figcaption")
    assert captions == ["validation/val_loss", "train/loss", *(f"{n}. {LR}={n}" for n in range(1, 13))]
    assert len(found.page.texts("polyline")) == 2 * 10 + 24


def test_the_function_takes_a_dict_and_refuses_objects(sweep):
    sweep()
    results = nemo_rl.sweep(RECIPE, f"{LR}=2,1", seeds=range(1, 3))
    assert results["points"][0]["mean"] == 1.5 and results["report"] == "logs/sweep/report.html"
    with pytest.raises(nemo_rl.UserError, match=r"name it as file\.py:name"):
        nemo_rl.sweep({"grpo": {}, "env": {"mine": {"reward_function": len}}})
