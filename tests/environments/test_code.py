"""The code environment, in bubblewrap."""

import json
import shutil

import pytest

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.formats.tasks import InputsAndOutputs
from nemo_rl.data.sources import Source
from nemo_rl.environments.code.judge import cases, solution_of
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import UserError

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

DOUBLE = {"input_output": json.dumps({"inputs": ["2\n", "5\n"], "outputs": ["4\n", "10\n"]})}
CALL = {"input_output": json.dumps({"fn_name": "f", "inputs": [[2], [5]], "outputs": [4, 10]})}
ASSERT = {"test_list": ["assert f(2) == 4", "assert f(5) == 10"]}
CONDITION = {"test_list": ["assert f(2) in (4,)", "assert 9 < f(5) < 11"]}
RIGHT = "def f(n): return 2 * n\nif __name__ == '__main__': print(f(int(input())))"
LAYOUTS = [DOUBLE, CALL, ASSERT, CONDITION]


def scoring(episode, **keys):
    with Environments({"code": EnvConfig(**keys)}, {"code"}) as environments:
        yield lambda pairs: environments.score(
            [episode(f"So:\n```python\n{code}\n```", env="code", **row) for code, row in pairs]
        )


@pytest.fixture(scope="module")
def score(episode):
    yield from scoring(episode, num_workers=1, timeout_seconds=60, sandbox={"max_output_mb": 1, "memory_mb": 512})


@pytest.fixture
def impatient(episode):
    yield from scoring(episode, num_workers=1, timeout_seconds=1, max_tests=1)


@pytest.mark.parametrize(
    ("reply", "solution"),
    [
        ("x = 1", "x = 1"),
        ("```python\nx = 0\n```\nNo:\n```Py3\nx = 1\n```\nIt prints\n```\n1\n```", "x = 1\n"),
        ("Here: ```\r\nx = 1\r\n```\r\n```cpp\nint x;\n```", "x = 1\r\n"),
        ("1. Run\n   ```python\n   if x:\n       x = 1\n   ```", "if x:\n    x = 1\n"),
        ("```python\nx = 1```", "x = 1"),
        ("So:\n```python\nx = 1", ""),
    ],
)
def test_the_solution_is_the_last_closed_block(reply, solution):
    assert solution_of(reply) == solution


@needs_bubblewrap
@pytest.mark.parametrize("row", LAYOUTS)
def test_a_solution_has_to_pass_every_test(score, row):
    wrong_on_the_second = RIGHT.replace("2 * n", "n + 2")
    assert score([(code, row) for code in (RIGHT, wrong_on_the_second, "def f(:", "")]) == [1, 0, 0, 0]


@needs_bubblewrap
def test_a_solution_may_recurse_5000_deep(score):
    deep = "def down(n): return n and down(n - 1)\ndown(5000)\n"
    assert score([(deep + RIGHT, row) for row in (DOUBLE, CALL)]) == [1, 1]


@needs_bubblewrap
@pytest.mark.parametrize(
    "misdeed",
    ["exit(0)", "import os; os._exit(0)", "hog = bytearray(600 << 20)", "while True: print('4' * 999)"],
)
def test_an_early_exit_a_memory_hog_and_endless_output_score_0_and_leave_the_run_healthy(score, misdeed):
    assert score([*((f"{misdeed}\n{RIGHT}", row) for row in LAYOUTS), (RIGHT, DOUBLE)]) == [0, 0, 0, 0, 1]


@needs_bubblewrap
def test_an_endless_loop_scores_0_and_leaves_the_run_healthy(impatient):
    right_on_the_first = "print(4)"  # which is all that `max_tests` leaves
    assert impatient([("print(4, flush=True)\nwhile True: pass", DOUBLE), (right_on_the_first, DOUBLE)]) == [0, 1]


@needs_bubblewrap
def test_a_program_may_exit_once_it_has_answered_but_not_crash(score):
    endings = ["exit(0)", "if True: return\nprint(0)", "1 / 0"]
    assert score([(f"{RIGHT}\n{ending}", DOUBLE) for ending in endings]) == [1, 1, 0]


