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


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("2e-8", r"2\times10^{-8}", r"3\times10^{-8}"),
        (6.6e-34, "6.6E-34", "0.0"),
        ("0", "0.0", "6.6e-34"),
        ("1e3", "1e3", "3e"),
        ("1000", "1e+3", "1e-3"),
        (r"6.02 \cdot 10^{23}", "6.02e23", "6.03e23"),
        (r"\frac{1}{3000000}", "3.33333e-7", "3e-7"),
        (r"\frac{1}{12}", "0.083333", "0.0833"),
        ("1000000.5", r"\frac{2000001}{2}", "1000000.4"),
        (r"\frac{\pi}{10^{20}}", r"\pi \cdot 10^{-20}", r"\frac{\sqrt{2}}{10^{20}}"),
        ("2^{-70}", "4^{-35}", "2^{-71}"),
        ("2^{100}", "4^{50}", "2^{100} + 1"),
        ("(1e-9, 5)", "(10^{-9}, 5)", "(2e-9, 5)"),
        ("x = 1e-20", "x = 10^{-20}", "x = 2e-20"),
        ("2e-20 x", r"\frac{2x}{10^{20}}", "3e-20 x"),
        (
            r"\begin{pmatrix} 1e-9 \\ 1 \end{pmatrix}",
            r"\begin{pmatrix} 10^{-9} \\ 1 \end{pmatrix}",
            r"\begin{pmatrix} 0.0 \\ 1 \end{pmatrix}",
        ),
        (r"1/3 \times 10^2", r"\frac{100}{3}", r"\frac{1}{300}"),
        ("2e - 1", "2e-1", "0.2"),
        ("e^2-2e+1", "(e - 1)^2", "e^2 - 20"),
        (r"\frac{2e-1}{3}", r"\frac{2e - 1}{3}", r"\frac{1}{15}"),
        (r"\frac{1e-3}{2}", "0.0005", "0.005"),
        ("1,5", "1.5", "15"),
        ("1,5", "5, 1", "5"),
        ("1, 5", "1,5", "1.5"),
        ("0,125", "0.125", "125"),
        ("1.234,50 €", "1234.5", "1.234"),
        ("1 000", "1000", "0"),
        ("12000", r"12\,000", "12"),
        ("1,00,000", "100000", "1"),
        ("1 1/2", "1{,}5", "0.5"),
        ("5.", "5", "0.5"),
        ("e^{-50}", "1.92875e-22", "e^{-51}"),
        ("€5", "5", "6"),
        ("½", "0.5", "1"),
        ("-2.75", "−2¾", "-1.5"),
        ("3×10⁸", "300000000", "324"),
        ("2√3", r"\sqrt{12}", "6"),
        ("π/2", r"\frac{\pi}{2}", "2"),
        ("４２", "42", "4"),
    ],
)
def test_a_number_is_read_alike_on_both_sides_and_compared_at_its_own_scale(score, reference, right, wrong):
    assert score([(rf"\boxed{{{reply}}}", reference) for reply in (reference, right, wrong)]) == [1, 1, 0]


@pytest.mark.parametrize("spelling", ["3e-8", "3 x 10^-8", "3 × 10⁻⁸", r"3 \times 10^{-8}", "3*10**(-8)"])
def test_a_power_of_ten_counts_outside_latex_too(score, spelling):
    replies = f"The answer is {spelling} m.", f"It is small.\n#### {spelling}"
    assert score([(reply, truth) for reply in replies for truth in ("0.00000003", "3")]) == [1, 0, 1, 0]


def test_thinking_gives_no_answer(score):
    replies = [r"<think>The final answer is $\boxed{5}$. I hope. No.</think> It is 7.", r"\boxed{5}?</think>7"]
    assert score([(reply, truth) for reply in replies for truth in "75"]) == [1, 0, 1, 0]
    assert score([(r"<think>I get \boxed{5}, but", "5"), (r"<think>\boxed{Rome}</think>Paris", "Paris")]) == [0, 1]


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
