"""Eval recipes, which have a shape of their own."""

from pathlib import Path

import pytest

from nemo_rl.config.loading import ConfigError, load_recipe
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.errors import UserError
from nemo_rl.models.loading import load_config

IN_NEMO_RLS_STYLE = """
eval: {metric: pass@k, num_tests_per_prompt: 1, seed: 42, k_value: 1, save_path: null}
generation:
  backend: vllm
  max_new_tokens: ${generation.vllm_cfg.max_model_len}
  temperature: 0.0
  top_p: 1.0
  top_k: -1
  val_temperature: ${.temperature}
  val_top_k: ${.top_k}
  num_prompts_per_step: -1
  model_name: tiny
  stop_token_ids: null
  vllm_cfg: {async_engine: false, precision: bfloat16, tensor_parallel_size: 1, max_model_len: 3072}
  colocated: {enabled: true, resources: {gpus_per_node: null, num_nodes: null}}
tokenizer: {name: "${generation.model_name}", chat_template: default, chat_template_kwargs: null}
data:
  max_input_seq_length: ${generation.vllm_cfg.max_model_len}
  prompt_file: null
  dataset_name: AIME2024
  processor: math_hf_data_processor
  repeat: 1
  num_workers: 1
env: {math: {num_workers: 3}, vlm: {reward_functions: [{name: format}]}}
cluster: {gpus_per_node: 1, num_nodes: 1}
"""


@pytest.fixture
def load(write):
    path = write("eval.yaml", IN_NEMO_RLS_STYLE)
    return lambda *overrides: load_recipe(path, ["generation.backend=builtin", *overrides], EvalRecipe)


def test_nemo_rls_recipe_keeps_its_length_and_precision_on_the_built_in_engine(load):
    loaded = load()
    policy = loaded.recipe.as_policy()
    assert (policy.max_total_sequence_length, policy.generation.max_new_tokens) == (3072, 3072)
    assert (policy.precision, policy.generation.top_k) == ("bfloat16", None)
    assert {name: env.num_workers for name, env in loaded.recipe.env.items()} == {"math": 3}
    assert loaded.hints == ["generation.vllm_cfg.async_engine", "data.num_workers"]


def test_the_environment_that_a_named_set_defaults_to_keeps_its_settings(load):
    assert load("data.dataset_name=MBPP", "env.code.timeout_seconds=3").recipe.env["code"].timeout_seconds == 3


def test_the_keys_outside_vllm_cfg_win(load):
    policy = load("generation.max_total_sequence_length=99", "generation.precision=float32").recipe.as_policy()
    assert (policy.max_total_sequence_length, policy.precision) == (99, "float32")


def test_nemo_rls_way_to_name_a_local_file_is_read(load):
    recipe = load("data={dataset_name:a.csv,file_format:csv,problem_key:Q,solution_key:A}").recipe
    rows = recipe.data.as_training_data().validation
    assert (rows.dataset_name, rows.data_path, rows.input_key, rows.output_key) == (None, "a.csv", "Q", "A")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generation.backend=dynamo", "not built; use auto, builtin, vllm"),
        ("eval.metric=cons@k", "override with eval.metric=pass@k"),
        ("generation.colocated.enabled=false", "override with generation.colocated.enabled=true"),
        ("generation.val_temperature=0.5", "disagrees with generation.temperature=0.0"),
        ("generation.vllm_cfg.max_model_length=9", "did you mean generation.vllm_cfg.max_model_len?"),
        ("eval.k=2", "eval.k is not a known key"),
        ("data.split_validation_size=1.5", "a whole number of rows"),
        ("policy.model_name=other", "name the model in generation.model_name"),
        ("grpo.seed=1", "`grpo` is another algorithm's section"),
    ],
)
def test_one_mistake_gives_one_message(load, override, message):
    with pytest.raises(ConfigError) as caught:
        load(override)
    [problem] = caught.value.problems
    assert message in problem


@pytest.mark.parametrize(("name", "dataset"), [("eval", "gsm8k"), ("quickstart_eval", "arithmetic")])
def test_the_bundled_recipes_load(name, dataset):
    path = Path(__file__).parents[2] / "examples" / "configs" / f"{name}.yaml"
    assert load_recipe(path, [], EvalRecipe).recipe.data.dataset_name == dataset


def test_a_message_names_the_key_of_the_eval_recipe_and_leaves_the_users_text_alone(tmp_path):
    folder = tmp_path / "my policy.tokenizer.old"
    folder.mkdir()
    with pytest.raises(UserError) as caught:
        load_config(EvalRecipe.model_validate({"generation": {"model_name": str(folder)}}).as_policy())
    assert str(caught.value).startswith(f"generation.model_name={folder} has no config.json")