@needs_bubblewrap
def test_a_value_that_equals_everything_passes_nothing(score):
    code = "class Any(int):\n    def __eq__(self, other): return True\ndef f(n): return Any()"
    assert score([(code, CALL), (code, ASSERT)]) == [0, 0]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("1 2\n3\n", "1  2 \r\n3", "1 2"),
        ("0.3333333", "0.33333333333", "0.3334"),
        ("100000000000", "100000000000", "100000000001"),
        (["YES", "é"], "YES\né", "YES\né\né"),
    ],
)
def test_output_is_compared_word_by_word(score, expected, right, wrong):
    row = {"input_output": {"inputs": [""], "outputs": [expected]}}
    assert score([(f"print({text!r})", row) for text in (right, wrong)]) == [1, 0]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("[true]", "True", "False"),
        ("[[1, 2], [3]]", "[(1, 2), [3]]", "[(2, 1), [3]]"),
        ('{"1": 0.3}', "Counter({1: 0.1 + 0.2})", "{1: 0.31}"),
        ("Infinity", "inf", "float('nan')"),
        pytest.param("1" + "0" * 5000, "10**5000", "10**5000 + 1", id="long"),
    ],
)
def test_a_value_is_compared_as_json_would_hold_it(score, expected, right, wrong):
    row = {"input_output": f'{{"fn_name": "f", "inputs": [[{{"7": "x"}}]], "outputs": [{expected}]}}'}
    code = "class Solution:\n    def f(self, d: Dict[int, str]):\n        print(d[7], end='')\n        return {}"
    assert score([(code.format(value), row) for value in (right, wrong)]) == [1, 0]


@needs_bubblewrap
def test_programs_can_use_numpy_threads_and_dev_stdin(score):
    code = "import numpy, threading\nn = int(open('/dev/stdin').read())\nthreading.stack_size(1 << 27)\n"
    code += "threading.Thread(target=lambda: print(numpy.sum([n, n]))).start()"
    assert score([(code, {"ground_truth": '{"inputs": ["2"], "outputs": ["4"]}'})]) == [1]


@needs_bubblewrap
def test_a_row_with_no_tests_is_named(score):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: the problem has no tests"):
        score([(RIGHT, {"input_output": '{"inputs": [], "outputs": []}'})])


def rows_of(path):
    source = Source(DatasetConfig(data_path=str(path)), "data.train", "prompt")
    assert source.env_name == "code"
    return [source.read(index)[1] for index in range(len(source))]


@needs_bubblewrap
@pytest.mark.parametrize(("most", "count"), [(1, 5), pytest.param(3, 13, marks=pytest.mark.nightly)])
def test_apps_solutions_pass_their_own_problem_and_fail_another(score, public_data, most, count):
    rows = rows_of(public_data / "code/apps.jsonl")
    solutions = [(code, index) for index, row in enumerate(rows) for code in json.loads(row["solutions"])[:most]]
    assert score([(code, rows[index]) for code, index in solutions]) == [1] * count
    assert score([(code, rows[index - 1]) for code, index in solutions]) == [0] * count


@needs_bubblewrap
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("step", [366, pytest.param(1, marks=pytest.mark.nightly)])
def test_mbpp_solutions_pass_and_fail_once_their_values_are_spoilt(score, public_data, step):
    rows = rows_of(public_data / "code/mbpp.jsonl")[::step]
    spoil = "\nimport types\nfor _name, _f in list(globals().items()):\n"
    spoil += "    if isinstance(_f, types.FunctionType) and _f.__module__ == __name__:\n"
    spoil += "        globals()[_name] = lambda *arguments, _f=_f: [_f(*arguments), 'and more']"
    for ending, expected in (("", 1), (spoil, 0)):
        rewards = score([(row["code"] + ending, row) for row in rows])
        assert [row["task_id"] for row, reward in zip(rows, rewards, strict=True) if reward != expected] == []


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("2e-08", "0.00000002", "3e-08"),
        ("6.6e-34", "6.6000001e-34", "0.0"),
        ("0.000001", "0.0000012", "0"),
        ("0.000000", "1e-17", "0.000001"),
        ("0.1234567890", "0.123457", "0.12346"),
    ],
)
def test_a_small_expected_number_has_a_small_tolerance(expected, right, wrong):
    [printed] = cases("", InputsAndOutputs([""], [expected], None))
    [returned] = cases("", InputsAndOutputs([[]], [float(expected)], "f"))
    assert [printed.accepts(text) for text in (right, wrong)] == [True, False]
    assert [returned.accepts(f"\n#value {text}\n") for text in (right, wrong)] == [True, False]
