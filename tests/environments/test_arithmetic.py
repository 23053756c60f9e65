import pytest

from nemo_rl.environments.arithmetic import ArithmeticScorer
from nemo_rl.errors import UserError


@pytest.mark.parametrize(
    ("reply", "reference", "reward"),
    [
        ("12 + 30 = 42.", "42", 1),
        ("**42**", 42, 1),
        ("42", "Add them.\n#### 42", 1),
        ("42.0", "42", 1),
        ("42, or else 43", "42", 0),
        ("142", "42", 0),
        ("42.5", "42", 0),
        ("0.42", "42", 0),
        ("It is .42", "42", 0),
        ("Well...42", "42", 1),
        ("-42", "42", 0),
        ("5 - 8 = −3", "-3", 1),
        ("2-3", "-3", 0),
        ("1,000", "1000", 1),
        ("1,2,3", "3", 1),
        ("It is 3e-8.", "8", 0),
        ("It is 3 × 10⁻⁸.", 3e-8, 1),
        ("0.0", "6.6e-34", 0),
        ("1e3", "1 000", 1),
        ("That is 12\u202f500 €", "€12,500", 1),
        ("It is 25 m².", "25", 1),
        ("It is 25 m².", "2", 0),
        ("44 g of CO₂ at 3 m s⁻¹", "3", 1),
        ("It is ½.", "2", 0),
        ("It is 2½.", "2.5", 1),
        (r"$-\frac{3}{4}$", "-0.75", 1),
        ("no idea", "0", 0),
        pytest.param("9" * 10_000, "9", 0, id="more digits than int() takes"),
    ],
)
def test_the_last_number_is_the_answer(episode, reply, reference, reward):
    assert ArithmeticScorer().score([episode(reply, reference)]) == [reward]


def test_a_reply_that_was_cut_off_earns_nothing(episode):
    assert ArithmeticScorer().score([episode(), episode(finish_reason="length")]) == [1, 0]


def test_a_reference_that_is_no_number_is_named(episode):
    with pytest.raises(UserError, match=r"rows\.jsonl:9: .*'1/2'.*env_name: math"):
        ArithmeticScorer().score([episode("1/2", "1/2", line=9)])
