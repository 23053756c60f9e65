import json
import os
import re

import numpy as np
import pytest

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data import sources
from nemo_rl.data.check import describe, missing_files
from nemo_rl.data.examples import Dropped, Prompt
from nemo_rl.errors import UserError


def numbered(count, start=0):
    return [{"input": f"Q{index}", "output": index} for index in range(start, start + count)]


def answers(dataset, limit=None):
    return [int(prompt.columns["ground_truth"]) for prompt in dataset.usable(limit)]


def test_a_prompt_carries_its_ids_columns_and_place(load, write, tokenizer):
    path = write('\n{"input": "Q", "output": 2.50, "level": 3}\n')
    splits = load({"data_path": path, "dataset_name": "ResponseDataset"}, "prompt")
    ids = tokenizer.encode("<bos>u:Q<eos>a:")
    columns = {"input": "Q", "output": 2.5, "level": 3, "ground_truth": "2.50"}
    assert splits.train[0] == Prompt(ids, [{"role": "user", "content": "Q"}], columns, "math", f"{path}:2")
    assert (splits.validation, splits.env_names) == ({}, {"math"})


def test_a_prompt_must_leave_room_to_generate(load, caplog):
    rows = [{"input": "Q" * size} for size in (3, 4)]  # 9 and 10 tokens
    dataset = load(rows, "prompt", length=10).train
    assert [type(dataset[index]) for index in range(2)] == [Prompt, Dropped]
    assert "rows.jsonl:2: the prompt leaves no room to generate" in caplog.text
    assert "it has 10 tokens; raise policy.max_total_sequence_length=10" in caplog.text
    assert "raise data.max_input_seq_length=9" in load(rows, "prompt", max_input_seq_length=9).train[1].detail
    with pytest.raises(UserError, match=r"none of the 2 rows.*rows.jsonl:1: the prompt leaves no room"):
        load(rows, "prompt", length=9)


@pytest.mark.parametrize(("size", "count"), [(7, 7), (0.07, 7), (0.001, 1)])
def test_held_out_rows_are_not_trained_on_and_follow_the_seed(load, write, size, count):
    train = {"data_path": write(numbered(100)), "split_validation_size": size, "repeat": 2}
    splits = load(train, "prompt")
    held_out = answers(splits.validation["default"])
    assert len(held_out) == count
    assert sorted(answers(splits.train)) == sorted(2 * list(set(range(100)) - set(held_out)))
    assert answers(load(train | {"seed": 0}, "prompt", seed=5).validation["default"]) == held_out
    assert answers(load(train, "prompt", seed=5).validation["default"]) != held_out


def test_rows_that_all_differ_are_drawn_one_by_one(load, write):
    splits = load({"data_path": write(numbered(100)), "split_validation_size": 9}, "prompt", seed=3)
    assert answers(splits.validation["default"]) == np.random.default_rng(3).choice(100, 9, replace=False).tolist()


@pytest.mark.parametrize("kind", ["prompt", "conversation", "pair"])
def test_the_rows_of_one_prompt_stay_on_one_side(load, write, caplog, kind):
    rows = [{"id": n, "prompt": f"Q {n % 20}" + " " * (n % 3), "chosen": f"A{n}", "rejected": "B"} for n in range(200)]
    splits = load({"data_path": write(rows), "split_validation_size": 0.125}, kind)
    kept, held = (dataset.parts[0].rows.tolist() for dataset in (splits.train, splits.validation["default"]))
    assert sorted(kept + held) == list(range(200))
    assert len({n % 20 for n in held[:3]}) == 3 and not {n % 20 for n in held} & {n % 20 for n in kept}
    assert "holds out 3 prompt(s) in 30 row(s)" in caplog.text and "trains on" not in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_a_prompt_that_fills_most_rows_is_trained_on(load, write, seed):
    rows = numbered(1) * 90 + numbered(10, 1)
    held_out = answers(
        load({"data_path": write(rows), "split_validation_size": 5}, "prompt", seed=seed).validation["default"]
    )
    assert len(held_out) == 5 and 0 not in held_out


def test_a_validation_prompt_that_is_trained_on_is_reported(load, write, caplog):
    chats = [
        {"messages": [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "?"}]} for n in (9, 3, 4)
    ]
    load(numbered(3), validation={"data_path": write(chats, "v.jsonl")})
    assert not caplog.text
    load(numbered(5), validation={"data_path": write(chats, "v.jsonl")})
    assert re.search(
        r"2 of the 3 validation rows of data.validation .*v.jsonl:2 has that of \S*rows.jsonl:4", caplog.text
    )
    load([{"data_path": write(numbered(9)), "split_validation_size": 2}, {"data_path": write(numbered(9), "b.jsonl")}])
    assert "2 of the 2 validation rows of data.train.0 have a prompt that data.train.1 trains on" in caplog.text
    load({"data_path": write(numbered(1) * 9), "split_validation_size": 4})
    assert "4 of the 4 validation rows of data.train have a prompt that data.train trains on" in caplog.text


