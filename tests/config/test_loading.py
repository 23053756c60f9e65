import functools
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_rl.config import fields, interpolation, keys
from nemo_rl.config.loading import SCHEMAS, ConfigError, algorithm_of, command_of, load_recipe
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.config.validation import RecipeValidator


def value_at(recipe, key):
    return functools.reduce(getattr, key.split("."), recipe)


def test_only_written_keys_count_as_set(load):
    recipe = load("policy.generation.top_k=5", yaml="data: {train: {data_path: a}, validation: '${.train}'}").recipe
    assert recipe.policy.generation.model_fields_set == {"top_k"}
    assert "prompt_file" not in recipe.data.model_dump(exclude_unset=True)["validation"]


def test_interpolations_see_overrides_and_schema_defaults(load):
    yaml = """
    policy:
      train_global_batch_size: ${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}
      logprob_batch_size: ${max:${add:1,2},${div:8,2}}
      generation: {max_new_tokens: "${..max_total_sequence_length}"}
    """
    policy = load("grpo.num_prompts_per_step=3", yaml=yaml).recipe.policy
    assert (policy.train_global_batch_size, policy.logprob_batch_size) == (48, 4)
    assert policy.generation.max_new_tokens == 2048


def chain(first, link, lines=10):
    """A recipe in which each of `lines` keys is `link`, with `@` for the name of the next."""
    keys = [f"a{n}: {link.replace('@', f'policy.hf_config_overrides.a{n + 1}')}" for n in range(lines)]
    return "policy:\n  hf_config_overrides:\n" + "".join(f"    {line}\n" for line in [*keys, f"a{lines}: {first}"])


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        (chain("text", "${@}" * 10), "expand to over 10,000 values or 4 MiB"),
        (chain("text", "${@}${@}", lines=25), "expand to over"),
        (chain("text", "${oc.select:@}" * 10), "expand to over"),
        (chain("[]", "[" + "'${@}', " * 10 + "]"), "expand to over"),
        (chain("9", "${mul:" + "${@}," * 9 + "${@}}"), "which is the limit"),
    ],
    ids=["text", "doubling", "selected", "lists", "products"],
)
def test_interpolations_that_multiply_are_refused_at_a_limit(problems, yaml, message):
    assert all(message in problem for problem in problems(yaml=yaml))


def test_each_interpolation_is_resolved_once(load, monkeypatch):
    calls = []
    monkeypatch.setitem(interpolation._RESOLVERS, "add", lambda a, b: calls.append(1) or a + b)
    overrides = load(yaml=chain("1", "${add:${@},${@}}", lines=20)).recipe.policy.hf_config_overrides
    assert overrides["a0"] == 2**20 and len(calls) == 20


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("policy.generation.top_k=-1", "policy.generation.top_k", None),
        ("policy.generation.top_k=0", "policy.generation.top_k", None),
        ("policy.max_grad_norm=0", "policy.max_grad_norm", None),
        ("policy.optimizer=null", "policy.optimizer.name", "torch.optim.AdamW"),
        ("policy.hf_config_overrides=null", "policy.hf_config_overrides", {}),
        ("grpo.max_num_steps=1e3", "grpo.max_num_steps", 1000),
        ("policy.optimizer.kwargs={lr:'1e-6',mode:e5}", "policy.optimizer.kwargs", {"lr": 1e-6, "mode": "e5"}),
        ("policy.hf_config_overrides={tag:'1e3'}", "policy.hf_config_overrides", {"tag": "1e3"}),
    ],
)
def test_common_spellings_are_accepted(load, override, key, expected):
    assert value_at(load(override).recipe, key) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.seed=true", "grpo.seed=true should be a number"),
        ("policy.generation.top_k=false", "policy.generation.top_k=false should be a number"),
        ("policy.generation.stop_token_ids=[1,true]", "stop_token_ids.1=true should be a number"),
        ("grpo.max_num_epochs=0", "grpo.max_num_epochs=0: use 1 or more, or -1"),
        ("grpo.max_num_epochs=-2", "grpo.max_num_epochs=-2: use 1 or more, or -1"),
        ("grpo.max_num_steps=-2", "greater than or equal to -1"),
        ("learning_rate=1e-5", "did you mean policy.optimizer.kwargs.lr?"),
        ("grpo.beta=0.1", "did you mean loss_fn.reference_policy_kl_penalty?"),
        ("num_generations=4", "did you mean grpo.num_generations_per_prompt?"),
        ("policy.max_steps=4", "did you mean grpo.max_num_steps?"),
        ("grpo.seed=1.5", "grpo.seed=1.5 should be a valid integer"),
        ("policy.generation.temperature=nan", "temperature=NaN should be a finite number"),
        ("policy.generation.top_p=2", "top_p=2 should be less than or equal to 1"),
        ("policy.precision=float16", "policy.precision=float16 is not supported; override with policy.precision=auto"),
        ("logger.log_dir=7", "put it in quotes"),
        ("cluster=2", "cluster=2 should be a mapping"),
        ("policy.scheduler=[{kwargs:{}}]", "policy.scheduler.0.name is missing"),
        ("policy.scheduler=[{name:a,kwarg:{}}]", "did you mean policy.scheduler.kwargs?"),
        ("grpo.seed=${nowhere}", "'nowhere' not found"),
        ("grpo.seed=${grpo.seed}", "cannot be resolved"),
        ("grpo.seed=${mul:ab,2}", "mul takes two or more numbers"),
        ("grpo.seed=${div:1,0}", "division by zero"),
        ("policy.tokenizer.name=???", "give it a value"),
        ("sft.seed=1", "`sft` is another algorithm's section"),
        ("~policy", "policy.model_name is missing"),
    ],
)
def test_one_mistake_gives_one_message(problems, override, message):
    [problem] = problems(override)
    assert message in problem


