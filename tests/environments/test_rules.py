"""The rewards that need no process: DAPO's, multiple choice, Countdown and those for tags."""

import itertools
import json
from fractions import Fraction

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.registry import Environments, problems
from nemo_rl.errors import UserError


@pytest.fixture
def score(episode):
    def score(name, replies, row, **keys):
        with Environments({name: EnvConfig(**keys)}, {name}) as environments:
            return environments.score([episode(reply, env=name, **row) for reply in replies])

    return score


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("34", "Answer: 3\nNo.\nanswer : 34", "Answer: 34\nAnswer: 3"),
        ("34", r"Answer: $\boxed{34}$.", r"\boxed{34}"),
        ("34", "Answer: 34\n" + "x" * 280, "Answer: 34\n" + "x" * 300),
        ("-3", "Answer: x = -3", "Answer: 3"),
        ("1000", r"Answer: \$1,000 dollars", "Answer: 1000.0"),
        (r"90^\circ", r"Answer: 90 \text{ degrees}", "Answer: 9"),
        (r"\frac12", r"Answer: \frac{1}{2}", "Answer: 0.5"),
        (r"2\sqrt{3}", r"Answer: 2 \sqrt3", r"Answer: \sqrt{12}"),
        ("1e-05", "Answer: 1e-5", "Answer: 1e5"),
        ("1,5", "Answer: 1.5", "Answer: 15"),
        ("€1 000", "Answer: 1,000", "Answer: 1"),
        ("So 9 * 2 = 18.\n#### 18", "Answer: 18", "Answer:"),
    ],
)
def test_dapo_compares_the_last_answer_line_as_text(score, reference, right, wrong):
    assert score("math", [right, wrong], {"ground_truth": reference}, math_verify_impl="dapo_math_verify") == [1, 0]


@pytest.mark.parametrize("verifier", ["english_multichoice", "multilingual_multichoice"])
def test_a_choice_is_the_lone_letter_after_the_first_answer(score, verifier):
    right = ["A is out.\nAnswer: B", "**ANSWER:** (B) 7", r"Answer: $\boxed{\text{B}}$", "Answer:\nB\nAnswer: C"]
    wrong = ["B", "Answer: C", "Answer: Because it is C", "Answer: BC"]
    assert score("math", right + wrong, {"ground_truth": "(b)"}, verifier_type=verifier) == [1] * 4 + [0] * 4
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .*needs a letter"):
        score("math", right, {"ground_truth": 1}, verifier_type=verifier)


def test_only_the_multilingual_verifier_knows_other_languages(score):
    replies = ["Réponse : B", "答案：Ｂ。", "정답: B입니다", "الإجابة الصحيحة هي: ب", "উত্তরঃ ব", "उत्तर: B", "Ìdáhùn: B"]
    row = {"ground_truth": "B"}
    assert score("math", [*replies, "الجواب: ج"], row, verifier_type="multilingual_multichoice") == [1] * 7 + [0]
    assert score("math", replies, row, verifier_type="english_multichoice") == [0] * 7


def test_keys_that_an_environment_would_not_read_are_refused():
    both = EnvConfig(verifier_type="english_multichoice", math_verify_impl="dapo_math_verify")
    found = problems({"math": both, "countdown": EnvConfig(max_tests=1)}, {"math", "countdown"})
    assert [problem.split()[0] for problem in found] == ["env.countdown.max_tests", "env.math.math_verify_impl"]


def test_countdown_wants_each_number_once_and_the_exact_target(score):
    right = ["8 / (3 - 8 / 3)", " 8÷(3−8÷3) = 24\n", "1</answer> or <answer>8/(3-8/3)"]
    wrong = ["8 * 3", "8 * 3 * 3 / 3", "24", "8 + 8 + 3 + 3 = 24", "8 / (3 - 8 / 3) = 25", "8 * 8 / (3 - 3)"]
    wrong += ["8 ** 8 ** 3 ** 3", "8 // 3 * 8 + 3", "(8)(8)(3)(3)", "8 8 3 3", "(" * 5000, "exit()", ""]
    replies = [*(f"<answer>{answer}</answer>" for answer in right + wrong), right[0]]
    assert score("countdown", replies, {"nums": "[3, 3, 8, 8]", "target": "24"}) == [1] * 3 + [0] * 14


def test_countdown_agrees_with_a_search_on_published_puzzles(score, public_data):
    def expressions(numbers):
        if len(numbers) == 1:
            yield str(numbers[0]), Fraction(numbers[0])
        for cut in range(1, len(numbers)):
            for (a, x), (b, y) in itertools.product(expressions(numbers[:cut]), expressions(numbers[cut:])):
                yield from [(f"({a}+{b})", x + y), (f"({a}-{b})", x - y), (f"({a}*{b})", x * y)]
                yield from [(f"({a}/{b})", x / y)] if y else []

    rows = [json.loads(line) for line in (public_data / "countdown/train.jsonl").read_text().splitlines()]
    for row in [row for row in rows if row["nums"].count(",") == 2][:10]:
        tried = [pair for order in itertools.permutations(json.loads(row["nums"])) for pair in expressions(order)]
        rewards = score("countdown", [f"<answer>{text}</answer>" for text, _ in tried], row)
        assert rewards == [value == int(row["target"]) for _, value in tried] and any(rewards)


def test_tagged_rewards(score):
    replies = ["<think>a</think><answer> New-York </answer>", "<answer>York</answer>", "<think></think>", "newyork"]
    assert score("format", replies, {}) == [1, 0.75, 0.25, 0]
    assert score("exact_alnum", replies, {"ground_truth": "new york"}) == [1, 0, 0, 0]
    numbers = [f"<answer>{text}</answer>" for text in ("3e-8", "0.00000003", "3e8", "-3e-8", "38")]
    assert score("exact_alnum", numbers, {"ground_truth": "3e-8"}) == [1, 1, 0, 0, 0]
    codes = [f"<answer>{text}</answer>" for text in ("0101", "101", "00101")]
    assert score("exact_alnum", codes, {"ground_truth": "0101"}) == [1, 0, 0]
    assert score("exact_alnum", codes, {"ground_truth": "101"}) == [0, 1, 0]