def test_holding_out_everything_is_refused(load, write):
    with pytest.raises(UserError, match="split_validation_size=3 leaves none of the 3 rows"):
        load({"data_path": write(numbered(3)), "split_validation_size": 3})


def test_a_mix_keeps_each_sets_environment(load, write):
    train = [{"data_path": write(numbered(5)), "env_name": "mine", "max_samples": 2}, {"dataset_name": "arithmetic"}]
    splits = load(train, "prompt")
    assert [splits.train[index].env_name for index in (0, 1, 2, 401)] == ["mine", "mine", "arithmetic", "arithmetic"]
    assert (len(splits.train), splits.env_names) == (402, {"mine", "arithmetic"})


def test_validation_sets_are_grouped_by_name_and_a_limit_draws_on_every_part(load, write):
    validation = [
        {"data_path": write(numbered(3, 10), "a.jsonl")},
        {"data_path": write(numbered(3, 20), "b.jsonl")},
        {"data_path": write(numbered(1, 30), "c.jsonl"), "name": "hard", "repeat": 2},
    ]
    sets = load(numbered(2), "prompt", validation=validation).validation
    assert {name: answers(dataset, 4) for name, dataset in sets.items()} == {
        "default": [10, 20, 11, 21],
        "hard": [30, 30],
    }


def test_a_limit_is_announced(load, caplog):
    caplog.set_level("INFO", "nemo_rl")
    dataset = load(numbered(5), "prompt").train
    assert len(dataset.usable(5)) == 5 and "Using" not in caplog.text
    assert len(dataset.usable(3)) == 3 and "Using 3 of 5 rows" in caplog.text


@pytest.mark.parametrize(
    ("envs", "keys", "expected"),
    [
        (["mine", "mine"], {}, "mine"),
        (["mine"], {"env_name": "other"}, "other"),
        (["mine"], {"dataset_name": "gsm8k"}, "math"),
        (["mine", "other"], {}, "math"),
    ],
)
def test_validation_takes_the_environment_that_training_agrees_on(load, write, caplog, envs, keys, expected):
    train = [{"data_path": write(numbered(2)), "env_name": env} for env in envs]
    splits = load(train, "prompt", validation={"data_path": write(numbered(2), "v.jsonl"), **keys})
    assert splits.validation["default"][0].env_name == expected
    assert ("so `math` scores data.validation" in caplog.text) == (len(set(envs)) > 1)


@pytest.mark.parametrize("value", [5, [1, 2], {"a": 1}, True, "Add.\n#### 5"])
def test_a_ground_truth_column_stays_as_it_is_in_the_file(load, value):
    found = load([{"question": "Q", "ground_truth": value}], "prompt").train[0].columns
    assert found == {"question": "Q", "ground_truth": value} and type(found["ground_truth"]) is type(value)


def test_only_built_in_environments_need_answers(load, write):
    rows = [{"input": "Q", "output": value} for value in ("4", None, "")]
    splits = load(rows, "prompt", own_rewards={"math": []})
    assert [prompt.columns["ground_truth"] for prompt in splits.train.usable()] == ["4", None, None]
    with pytest.raises(UserError, match=r"rows.jsonl:2: the row has no value"):
        load(rows, "prompt")
    path = write([{"prompt": "Q"}])
    assert load({"data_path": path}, "prompt").unanswered == [("data.train", "math", f"{path}:1")]
    assert load(numbered(2), "prompt").unanswered == []


def test_bad_rows_of_training_and_validation_are_both_reported(load, write):
    rows = [*numbered(1), {"input": "Q"}]
    with pytest.raises(UserError, match=r"rows.jsonl:2: .*\n.*v.jsonl:2: "):
        load(rows, validation={"data_path": write(rows, "v.jsonl")})


def test_default_fills_only_what_is_left_out_also_in_a_saved_config():
    data = DataConfig(
        train=[{"prompt_file": None}, {}],
        validation={"env_name": "own"},
        default={"prompt_file": "p.txt", "env_name": "shared", "split_validation_size": 5},
    )
    for config in (data, DataConfig(**json.loads(data.model_dump_json()))):
        found = [(c.prompt_file, c.env_name, c.split_validation_size) for c in (*config.train, config.validation)]
        assert found == [(None, "shared", 5), ("p.txt", "shared", 5), ("p.txt", "own", 0)]


