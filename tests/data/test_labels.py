"""Solutions with a label for each step, and pairs with one for each reply."""

import pytest
from tokenizers import AddedToken

from nemo_rl.errors import UserError

SOLUTION, SAFETY = "labelled solution", "safety pair"
SHEPHERD = {"input": "Q Step 1: 2-1 ки\nStep 2: a\nb= ки", "label": "Q Step 1: 2-1 +\nStep 2: a\nb= -", "task": "GSM8K"}
STEPS = {"prompt": "Q", "completions": ["Step 1: 2-1", "Step 2: a\nb="], "labels": [True, False]}
PKU = {"prompt": "Q", "response_0": "B", "response_1": "A", "safer_response_id": 1}
PKU |= {"is_response_0_safe": False, "is_response_1_safe": True}
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B", "is_chosen_safe": 1, "is_rejected_safe": "false"}


def up_to_each_step(solution, tokenizer):
    return [tokenizer.decode(solution.token_ids[: at + 1]) for at, read in enumerate(solution.loss_mask) if read]


@pytest.mark.parametrize("row", [SHEPHERD, STEPS])
def test_each_steps_last_token_has_its_label(load, tokenizer, row):
    solution = load([row], SOLUTION).train[0]
    first = "<bos>u:Q<eos>a:Step 1: 2-1"
    assert up_to_each_step(solution, tokenizer) == [first, f"{first}\nStep 2: a\nb="]
    assert solution.labels == (True, False)


@pytest.mark.parametrize("fast", [True, False])
def test_steps_are_found_when_repeated_or_in_the_template_or_in_a_token_that_goes_on(
    load, tokenizer, monkeypatch, fast
):
    tokenizer.add_tokens([AddedToken(".|", normalized=False)])
    monkeypatch.setattr(type(tokenizer), "is_fast", fast)
    row = {"prompt": "é", "completions": ["é", "é.", "e"], "labels": ["+", "+", "-"]}
    solution = load([row], SOLUTION, step_separator="|").train[0]
    assert up_to_each_step(solution, tokenizer) == [f"<bos>u:é<eos>a:{text}" for text in ("é", "é|é.|", "é|é.|e")]


def test_a_cut_solution_keeps_its_whole_steps(load):
    short = STEPS | {"completions": ["x" * 30], "labels": [1]}
    data = load([STEPS, short], SOLUTION, length=20).train
    assert (data[0].labels, data[0].cut, len(data[0].token_ids)) == ((True,), True, 20)
    assert data[1].reason == "no whole step is left once it is cut"


@pytest.mark.parametrize("row", [PKU, PKU | {"better_response_id": 0}, PAIR])
def test_the_safer_reply_is_chosen_and_keeps_its_label(load, tokenizer, row):
    pair = load([row], SAFETY).train[0]
    assert (tokenizer.decode(pair.chosen.token_ids), pair.safe) == ("<bos>u:Q<eos>a:A<eos>", (True, False))


def test_labels_that_contradict_the_ranking_drop_the_pair(load):
    assert "labelled harmful" in load([PKU, PKU | {"safer_response_id": 0}], SAFETY).train[1].reason


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (SOLUTION, STEPS | {"labels": [True]}, "a list with a label for each"),
        (SOLUTION, STEPS | {"labels": [1, 0.5]}, "`labels` must hold true or false"),
        (SOLUTION, {"prompt": "Q", "chosen": "A", "rejected": "B"}, "needs Math-Shepherd's `input` and `label`"),
        (SAFETY, {"prompt": "Q", "chosen": "A", "rejected": "B"}, "needs PKU-SafeRLHF's columns"),
        (SAFETY, PKU | {"is_response_0_safe": "maybe"}, "must hold true or false"),
        (SAFETY, PKU | {"safer_response_id": 2}, "not a row of PKU-SafeRLHF"),
    ],
)
def test_missing_or_malformed_labels_are_refused(load, kind, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{message}"):
        load([row], kind)
