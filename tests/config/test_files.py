import re

import pytest

from nemo_rl.config import files
from nemo_rl.config.loading import load_recipe
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.errors import UserError


def test_later_defaults_win_mappings_merge_and_lists_replace(write):
    write("bases/root.yaml", "a: {kept: 1, x: 1, y: 1, items: [1, 2]}")
    write("bases/first.yaml", "defaults: root.yaml\na: {x: 2, y: 2}")
    write("bases/second.yaml", "a: {y: 3}")
    path = write("recipes/r.yaml", "defaults: [../bases/first.yaml, ../bases/second.yaml]\na: {items: [9]}")
    assert files.read(path) == {"a": {"kept": 1, "x": 2, "y": 3, "items": [9]}}


def test_override_marker_replaces_a_mapping_whole_at_any_depth(write):
    write("base.yaml", "a: {b: {old: 1}, kept: 1}")
    write("middle.yaml", "defaults: base.yaml\na: {b: {_override_: true, new: 2}}\nc: {_override_: true}")
    path = write("r.yaml", "defaults: middle.yaml\na: {b: {more: 3}}")
    assert files.read(path) == {"a": {"b": {"new": 2, "more": 3}, "kept": 1}, "c": {}}


def test_a_base_reached_by_many_routes_is_read_once(write):
    write("0.yaml", "a: 1")
    for level in range(1, 30):
        path = write(f"{level}.yaml", f"defaults: [{level - 1}.yaml, {level - 1}.yaml]")
    assert files.read(path) == {"a": 1}


def test_a_cycle_of_defaults_is_named(write):
    write("b.yaml", "defaults: ./a.yaml")
    with pytest.raises(UserError, match=r"a\.yaml -> .*b\.yaml -> .*a\.yaml"):
        files.read(write("a.yaml", "defaults: b.yaml"))


def test_a_missing_base_names_the_file_that_asks_for_it(write):
    with pytest.raises(UserError, match=r"a\.yaml: `defaults` names .*gone\.yaml"):
        files.read(write("a.yaml", "defaults: gone.yaml"))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_editors_encodings_and_line_ends_read_alike(write, encoding, newline):
    text = "a:\n  name: café\n  lr: 1e-6\n  text: |\n    one\n    two\n".replace("\n", newline)
    assert files.read(write("a.yaml", text.encode(encoding))) == {
        "a": {"name": "café", "lr": 1e-6, "text": "one\ntwo\n"}
    }


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40))
BAD_FILES = {
    "tab": (b"a:\n\tb: 1\n", "a.yaml:2: the line is indented with a tab"),
    "duplicate key": (b"a:\n  b: 1\n  b: 2\n", "a.yaml:3: found duplicate key b"),
    "latin-1": ("a: 1\nb: café au lait\n".encode("latin-1"), "a.yaml:2: invalid"),
    "list": (b"- a\n", "a.yaml:1: a recipe is a mapping"),
    "bare text": (b"hello\n", "a.yaml:1: a recipe is a mapping"),
    "open quote": (b"a: 'x\nb: 1\n", "from line 1"),
    "open interpolation": (b"a: {b: '${c'}\n", "a.b has a malformed"),
    "python tag": (b"a: !!python/object/apply:os.getcwd []\n", "a.yaml:1: could not determine a constructor"),
    "defaults of Hydra's kind": (b"defaults: [{a: b}]\n", "write a path"),
    "alias bomb": (ALIAS_BOMB.encode(), "aliases expand to over 1 MiB"),
    "many nodes by aliases": ("".join(ALIAS_BOMB.splitlines(True)[:13]).encode(), "limit of 10000"),
    "long text by aliases": (b"a: &a " + b"x" * 200_000 + b"\nb: [" + b"*a, " * 2000 + b"]", "a.yaml:2: its aliases"),
    "merge keys": (MERGE_BOMB.encode(), "aliases expand to over 1 MiB"),
    "deep nesting": (b"a: " + b"[" * 40 + b"]" * 40, "more than 32 levels"),
    "endless nesting": (b"a: " + b"[" * 100_000, "a.yaml:1: "),
    "no-break space": ("a:\n  b:\xa01\n  c: 2\n".encode(), "a.yaml:2: the line has a no-break space"),
    "Markdown fence": (b"```yaml\na: 1\n```\n", "a.yaml:1: the line is a Markdown fence"),
    "too large": (b"#" * (files.MAX_BYTES + 1), "over 1 MiB"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(write, kind):
    content, message = BAD_FILES[kind]
    with pytest.raises(UserError, match=re.escape(message)):
        files.read(write("a.yaml", content))


def test_automodel_cfg_is_another_name_for_dtensor_cfg(write, load, problems):
    write("base.yaml", "policy: {dtensor_cfg: {tensor_parallel_size: 4, cpu_offload: true}}")
    own = """
    defaults: [model.yaml, base.yaml]
    policy:
      automodel_cfg: {tensor_parallel_size: 2, checkpoint: {save_consolidated: every}}
      train_micro_batch_size: ${mul:3, ${policy.automodel_cfg.tensor_parallel_size}}
      logprob_batch_size: ${oc.select:.automodel_cfg.context_parallel_size,1}
      optimizer: {kwargs: {automodel_cfg: 1}}
    """
    overrides = ["policy.automodel_cfg.context_parallel_size=5", "policy={automodel_cfg: {sequence_parallel: true}}"]
    recipe = load_recipe(write("own.yaml", own), overrides, GRPORecipe).recipe
    policy, cfg = recipe.policy, recipe.policy.dtensor_cfg
    assert (cfg.tensor_parallel_size, cfg.cpu_offload, cfg.sequence_parallel) == (2, True, True)
    assert (policy.train_micro_batch_size, policy.logprob_batch_size) == (6, 5)
    assert policy.optimizer.kwargs["automodel_cfg"] == 1 and recipe.checkpointing.save_consolidated
    both = "policy: {automodel_cfg: {cpu_offload: true}, dtensor_cfg: {cpu_offload: %s}}"
    assert load(yaml=both % "true").recipe.policy.dtensor_cfg.cpu_offload
    assert "are one section, and disagree" in problems(yaml=both % "false")[0]
