import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.registry import Environments
from nemo_rl.errors import UserError


@pytest.fixture(scope="module")
def score(episode):
    with Environments({"math": EnvConfig(num_workers=1, timeout_seconds=60)}, {"math"}) as environments:
        yield lambda pairs: environments.score([episode(reply, truth, env="math") for reply, truth in pairs])


@pytest.mark.parametrize("reference", ["1/2", "0.5", 0.5, r"\frac{1}{2}", r"$\dfrac12$", r"\(\frac{1}{2}\)"])
def test_a_half_is_a_half_however_it_is_written(score, reference):
    replies = ["1/2", "It is 0.5.", r"\frac{1}{2}", r"So $\boxed{\frac12}$", "1", "2", "0.51", ""]
    assert score([(reply, reference) for reply in replies]) == [1, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1,000", "1000", "1"),
        (1000, "It costs $1,000.", r"\boxed{0}"),
        ("$1,450,000", "1450000", "450"),
        (0, "0", "1"),
        ("007", "7", "0"),
        (1e-05, "0.00001", "1"),
        ("-3", "x = -3", "3"),
        (r"2\sqrt{3}", r"$\sqrt{12}$", "2"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", r"\boxed{(\pi/2, 3)}"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}", r"\boxed{Carla}"),
        ("paris", r"\boxed{Paris}", r"\boxed{sirap}"),
        ("no", "No.", r"\boxed{on}"),
        ("Paris", "Paris", "Paris or Rome"),
        ("New York", "I think.\nThe answer is **new york**.", r"\boxed{York New}"),
        (r"\text{east}", r"So it is $\boxed{\textbf{East}}$.", r"\boxed{\text{seat}}"),
        (r"\text{(C)}", r"\boxed{\text{(C)}}", r"\boxed{\text{(B)}}"),
        ("ab", r"\boxed{ba}", r"\boxed{a+b}"),
        ("bh", r"It is $b \cdot h$.", r"\boxed{-bh}"),
        ("p - q", r"\boxed{-q + p}", r"\boxed{q - p}"),
        ("B", "B", "C"),
        ("The answer is $x$.", r"\boxed{x}", r"\boxed{y}"),
        (True, "True", "false"),
        ([1, 2], r"\boxed{[1, 2]}", r"\boxed{[1, 3]}"),
        ("The answer to part one is $3, so she has 3 * 6 = <<3*6=18>>18.\n#### 18", "18", "3"),
        ("18", "The answer to part one is 3, so she has 18.\n#### 18", "The answer is 18.\n#### 3"),
        (r"First $\boxed{2}$. The final answer is $2$ more: $\boxed{\frac{8}{2}}.$", "4", "2"),
        (r"Both work, so it is $\boxed{\{1, 2\}}$.", r"\boxed{2, 1}", "2"),
        (r"We add them up and get $\boxed 9$.", "9", "8"),
        ("#### Step 1\nAdd 2 and 3 to get $\\boxed{5}$.", "5", "1"),
        ("Take 2 from 9. The answer is 7.", "7", "9"),
    ],
)
def test_a_reference_is_read_as_people_write_it(score, reference, right, wrong):
    assert score([(right, reference), (wrong, reference)]) == [1, 0]


def test_an_answer_that_lists_several_numbers_does_not_match_each(score):
    for reply in (r"\boxed{1, 2, 3}", "$1$, $2$ or $3$", r"\boxed{1}, \boxed{2}, \boxed{3}"):
        assert score([(reply, truth) for truth in "123"]) == [0, 0, 0]
    assert sum(score([("It may be 1, 2 or 3", truth) for truth in "123"])) <= 1
    assert score([(reply, "1, 2, 3") for reply in ("1", "2", "3", r"\boxed{3, 2, 1}")]) == [0, 0, 0, 1]


def test_a_right_answer_scores_from_any_thread(score):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: score([(f"{n}", n), (f"{n + 1}", n)]), range(8)))
    assert results == [[1, 0]] * 8


@pytest.mark.parametrize("reference", [None, " ", float("nan"), [], "Add them.\n####", r"\boxed{}"])
def test_a_row_with_no_reference_is_named(score, reference):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .*reference answer"):
        score([("4", reference)])


def test_an_answer_too_costly_to_check_is_a_failure_and_the_next_is_scored(episode, caplog):
    with Environments({"math": EnvConfig(num_workers=1, timeout_seconds=2)}, {"math"}) as environments:
        episodes = [episode(r"\boxed{9^{9^{9^{9}}}}", env="math", line=7), episode("4", env="math")]
        assert environments.score(episodes) == [None, 1]
    assert "could not score 1 of 2 replies; on one to rows.jsonl:7 the verifier took over 2 s" in caplog.text


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("count", "least"), [(50, 1), pytest.param(500, 0.99, marks=pytest.mark.nightly)])
def test_scores_agree_with_the_grades_of_gsm8k_solutions(score, public_data, count, least):
    rows = rows_of(public_data / "gsm8k/graded_solutions.jsonl")[:count]
    graded = [(value, row["ground_truth"]) for row in rows for value in row.values() if isinstance(value, dict)]
    scores = score([(value["solution"], truth.replace("\nA: ", "\n#### ")) for value, truth in graded])
    agreed = sum(score == value["is_correct"] for score, (value, _) in zip(scores, graded, strict=True))
    print(f"{agreed} of {len(scores)} agree")
    assert len(scores) == 4 * count
    assert agreed >= least * len(scores)


@pytest.mark.parametrize("step", [100, pytest.param(1, marks=pytest.mark.nightly)])
@pytest.mark.parametrize(
    ("file", "solution"), [("gsm8k/train", "answer"), ("gsm8k/test", "answer"), ("math500/test", "solution")]
)
def test_every_reference_solution_is_accepted(score, public_data, file, solution, step):
    rows = rows_of(public_data / f"{file}.jsonl")[::step]
    answers = [row["answer"].rpartition("#### ")[2] for row in rows]
    scores = score([(row[solution], answer) for row, answer in zip(rows, answers, strict=True)])
    assert rows
    assert [answer for answer, score in zip(answers, scores, strict=True) if score != 1] == []
