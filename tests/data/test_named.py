"""Each named set, on a row written in the layout that its documentation gives."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.formats.named import SETS, find_set
from nemo_rl.data.sources import Source
from nemo_rl.errors import UserError

Q, A, B = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}, {"role": "assistant", "content": "B"}
PAIR = ("u:Q", "a:A", "a:B")
VERL = {"prompt": [Q], "reward_model": {"ground_truth": "34"}, "data_source": "math"}
HELPSTEER = {"context": [Q], "response1": "B", "response2": "A", "overall_preference": 2}
SAFE = {"prompt": "Q", "response_0": "B", "response_1": "A", "better_response_id": 1, "safer_response_id": 0}
SHEPHERD = {
    "input": "Q Step 1: 2-1 ки\nStep 2: The answer is: 1 ки",
    "label": "Q Step 1: 2-1 +\nStep 2: The answer is: 1 +",
}
TESTS = {"inputs": ["1\n", "2\n"], "outputs": ["1\n", "4\n"]}
APPS = {"question": "Q", "solutions": '["print(1)"]', "input_output": json.dumps(TESTS), "starter_code": ""}
CONTESTS = {
    "description": "Q",
    "solutions": {"language": [2, 3], "solution": ["int main() {}", "print(1)"]},
    "public_tests": {"input": ["1\n"], "output": ["1\n"]},
    "private_tests": {"input": [], "output": []},
    "generated_tests": {"input": ["2\n"], "output": ["4\n"]},
}
MBPP = {"text": "Q", "code": "def f():\r\n\treturn 1", "test_list": ["assert f() == 1", "assert f() < 2"]}
MBPP_TASK = (
    "u:Q\n\nWrite it in Python 3. It must pass tests such as this one:\nassert f() == 1\n"
    "Give the whole solution in one ```python block."
)
TASK = (
    "u:Q\n\nWrite a Python 3 program that reads standard input and writes standard output.\n"
    "Give the whole solution in one ```python block."
)
PROGRAM = (TASK, "a:```python\nprint(1)\n```")
OPENMATH = {"problem": "Q", "generated_solution": "A", "expected_answer": "4", "problem_source": "math"}
COUNTDOWN = (
    "u:Make 6 from the numbers 1, 2, 3. Use each exactly once, with +, -, *, / and brackets. "
    "Give the expression between <answer> and </answer>."
)

CASES = [
    ("gsm8k", "prompt", {"question": "Q", "answer": "A\n#### -3"}, ("u:Q", "-3")),
    ("gsm8k", "conversation", {"question": "Q", "answer": "A\n#### -3"}, ("u:Q", "a:A\n#### -3")),
    ("MATH", "prompt", {"problem": "Q", "solution": r"\boxed{1}, $\boxed{\frac{1}{\}}}$."}, ("u:Q", r"\frac{1}{\}}")),
    ("competition_math", "prompt", {"problem": "Q", "solution": r"So $\boxed 2$."}, ("u:Q", "2")),
    ("MATH", "prompt", {"problem": "Q", "solution": "So {2}."}, "the solution boxes no answer"),
    ("MATH", "conversation", {"problem": "Q", "solution": "A"}, ("u:Q", "a:A")),
    ("MATH-500", "prompt", {"problem": "Q", "solution": "A", "answer": "4"}, ("u:Q", "4")),
    ("OpenMathInstruct-2", "prompt", OPENMATH, ("u:Q", "4")),
    ("OpenMathInstruct-2", "conversation", OPENMATH, ("u:Q", "a:A")),
    ("DeepScaler", "prompt", {"problem": "Q", "answer": "4", "solution": ""}, ("u:Q", "4")),
    ("AIME2024", "prompt", {"problem": "Q", "solution": "A", "answer": "025"}, ("u:Q", "025")),
    ("DAPOMath17K", "prompt", VERL, ("u:Q", "34")),
    ("DAPOMathAIME2024", "prompt", VERL, ("u:Q", "34")),
    ("Guru", "prompt", VERL, ("u:Q", "34")),
    ("Countdown", "prompt", {"target": 6, "nums": [1, 2, 3]}, (COUNTDOWN, "6")),
    (None, "prompt", {"Target": "6", "Nums": "[1, 2, 3]"}, (COUNTDOWN, "6")),
    (None, "prompt", {"prompt": "Q", "target": 6, "nums": [1, 2, 3]}, ("u:Q", "6")),
    ("squad", "conversation", {"context": "C", "question": "Q", "answers": {"text": ["A", "B"]}}, ("s:C | u:Q", "a:A")),
    ("squad", "prompt", {"context": "C", "question": "Q", "answers": {"text": ["A"]}}, ("s:C | u:Q", "A")),
    ("tulu3_sft_mixture", "conversation", {"id": "1", "messages": [Q, A]}, ("", "u:Q | a:A")),
    ("Tulu3Preference", "pair", {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]}, PAIR),
    ("HelpSteer3", "pair", HELPSTEER, PAIR),
    ("HelpSteer3", "pair", HELPSTEER | {"overall_preference": -1}, ("u:Q", "a:B", "a:A")),
    ("HelpSteer3", "pair", HELPSTEER | {"overall_preference": 0}, "neither reply is preferred"),
    ("HelpSteer3", "conversation", HELPSTEER, ("u:Q", "a:A")),
    ("UltraFeedback", "pair", {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, PAIR),
    ("PKU-SafeRLHF", "pair", SAFE, PAIR),
    ("Math-Shepherd", "prompt", SHEPHERD, ("u:Q", "1")),
    ("Math-Shepherd", "conversation", SHEPHERD, ("u:Q", "a:Step 1: 2-1\nStep 2: The answer is: 1")),
    (
        "Math-Shepherd",
        "conversation",
        SHEPHERD | {"label": SHEPHERD["label"].replace("+", "-", 1)},
        "the solution is labelled wrong or gives no answer",
    ),
    ("APPS", "conversation", APPS, PROGRAM),
    ("APPS", "conversation", APPS | {"solutions": ""}, "the problem has no Python solution"),
    ("TACO", "prompt", APPS | {"solutions": ""}, (TASK, None)),
    ("CodeContests", "conversation", CONTESTS, PROGRAM),
    ("APPS", "prompt", APPS | {"input_output": ""}, "the problem has no tests"),
    (
        "APPS",
        "prompt",
        APPS | {"input_output": json.dumps(TESTS | {"outputs": ["1"]})},
        "the tests have unequal numbers of inputs and outputs",
    ),
    (
        "TACO",
        "prompt",
        APPS | {"input_output": json.dumps(TESTS | {"fn_name": "f"})},
        ("u:Q\n\nWrite a Python 3 function named `f`.\nGive the whole solution in one ```python block.", None),
    ),
    ("MBPP", "conversation", MBPP, (MBPP_TASK, "a:```python\ndef f():\n\treturn 1\n```")),
    (None, "prompt", MBPP, (MBPP_TASK, None)),
]


@pytest.mark.parametrize(("name", "kind", "row", "expected"), CASES)
def test_a_named_set_reads_a_local_copy(write, read, name, kind, row, expected):
    assert read(write([row]), kind, dataset_name=name) == [expected]


def test_every_published_set_has_a_case():
    assert {find_set(case[0]) for case in CASES if case[0]} == {named for named in SETS if named.hub}


def test_arithmetic_holds_every_sum_under_twenty(read):
    rows = read(None, dataset_name="arithmetic")
    assert len(set(rows)) == 400
    assert ("u:What is 19 plus 7?", "26") in rows


def test_safe_rlhf_can_rank_by_safety(write, read):
    rows = read(write([SAFE]), "pair", dataset_name="PKU-SafeRLHF", chosen_key="safer", rejected_key="less_safe")
    assert rows == [("u:Q", "a:B", "a:A")]


@pytest.mark.parametrize(("name", "row"), [("APPS", APPS), ("TACO", APPS), ("CodeContests", CONTESTS)])
def test_code_sets_give_their_tests_in_one_form(write, name, row):
    source = Source(DatasetConfig(dataset_name=name, data_path=write([row])), "data.train", "prompt")
    assert (source.env_name, json.loads(source.read(0)[1]["input_output"])) == ("code", TESTS)


@pytest.mark.parametrize(
    ("env", "columns", "message"),
    [
        ("code", {}, "the `code` environment needs tests"),
        ("code", {"input_output": "[1]"}, "`input_output` must hold the lists `inputs` and `outputs`"),
        ("code", {"test_list": ["f() == 1"]}, "each of `test_list` must be one assert statement"),
        ("countdown", {"nums": [1]}, "the `countdown` environment needs whole numbers"),
        ("reasoning_gym", {}, "the `reasoning_gym` environment scores only"),
    ],
)
def test_a_row_that_its_environment_could_not_score_is_refused_at_load(write, read, env, columns, message):
    with pytest.raises(UserError, match=f"rows.jsonl:1: {message}"):
        read(write([{"prompt": "Q"} | columns]), env_name=env)


def test_a_problem_with_no_tests_is_dropped_only_where_the_built_in_code_reward_scores_it(load):
    rows = [APPS, APPS | {"input_output": ""}]
    for parts, kept in (([], 2), (["format", "code"], 1)):
        assert len(load(rows, "prompt", own_rewards={"code": parts}).train.usable()) == kept


def test_a_copy_of_guru_gives_one_domain(write, read, tmp_path):
    for name in ("train/math__a", "train/logic__b", "online_eval/math__c"):
        row = VERL | {"reward_model": {"ground_truth": name}}
        pq.write_table(pa.Table.from_pylist([row]), write(b"", f"guru/{name}.parquet"))
    found = [
        read(tmp_path / "guru", dataset_name="guru", **keys)
        for keys in ({}, {"subset": "logic"}, {"role": "validation"})
    ]
    assert found == [[("u:Q", name)] for name in ("train/math__a", "train/logic__b", "online_eval/math__c")]


@pytest.mark.parametrize(
    ("name", "kind", "row", "message"),
    [
        ("gsm9k", "prompt", VERL, "dataset_name=gsm9k is not known; did you mean GSM8K"),
        ("squad", "prompt", VERL, "rows.jsonl:1: SQuAD has a column `context`"),
        ("Countdown", "prompt", {"target": "six", "nums": [6]}, "rows.jsonl:1: this is not a row of Countdown"),
        ("Countdown", "conversation", {"target": 6, "nums": [6]}, "no replies to learn"),
    ],
)
def test_a_named_set_refuses_what_is_not_its_own(write, read, name, kind, row, message):
    with pytest.raises(UserError, match=message):
        read(write([row]), kind, dataset_name=name)
