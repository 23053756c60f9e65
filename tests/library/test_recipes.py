"""How the objects that are passed change a recipe, and the rows that a dataset in memory gives. Nothing is trained."""

import io

import datasets
import numpy
import pandas
import pytest
from PIL import Image

import nemo_rl
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.config.schema.recipe import GRPORecipe, SFTRecipe
from nemo_rl.data.readers.files import read_file
from nemo_rl.data.readers.in_memory import PassedRows
from nemo_rl.library.inputs import PassedObjects
from tests.library.runs import ROWS, letters

CHATS = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "name": "x"}], "level": 1},
    {"messages": [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}], "level": None},
]


def recipe(config, kind=GRPORecipe, **objects):
    with PassedObjects(**{"model": "name"} | objects).in_recipe(config, [], kind) as loaded:
        return loaded.recipe


def test_every_kind_of_dataset_gives_the_same_rows_and_the_same_name():
    dataset = datasets.Dataset.from_list(CHATS)
    as_numpy = [{"messages": tuple(CHATS[0]["messages"]), "level": numpy.int64(1)}, CHATS[1]]
    backwards = datasets.Dataset.from_list(CHATS[::-1]).select([1, 0]).with_format("numpy")
    frame = pandas.DataFrame(CHATS, index=[7, 3]).astype({"level": "Int64"})
    transformed = datasets.Dataset.from_dict({"n": [0, 1]}).with_transform(
        lambda batch: {name: [CHATS[n][name] for n in batch["n"]] for name in CHATS[0]}
    )
    passed = [PassedRows("data", own) for own in (CHATS, dataset, as_numpy, backwards, frame, transformed)]
    assert [[rows[0], rows[1]] for rows in passed] == [CHATS] * len(passed)
    assert len({rows.__name__ for rows in passed}) == 1
    assert PassedRows("data", dataset.to_pandas())[1] == CHATS[1]
    assert PassedRows("data", [CHATS[0], CHATS[1] | {"level": 2}]).__name__ != passed[0].__name__


def test_a_datasets_images_are_those_of_its_parquet_file(tmp_path):
    Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "JPEG")
    dataset = datasets.Dataset.from_dict({"image": [file.getvalue()]}).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "rows.parquet")
    stored = read_file(tmp_path / "rows.parquet", encoding=None, headers=set())
    assert PassedRows("data", dataset)[0] == stored[0] == {"image": {"bytes": file.getvalue()}}


def test_an_object_replaces_its_keys_and_leaves_those_that_say_how_to_read_it():
    data = {"train": {"dataset_name": "gsm8k", "split": "test", "input_key": "q", "env_name": "math"}}
    given = {"data": data, "env": {"math": {"num_workers": 8}}, "policy": {"model_name": "other"}}
    found = recipe(given, train_dataset=ROWS, eval_dataset={"easy": ROWS[:2], "hard": "hard.jsonl"}, reward=letters)
    train, (easy, hard) = found.data.train, found.data.validation
    assert (found.policy.model_name, train.split, train.input_key) == ("name", None, "q")
    assert (easy.name, hard.name, hard.data_path) == ("easy", "hard", "hard.jsonl")
    assert {train.env_name, easy.env_name, hard.env_name} == {"reward"} and found.env["reward"].runs_in_driver


def test_a_reward_goes_into_the_recipes_own_environment():
    mine = {"reward_function": "old.py:reward", "reward_input": "text", "num_workers": 2}
    found = recipe({"env": {"mine": mine}, "data": {"default": {"env_name": "mine"}}}, reward=letters)
    assert list(found.env) == ["mine"] and found.env["mine"].reward_function == "<object>:letters"
    assert found.env["mine"].input_form == "text" and not found.env["mine"].runs_in_driver


def test_a_list_of_rewards_gets_a_name_for_each():
    rewards = [lambda: 0, lambda: 1, "math", "mine.py:brief", "org/judge-1B"]
    parts = recipe({}, reward=rewards).env["reward"].reward_functions
    assert [part.name for part in parts] == ["lambda", "lambda_2", "math", "brief", "judge-1B"]
    assert (parts[3].reward_input, parts[4].model_name) == ("auto", "org/judge-1B")


def test_an_evaluation_holds_rows_out_of_a_training_set_only():
    assert recipe("quickstart_eval", EvalRecipe, train_dataset=ROWS).data.split_validation_size == 64
    both = recipe("quickstart_eval", EvalRecipe, train_dataset=ROWS, eval_dataset=ROWS[:2], reward=letters).data
    assert (both.split_validation_size, both.env_name) == (0, "reward") and "eval_dataset" in both.dataset_name


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"train_dataset": {"train": ROWS, "test": ROWS}}, "train_dataset is a dict of train, test; pass one split"),
        ({"eval_dataset": {"prompt": ["a"]}}, "from_dict"),
        ({"train_dataset": iter(ROWS)}, "cannot be counted"),
        ({"reward": 1}, "reward holds a int"),
        ({"reward": [letters], "reward_weights": [1, 2]}, r"1 item\(s\) and 2 weight"),
        ({"reward_weights": [1]}, "there is none"),
        ({"reward": letters, "kind": SFTRecipe}, "`sft` scores nothing"),
        ({"model": object()}, "model is a object; pass a model of transformers"),
        ({"tokenizer": object()}, "tokenizer is a object"),
    ],
)
def test_an_object_of_the_wrong_kind_is_refused(objects, message):
    with pytest.raises(nemo_rl.UserError, match=message):
        recipe({}, **objects)


def test_a_callback_that_could_not_be_called_is_refused_at_once():
    with pytest.raises(nemo_rl.UserError, match=r"called with \(step, metrics\)"):
        nemo_rl.train({}, on_step=lambda metrics: None)