def test_each_of_trls_names_points_to_a_key_that_exists():
    known = {key for schema in SCHEMAS.values() for key, _ in fields.walk(schema)}
    suggested = {key.format(algorithm="sft") for found in keys.TRL_NAMES.values() for key in found}
    assert {key.partition(".kwargs.")[0] for key in suggested} <= known


def test_all_problems_come_at_once_beside_the_sound_part_of_the_recipe(load):
    overrides = ["oops", "grpo.sed=1", "grpo.val_period=${x}", "policy.generation.top_p=2", "logger.swanlab_enabled=1"]
    with pytest.raises(ConfigError) as caught:
        load(*overrides, "grpo.seed=7", "policy.generation.top_k=5")
    assert len(caught.value.problems) == len(overrides)
    assert all(override.split("=")[0] in str(caught.value) for override in overrides)
    partial = caught.value.partial
    assert (partial.grpo.seed, partial.policy.generation.top_k, partial.policy.generation.top_p) == (7, 5, 1.0)


def test_there_is_no_partial_recipe_without_a_model(load):
    with pytest.raises(ConfigError) as caught:
        load("~policy.model_name")
    assert caught.value.partial is None


@pytest.mark.parametrize("text", ["1e3", "no", "null", "007", "${a}", "a\\${b}", "$${c}\\", "{{ x }}\n é"])
def test_the_resolved_recipe_loads_to_the_same_recipe(load, write, monkeypatch, text):
    monkeypatch.setenv("TEMPLATE", text)
    first = load(
        "policy.tokenizer.chat_template=${oc.env:TEMPLATE}",
        "policy.optimizer.kwargs.lr=1e-6",
        "policy.generation.max_new_tokens=${policy.max_total_sequence_length}",
    )
    monkeypatch.delenv("TEMPLATE")
    again = load_recipe(write("elsewhere/config.yaml", first.to_yaml().encode()), [], GRPORecipe)
    assert again.recipe.policy.tokenizer.chat_template == text
    assert again.recipe.model_dump(exclude_unset=True) == first.recipe.model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    ("yaml", "overrides", "expected"),
    [("policy: {}", [], "grpo"), ("dpo: {}", [], "dpo"), ("sft:", [], "sft"), ("rm: {}", ["~rm", "sft.seed=1"], "sft")],
)
def test_the_sections_tell_the_algorithm(write, yaml, overrides, expected):
    assert algorithm_of(write("a.yaml", yaml), overrides) == expected


@pytest.mark.parametrize(
    ("yaml", "message"),
    [("{sft: {}, dpo: {}}", "sft and dpo"), ("eval: {}", "trains nothing")],
)
def test_a_recipe_without_one_built_training_algorithm_is_refused(write, yaml, message):
    with pytest.raises(ConfigError, match=message):
        algorithm_of(write("a.yaml", yaml))


@pytest.mark.parametrize(
    ("yaml", "expected"), [("eval: {}", "eval"), ("generation: {}", "eval"), ("{generation: {}, policy: {}}", "grpo")]
)
def test_an_eval_recipe_is_told_by_its_section_or_its_shape(write, yaml, expected):
    assert command_of(write("a.yaml", yaml)) == expected


KEYS = [
    (schema, model, key.replace("<name>", "math"))
    for schema, model, rules in ((GRPORecipe, "policy", keys.RULES), (EvalRecipe, "generation", keys.EVAL_RULES))
    for key in [*dict(fields.walk(schema)), *rules]
]
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 2, 0.5, float("inf"), "", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "enabled", 1]), inner),
    max_leaves=4,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.too_slow])
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_at_any_key_gives_a_recipe_or_a_problem(case, value):
    schema, model, key = case
    tree = {model: {"model_name": "tiny"}}
    *sections, name = key.split(".")
    functools.reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    problems = {}
    assert RecipeValidator(tree, schema, problems).recipe or problems


def test_loading_imports_neither_torch_nor_ray():
    code = "import sys, nemo_rl.config.loading; print(*{'torch', 'ray', 'transformers'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.strip() == ""
