"""The suite's runner and its verdicts. Where a case needs no training, its folder is written by the test."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from nemo_rl.checks.suite.expectations import cases
from nemo_rl.cli.main import main
from nemo_rl.config import bundled

CHECKOUT = bundled.EXAMPLES.parent
RUN = {
    "suites": ["cpu"],
    "steps": 3,
    "expect": {"train/loss": {"last": [0, 1]}, "validation/accuracy": {"gain": [0.2, None]}},
    "compare": {"train/loss": 0.01},
}
LINES = [
    {"step": 0, "validation/accuracy": 0.1},
    {"step": 1, "train/loss": 2.0},
    {"step": 2, "train/loss": 1.5},
    {"step": 3, "train/loss": 0.5, "validation/accuracy": 0.4},
]


def failures(out):
    cases = ElementTree.parse(out / "junit.xml").iter("testcase")
    return {(case.get("classname"), case.get("name")) for case in cases if case.find("failure") is not None}


@pytest.fixture
def tree(tmp_path):
    class Tree:
        root, out = tmp_path / "configs", tmp_path / "it's $out"

        def add(self, name, lines=None, recipe="policy: {model_name: none}", output="", **changes):
            """With `lines`, the case has already run and logged them."""
            (folder := self.root / "recipes").mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.yaml").write_text(recipe)
            (folder / f"{name}.expect.yml").write_text(yaml.dump({"run": RUN | changes}))
            if lines is not None:
                (run := self.out / f"{name}.run" / "exp_001").mkdir(parents=True, exist_ok=True)
                (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
                (run.parent / "output.log").write_text(output)
                (run.parent / "done.json").write_text('{"status": 0, "seconds": 1, "jobs": 1}')

        def run(self, *arguments):
            return main(["suite", "cpu", "--root", str(self.root), "--out", str(self.out), *arguments])

    return Tree()


def changed(step, **values):
    return [line | {"train/loss": values["loss"]} if line["step"] == step else line for line in LINES]


@pytest.mark.parametrize(
    ("lines", "failed"),
    [
        (LINES, set()),
        (LINES[:3], {"3 steps", "train/loss", "validation/accuracy"}),
        ([*LINES[:2], LINES[3]], {"3 steps", "train/loss"}),
        ([], {"3 steps", "train/loss", "validation/accuracy"}),
        ([*LINES[1:3], {"step": 3, "train/loss": 0.5}], {"validation/accuracy"}),
        (LINES[1:], {"gain of validation/accuracy in [0.2, inf]"}),
        (changed(2, loss=None), {"train/loss"}),
        (changed(3, loss=1.01), {"last of train/loss in [0, 1]"}),
    ],
)
def test_a_run_fails_if_it_is_short_lacks_a_metric_or_misses_a_bound(tree, lines, failed):
    tree.add("a", lines)
    assert tree.run() == bool(failed)
    assert failures(tree.out) == {("a.run", name) for name in failed}


def test_a_run_is_compared_with_the_recorded_baseline(tree, capsys):
    tree.add("a", LINES)
    assert tree.run() == 0 and "1 run(s) have no baseline" in capsys.readouterr().out
    assert tree.run("--record") == 0
    tree.add("a", changed(1, loss=2.03))  # 0.03 of a total of 4
    assert tree.run() == 0
    tree.add("a", changed(1, loss=2.05))
    assert tree.run() == 1
    assert failures(tree.out) == {("a.run", "train/loss within 0.01 of the baseline")}
    tree.add("a", changed(3, loss=7))
    assert tree.run("--record") == 1
    stored = json.loads((tree.root / "expectations" / "baseline.json").read_text())
    assert stored == {"a.run": {"train/loss": {"1": 2.0, "2": 1.5, "3": 0.5}}}


def test_a_variant_brings_its_twin_along_and_is_held_to_it(tree):
    tree.add("cp1", LINES)
    tree.add("cp2", LINES, same_as="cp1")
    tree.add("cp4", changed(1, loss=4.0), same_as="cp1")
    assert tree.run("--only", "cp2") == 0
    assert [run.get("name") for run in ElementTree.parse(tree.out / "junit.xml").getroot()] == ["cp1.run", "cp2.run"]
    assert tree.run() == 1
    assert failures(tree.out) == {("cp4.run", "train/loss within 0.01 of cp1.run")}


def test_a_runs_output_stays_text_in_the_summaries(tree):
    tree.add("a", [], output="<script>alert(1)</script> \x1b[31m ]]>")
    assert tree.run() == 1
    page = (tree.out / "summary.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "0 of 1 runs passed" in page
    assert "<script>" in ElementTree.parse(tree.out / "junit.xml").find(".//system-out").text


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"expect": {}}, [], "run.expect"),
        ({"expect": {"train/loss": {"lats": [0, 1]}}}, [], "'last'"),
        ({"same_as": "b"}, [], "a run b.run"),
        ({}, ["--only", "b*"], "matches b*"),
        ({}, ["--baseline", "none.json"], "none.json is not a baseline"),
        ({}, ["--slurm", "none.sub"], "needs that file"),
        ({}, ["--time-limit", "0"], "above 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tree, capsys, changes, arguments, message):
    tree.add("a", **changes)
    assert tree.run(*arguments) == 2 and not tree.out.exists()
    assert message in capsys.readouterr().err


def test_a_recipe_without_expectations_is_refused_and_a_broken_one_fails_alone(tree, capsys):
    tree.add("a", LINES)
    tree.add("b", recipe="policy: {model_nam: none}")
    assert tree.run() == 1 and {name for name, _ in failures(tree.out)} == {"b.run"}
    assert "did you mean policy.model_name" in (tree.out / "summary.html").read_text()
    (tree.root / "recipes" / "b.expect.yml").unlink()
    assert tree.run() == 2 and "b.yaml has no expectations" in capsys.readouterr().err


@pytest.mark.parametrize(("last", "jobs", "status"), [(3, 3, 0), (1, 2, 1)])
def test_slurm_gets_another_job_for_as_long_as_the_run_advances(tree, tmp_path, monkeypatch, last, jobs, status):
    script = f"""\
        #!{sys.executable}
        import json, os, pathlib, shlex, sys
        run = pathlib.Path(os.environ["BASE_LOG_DIR"], "exp_001")
        run.mkdir(exist_ok=True)
        with open(run / "calls", "a") as calls:
            print(json.dumps([sys.argv[1:], shlex.split(os.environ["COMMAND"])]), file=calls)
        steps = min({last}, len((run / "calls").read_text().splitlines()))
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\\n" for line in {LINES}[: steps + 1]))
    """
    (tmp_path / "sbatch").write_text(textwrap.dedent(script))
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    tree.add("a", recipe="{sft: {}, policy: {model_name: none}, cluster: {num_nodes: 2, gpus_per_node: 8}}")
    assert tree.run("--slurm", str(CHECKOUT / "ray.sub"), "--time-limit", "50") == status

    calls = list(map(json.loads, (tree.out / "a.run" / "exp_001" / "calls").read_text().splitlines()))
    (options, command), *_ = calls
    assert len(calls) == jobs and options[-1].endswith("ray.sub")
    assert {"--wait", "--nodes=2", "--gres=gpu:8", "--time=60"} <= set(options)
    assert command[3] == "sft" and {"sft.max_num_steps=3", "checkpointing.enabled=True"} <= set(command)


@pytest.mark.nightly
def test_a_real_run_goes_on_across_time_limits(tree, tiny_model):
    recipe = {"sft": {}, "policy": {"model_name": tiny_model("llama"), "train_global_batch_size": 4}}
    recipe["data"] = {"train": {"dataset_name": "arithmetic", "split_validation_size": 4}}
    tree.add("a", recipe=yaml.dump(recipe), steps=2, expect={"validation/val_loss": {"gain": [None, 0]}})
    assert tree.run("--time-limit", "0.01") == 0
    assert json.loads((tree.out / "a.run" / "done.json").read_text())["jobs"] == 2
    assert not list(tree.out.rglob("*.safetensors"))


def test_the_cpu_suite_rehearses_every_recipe_that_trains():
    root = bundled.EXAMPLES / "configs"
    rehearsed = {case.recipe for case in cases(root, "cpu") if case.expectation.rehearse}
    assert {file.stem for file in set(root.rglob("*.yaml")) - rehearsed} == {"eval", "quickstart_eval"}


def test_a_slice_of_the_cpu_suite_passes(tmp_path):
    assert main(["suite", "cpu", "--only", "quickstart.rehearsal", "--out", str(tmp_path)]) == 0
    assert not ElementTree.parse(tmp_path / "junit.xml").findall(".//skipped")


DAPO = "dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp"
FAULTS = {  # the file, its text and the faulty one; the run, and the check that has to catch it without the baseline
    "the advantage's sign": (
        "objectives/advantages.py",
        "advantages[scored] = centred.float()",
        "advantages[scored] = -centred.float()",
        "quickstart",
        "gain of validation/accuracy",
    ),
    "a skipped refit": (
        "generation/engines/builtin/replica.py",
        "self.tensors[name].copy_(tensor.detach())",
        "vars(self).setdefault(name, None) or vars(self).update({name: [self.tensors[name].copy_(tensor.detach())]})",
        f"{DAPO}1",
        "train/logprob_drift",
    ),
    "the CP gradient's scale": (
        "training/backends/automodel/mesh.py",
        "self.stage_size // sizes.tp_size",
        "self.stage_size // sizes.tp_size // sizes.cp_size",
        f"{DAPO}4",
        f"train/grad_norm within 0.001 of {DAPO}1",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_its_one_place_in_the_source(fault):
    file, right, *_ = FAULTS[fault]
    assert (CHECKOUT / "nemo_rl" / file).read_text().count(right) == 1


@pytest.mark.nightly
@pytest.mark.parametrize("fault", FAULTS)
def test_the_cpu_suite_fails_on_a_copy_of_the_package_with_a_fault(tmp_path, fault):
    file, right, wrong, recipe, check = FAULTS[fault]
    for folder in ("nemo_rl", "examples"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    source = (path := tmp_path / "nemo_rl" / file).read_text()
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong))

    command = [
        sys.executable,
        "-m",
        "nemo_rl.cli.main",
        "suite",
        "cpu",
        "--only",
        f"{recipe}.rehearsal",
        "--out",
        "out",
    ]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}).returncode == 1
    runs, checks = zip(*failures(Path(tmp_path, "out")), strict=True)
    assert set(runs) == {f"{recipe}.rehearsal"}  # a twin that the fault does not reach passes
    assert any(check in name and "baseline" not in name for name in checks), checks
