"""Names that users rely on. Adding to these lists is free; nothing may leave them after a release."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import nemo_rl
from nemo_rl.cli.main import parser
from nemo_rl.cluster.progress import tick
from nemo_rl.environments.interface import TrainerState
from nemo_rl.environments.interfaces import EnvironmentInterface, EnvironmentReturn
from nemo_rl.generation import engine
from nemo_rl.library.loop import Loop
from nemo_rl.library.samples import Samples, TokenValues

ROOT = Path(__file__).parents[1]
TRAINING = ["grpo", "ppo", "sft", "dpo", "rm", "distillation", "xtoken_off_policy_distillation", "vlm_sft", "vlm_grpo"]
WITH_RECIPE = [*TRAINING, "eval", "check", "verify"]


@pytest.mark.parametrize("name", WITH_RECIPE)
def test_a_command_takes_a_recipe_and_overrides(name):
    arguments = parser().parse_args([name, "--config", "r.yaml", "a.b=1", "~c"])
    assert (arguments.config, arguments.overrides) == ("r.yaml", ["a.b=1", "~c"])
    assert name in ("check", "verify") or f'main(["{name}"' in (ROOT / f"examples/run_{name}.py").read_text()


def test_the_other_flags():
    assert parser().parse_args(["verify", "--config", "r.yaml", "--layers", "2"]).layers == 2
    export = parser().parse_args(["export", "step_3", "out", "--merge"])
    assert (export.checkpoint, export.folder, export.merge) == (Path("step_3"), Path("out"), True)


def test_the_flags_of_serve():
    serve = parser().parse_args(["serve", "step_3", "a.b=1", "--host", "::1", "--port", "1", "--api-key-env", "KEY"])
    assert (serve.model, serve.overrides, serve.host, serve.port, serve.api_key_env) == (
        "step_3",
        ["a.b=1"],
        "::1",
        1,
        "KEY",
    )


def test_the_flags_of_sweep():
    flags = ["--seeds", "1", "2", "--metric", "train/loss", "--mode", "min", "--out", "o"]
    sweep = parser().parse_args(["sweep", "a.b=1,2", "--config", "r.yaml", *flags])
    assert (sweep.config, sweep.overrides, sweep.seeds) == ("r.yaml", ["a.b=1,2"], ["1", "2"])
    assert (sweep.metric, sweep.mode, sweep.out) == ("train/loss", "min", "o")


def test_the_flags_of_rehearsals_and_reports():
    assert all(parser().parse_args([name, "--config", "r.yaml", "--rehearse"]).rehearse for name in TRAINING)
    report = parser().parse_args(["report", "a", "b", "--output", "c.html"])
    assert (report.runs, report.output) == (["a", "b"], "c.html")
    assert parser().parse_args(["recipes"]).command == "recipes"
    assert parser().parse_args(["suite", "cpu"]).suite == "cpu"


def spelt(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature([parameter for parameter in bare if parameter.name != "self"]))


def test_the_python_api_is_as_the_docs_list_it():
    objects = "model=None, tokenizer=None, train_dataset=None, eval_dataset=None, reward=None, reward_weights=None"
    pinned = {
        "train": f"(config, *overrides, algorithm=None, {objects}, on_step=None)",
        "start": f"(config, *overrides, {objects}, on_step=None)",
        "evaluate": f"(config, *overrides, {objects}, on_step=None)",
        "sweep": "(config, *overrides, seeds=None, metric=None, mode=None, out=None)",
        "check": "(config, *overrides, gpu=None)",
        "export": "(checkpoint, folder, *, merge=False, precision=None)",
        "report": "(*runs, output='report.html')",
        "recipes": "()",
        "RunFolder": "(path)",
    }
    assert {name: spelt(getattr(nemo_rl, name)) for name in pinned} == pinned
    assert set(nemo_rl.__all__) == {*pinned, "UserError", "RunError"}
    assert {"metrics", "config", "model"} <= set(vars(nemo_rl.RunFolder))
    page = (ROOT / "docs/public-surface.md").read_text().replace('"', "'")
    assert [name for name, signature in pinned.items() if f"`{name}{signature}`" not in page] == []


def test_the_verbs_of_a_loop_are_as_the_docs_list_them():
    verbs = {
        "sample": "(prompts=None, *, n=None, greedy=False)",
        "score": "(samples)",
        "logprobs": "(samples, *, reference=False)",
        "train": "(samples, loss=None, **fields)",
        "refit": "()",
        "save": "(folder=None)",
        "log": "(**metrics)",
    }
    assert {name: spelt(getattr(Loop, name)) for name in verbs} == verbs
    listed = [f"loop.{name}{signature}" for name, signature in verbs.items()]
    for kind, form, names in [
        (Loop, "loop.{}", "run"),
        (Samples, "{}", "completions messages rows finish_reasons lengths groups"),
        (TokenValues, "handle.{}()", "sum fetch"),
        (TrainerState, "{}", "global_step max_steps epoch num_train_epochs"),
    ]:
        assert set(names.split()) <= set(vars(kind))
        listed += map(form.format, names.split())
    pages = (ROOT / "docs/library.md").read_text() + (ROOT / "docs/rewards.md").read_text()
    assert [name for name in listed if f"`{name}`" not in pages] == []


def test_the_python_names():
    assert list(inspect.signature(EnvironmentInterface.step).parameters) == ["self", "message_log_batch", "metadata"]
    fields = "observations metadata next_stop_strings rewards terminateds answers"
    assert EnvironmentReturn._fields == tuple(fields.split())
    assert not inspect.signature(tick).parameters


def test_what_an_engine_is_written_against():
    assert engine.Engine.__abstractmethods__ == {"add", "abort", "step", "load"}
    assert {"begin_refit", "end_refit", "sleep"} <= set(vars(engine.Engine))
    assert list(inspect.signature(engine.Staged.open).parameters) == ["self", "rank"]
    assert list(inspect.signature(engine.Output).parameters) == ["id", "token_ids", "logprobs", "done"]
    for kind, names in {
        engine.Job: "id prompt seed max_new_tokens sampling stop_token_ids ignore_eos stream version",
        engine.Launch: "folder overrides dtype device max_length sleeps options rank local_rank nodes rendezvous",
    }.items():
        assert set(names.split()) <= set(inspect.signature(kind).parameters)


# Every import that a release's docs or examples have shown.
IMPORTS = {
    "cli.main": "main",
    "cluster.node": "main",
    "cluster.progress": "tick",
    "environments.interface": "EnvironmentInterface EnvironmentReturn MessageLog",
    "environments.interfaces": "EnvironmentInterface EnvironmentReturn",
    "environments.sandboxes.interface": "Outcome Sandbox",
    "generation.engine": "Engine Job Launch Output Staged",
    "generation.interface": "Request Sampling",
    "generation.registry": "build_generator",
    "backend": "Backend DeviceMicroBatch Forward InitialWeights Mesh ModelSpec ParallelDims PolicyConfig Rank Snapshot "
    "TensorKind TrainingWorker build_optimizer build_scheduler fill local read_scalars read_tensors skeleton "
    "Engine Job Launch Output Picture Staged",
}


@pytest.mark.parametrize("path", IMPORTS)
def test_an_import_that_was_shown_still_works_and_is_listed(path):
    module = importlib.import_module(f"nemo_rl.{path}")
    assert [name for name in IMPORTS[path].split() if not hasattr(module, name)] == []
    assert f"`nemo_rl.{path}`" in (ROOT / "docs/public-surface.md").read_text()


def documented_keys():
    """From the reference, which is generated from the schema; another test keeps it so."""
    keys = set()
    for section in (ROOT / "docs/config-reference.md").read_text().split("\n## ")[1:]:
        prefix = [f"{name}." for name in re.findall(r"^`([^`]+)`", section)]
        keys |= {"".join([*prefix, name]) for name in re.findall(r"^\| `([^`]+)`", section, re.MULTILINE)}
    return keys


def test_no_recipe_key_or_environment_variable_has_gone():
    assert set((ROOT / "tests/public_keys.txt").read_text().split()) <= documented_keys()


@pytest.mark.parametrize("page", ["README.md", *(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))])
def test_links_and_recipes_named_in_the_docs_exist(page):
    text = (ROOT / page).read_text()
    links = [(ROOT / page).parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    files = [ROOT / name for name in re.findall(r"\b(?:examples|tools|benchmarks)/[\w/]+\.(?:py|yaml)", text)]
    assert [path for path in links + files if not path.exists()] == []