def test_a_users_function_can_supply_the_rows(load, write):
    plugin = write("def rows():\n    yield {'input': 'Q', 'output': 7}\ndef broken():\n    return 1 / 0\n", "mine.py")
    assert answers(load({"dataset_name": f"{plugin}:rows"}, "prompt").train) == [7]
    with pytest.raises(UserError, match=r"ZeroDivisionError.*mine.py:4"):
        load({"dataset_name": f"{plugin}:broken"}, "prompt")


def test_beyond_the_rows_checked_at_load_a_bad_one_is_still_named(load, monkeypatch, caplog):
    monkeypatch.setattr(sources, "CHECKED_ROWS", 100)
    dataset = load([*numbered(199), {"input": "Q"}], "prompt").train
    assert "one in 2 is checked now" in caplog.text
    with pytest.raises(UserError, match=r"rows.jsonl:200: "):
        dataset[199]


def test_a_file_overwritten_during_a_run_is_blamed_as_such(load, write):
    path = write(numbered(20))
    dataset = load({"data_path": path}, "prompt").train
    write(numbered(2))
    os.utime(path, (0, 0))
    with pytest.raises(UserError, match=r"rows.jsonl:20: the file has been overwritten"):
        dataset[19]


def test_check_lists_every_missing_file(write):
    train = {"data_path": "none.jsonl", "prompt_file": "none.txt", "system_prompt_file": "nor.txt"}
    problems = missing_files(DataConfig(train=train, validation=[{"dataset_name": "gsm8k"}, {}]))
    assert [problem.replace("=", " ").split()[0] for problem in problems] == [
        "data.train.data_path",
        "data.train.prompt_file",
        "data.train.system_prompt_file",
        "data.validation.1",
    ]
    assert missing_files(DataConfig(train={"data_path": write(numbered(1))})) == []


def test_check_shows_trained_tokens_lengths_and_losses(load, write, tokenizer):
    path = write(
        [{"input": "Q", "output": "A\n"}, {"input": "Q", "output": "ABCDEFG"}, {"input": "Q" * 9, "output": "A"}]
    )
    assert describe(load({"data_path": path}, length=12).train, tokenizer, samples=1) == [
        f"{path}, 3 rows (prompt/completion: prompt in `input`, answer in `output`)",
        f"{path}:1 (trained tokens in ⟦ ⟧):",
        "  <bos>u:Q<eos>a:⟦A\\n<eos>⟧",
        "Tokens, over all 3 rows: min 10, median 10, 95% 12, max 12",
        "Trained tokens: min 3, median 3, 95% 5, max 5",
        "Of all 3 rows, 1 cut and 1 dropped",
        f"  1 like {path}:3: no trained token is left once it is cut (raise policy.max_total_sequence_length=12)",
    ]


def test_check_says_when_it_looks_at_a_sample(load, tokenizer):
    assert "Of 10 evenly spaced rows, 0 cut and 0 dropped" in describe(
        load(numbered(50), "prompt").train, tokenizer, rows=10
    )


@pytest.mark.parametrize(
    ("name", "kinds", "rows", "keys"),
    [
        ("gsm8k", "prompt conversation", 7473, {}),
        ("gsm8k/test.jsonl", "prompt conversation", 1000, {}),
        ("gsm8k/graded_solutions.jsonl", "prompt conversation", 500, {}),
        ("math500/test.jsonl", "prompt conversation", 400, {}),
        ("countdown/train.jsonl", "prompt", 245, {}),
        ("code/mbpp.jsonl", "prompt conversation", 974, {"input_key": "text", "output_key": "code"}),
        ("code/apps.jsonl", "prompt conversation", 5, {}),
        ("preference/politeness.json", "prompt conversation pair", 1000, {}),
        ("preference/hh_helpful.jsonl", "prompt conversation pair", 100, {}),
        ("preference/sharegpt_dpo.json", "prompt conversation pair", 100, {}),
        ("preference/openai_dpo.jsonl", "prompt conversation pair", 100, {}),
        ("sft/dolly.jsonl", "prompt conversation", 100, {}),
        ("sft/sharegpt_tools.json", "prompt conversation", 100, {}),
        ("sft/openai_tools.jsonl", "prompt conversation", 86, {}),
    ],
)
def test_public_files_load_by_their_path(public_data, load, read, name, kinds, rows, keys):
    for kind in kinds.split():
        found = read(public_data / name, kind, **keys)
        ties = {"preference/politeness.json": 6, "preference/hh_helpful.jsonl": 1}.get(name, 0) if kind == "pair" else 0
        assert [row for row in found if not isinstance(row, tuple)] == ["the two replies are the same"] * ties
        assert len(found) == rows
        dataset = load({"data_path": str(public_data / name), **keys}, kind, length=100_000).train
        first = [index for index, row in enumerate(found[:30]) if isinstance(row, tuple)]
        assert not [example for index in first if isinstance(example := dataset[index], Dropped)]
